"""Slots: names for conversations' latest tokens. They hold no KV, and no request waits for one."""

import asyncio
import contextlib
import itertools
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...client.generation import Generation
from ...client.request import Caller, Options, Request

# For one tenant. Past either, the idle slot that was used longest ago is emptied.
MAX_SLOTS = 4096
MAX_TOKENS = 2**23  # 32 MiB


@dataclass(slots=True, eq=False)
class Slot:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    num_prompt_tokens: int = 0  # of `tokens`; a next turn may spell the reply in other tokens
    replica: int = 0  # whose cache they went to
    used_at: int = -1  # counts the tenant's uses of its slots
    filled_by: int = -1  # the use that `tokens` are from
    options: Options | None = None  # of its latest request
    num_decoded: int = 0  # by that request, once it has ended
    running: dict[Generation, asyncio.Event] = field(default_factory=dict)

    def is_continued_by(self, prompt: "array[int]") -> bool:
        count = self.num_prompt_tokens
        # The last token alone tells most prompts apart, without a copy.
        is_likely = 0 < count <= len(prompt) and prompt[count - 1] == self.tokens[count - 1]
        return is_likely and prompt[:count] == self.tokens[:count]

    async def settle(self) -> None:
        """Wait for the requests that are running now, but for none that come later."""
        for ended in list(self.running.values()):
            await ended.wait()


class _Shelf:
    """One tenant's slots, by namespace and id, the least recently used first."""

    def __init__(self) -> None:
        self.slots: OrderedDict[tuple[str, int], Slot] = OrderedDict()
        self._num_tokens = 0
        self._uses = itertools.count()

    def use(self, key: tuple[str, int]) -> Slot:
        slot = self.slots.setdefault(key, Slot())
        slot.used_at = next(self._uses)
        self.slots.move_to_end(key)
        return slot

    def fill(self, slot: Slot, use: int, tokens: "array[int]", num_prompt_tokens: int) -> None:
        slot.filled_by = use
        self._num_tokens += len(tokens) - len(slot.tokens)
        slot.tokens, slot.num_prompt_tokens = tokens, min(num_prompt_tokens, len(tokens))

    def trim(self) -> None:
        while len(self.slots) > MAX_SLOTS or self._num_tokens > MAX_TOKENS:
            idle = next((key for key, slot in self.slots.items() if not slot.running), None)
            if idle is None:
                return
            self._num_tokens -= len(self.slots.pop(idle).tokens)


class Slots:
    """Any number names a slot. The first few are listed, and go to requests that name none."""

    def __init__(self, num_listed: int) -> None:
        self.num_listed = num_listed
        self._shelves: defaultdict[str, _Shelf] = defaultdict(_Shelf)
        self._ids: dict[Generation, int] = {}

    def find(self, caller: Caller, id: int) -> Slot:
        return self._shelves[caller.tenant].slots.get((caller.namespace, id)) or Slot()

    def listed(self, caller: Caller) -> list[Slot]:
        return [self.find(caller, id) for id in range(self.num_listed)]

    def id_of(self, generation: Generation) -> int:
        return self._ids[generation]

    def put(self, caller: Caller, id: int, tokens: list[int]) -> None:
        """Tokens whose KV every replica has."""
        shelf = self._shelves[caller.tenant]
        slot = shelf.use((caller.namespace, id))
        shelf.fill(slot, slot.used_at, array("i", tokens), len(tokens))
        shelf.trim()

    @contextlib.contextmanager
    def follow(self, request: Request, generation: Generation) -> Iterator[None]:
        """When the block ends, the slot names what the first choice left in the cache."""
        caller, choice = request.caller, generation.choices[0]
        shelf, tokens = self._shelves[caller.tenant], array("i", choice.prompt)
        id = self._choose(caller, tokens) if caller.slot is None else caller.slot
        slot = shelf.use((caller.namespace, id))
        use = slot.used_at
        slot.options = replace(request.options, logit_bias={}, text_bias={}, stop=())
        slot.running[generation], self._ids[generation] = asyncio.Event(), id
        try:
            yield
        finally:
            slot.running.pop(generation).set()
            del self._ids[generation]
            slot.num_decoded = len(choice.output)
            # Of two that overlap, the one that came later counts, as if it had waited its turn.
            if choice.timeline.first_at is not None and use > slot.filled_by:
                tokens.extend(choice.output)
                shelf.fill(slot, use, tokens[: choice.num_stored_tokens], len(choice.prompt))
                slot.replica = choice.timeline.replica
            shelf.trim()

    def _choose(self, caller: Caller, prompt: "array[int]") -> int:
        """An idle slot if there is one: that of the conversation, or else the stalest."""
        slots = self.listed(caller)

        def rank(id: int) -> tuple[bool, int, int]:
            slot = slots[id]
            is_ours = not slot.running and slot.is_continued_by(prompt)
            return bool(slot.running), -slot.num_prompt_tokens if is_ours else 0, slot.used_at

        return min(range(len(slots)), key=rank)
