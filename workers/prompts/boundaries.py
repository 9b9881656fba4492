"""Finds the tokens of a chat's prompt after which later prompts are likely to depart from it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...ipc.prompts import MAX_BREAKPOINTS, Chat
from ..chat.renderer import OPENINGS, ChatRenderer
from ..chat.sandbox import OutOfTime
from ..errand import current_errand
from ..tokens.encoder import TAIL_CHARACTERS, Encoder, common_length, new_mark
from .follow_ups import FollowUps

# A snapshot costs a step and much memory, so it must save more tokens than this:
MIN_TOKENS = 8  # over computing the prompt from its start
MIN_GAP = 16  # over the one before, unless it is where a message begins
MIN_HALF_OPENING = 256  # for the tools without the system text, or the reverse

# How a text may begin: one of each kind of character that a tokenizer may join to what is ahead.
_BEGINNINGS = ("a", "Z", "s", "1", ".", "/", "(", '"', "*", "<", "猫", "🦊")
_BLANK = "\t"  # ahead of the unknown text, where it shows whether the template trims


@dataclass
class BoundaryFinder:
    """Renders likely follow-ups, and encodes only the text around where each departs."""

    encoder: Encoder
    renderer: ChatRenderer
    chat: Chat
    text: str  # the chat, rendered
    ids: list[int]
    namespace: str
    _mark: str = field(default_factory=new_mark)

    def find(self) -> tuple[int, ...]:
        """For `CacheOptions.boundaries`. What the template refuses or is too slow for has none."""
        follow_ups = FollowUps(self.chat, _BLANK + self._mark)
        turns = self._shared_with([*follow_ups.with_other_question(), follow_ups.next_turn()])
        steps = self._shared_with(follow_ups.next_steps())
        marked = self._at_breakpoints()
        halves = self._shared_with(follow_ups.with_half_the_opening(), MIN_HALF_OPENING)
        # The same prompt may come again, and its last token must then be computed.
        others = {*steps, *halves, len(self.ids) - 1}
        kept: list[int] = []
        for count in sorted(turns | marked | others):
            is_near = bool(kept) and count - kept[-1] <= MIN_GAP
            if count > MIN_TOKENS and (not is_near or (count in turns and kept[-1] not in marked)):
                kept.append(count)
        return tuple(kept)

    def _shared_with(self, chats: Iterable[Chat], least: int = 0) -> set[int]:
        counts = []
        for chat in chats:
            with _if_possible():
                counts.append(self._count_shared(self.renderer.render(chat)))
        return {min(count, len(self.ids) - 1) for count in counts if count >= least}

    def _at_breakpoints(self) -> set[int]:
        counts = []
        for index, offset in self.chat.hints[-MAX_BREAKPOINTS:]:
            with _if_possible():
                if length := self.renderer.find_place(self.chat, self.text, index, offset):
                    head = self.text[:length].rstrip(" ")  # a space joins the word after it
                    counts.append(self.encoder.count_within(head, self.ids, self.namespace))
        return {min(count, len(self.ids) - 1) for count in counts}

    def _count_shared(self, other: str) -> int:
        """The tokens that it has in common with the prompt, whatever its unknown text is."""
        known, _, rest = other.partition(self._mark)
        is_trimmed = not known.endswith(_BLANK)
        known = known.removesuffix(_BLANK)
        length = common_length(known, self.text)
        sequels = [known[length : length + TAIL_CHARACTERS]]
        if length == len(known):
            sequels = [rest[:TAIL_CHARACTERS], *_BEGINNINGS, *(() if is_trimmed else OPENINGS)]
        return self._count_unchanged(length, sequels)

    def _count_unchanged(self, length: int, sequels: list[str]) -> int:
        """The leading tokens that stay, whichever sequel replaces the text after `length`."""
        start, end = max(length - TAIL_CHARACTERS, 0), length + TAIL_CHARACTERS
        tail, around = self.text[start:length], self._encode(self.text[start:end])
        num_kept = min(common_length(around, self._encode(tail + each)) for each in sequels)
        # The memo has all of a long head but its last block.
        head = self.ids if end >= len(self.text) else self._encode(self.text[:end])
        return len(head) - len(around) + num_kept

    def _encode(self, text: str) -> list[int]:
        return self.encoder.encode_chat(text, self.namespace)


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except OutOfTime:
        if current_errand().can_start_over:
            raise
    except Exception:  # a template is a program, and may raise anything
        pass
