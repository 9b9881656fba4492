"""Turns text into token ids."""

import re
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, takewhile

from tokenizers import Tokenizer, normalizers

from ...ipc.errors import StartupError
from .prefixes import PrefixMemory

TAIL_CHARACTERS = 64  # of a text, whose tokens could depend on what follows


class Encoder:
    """Safe to use from several threads; it lets go of the GIL while it encodes."""

    def __init__(self, tokenizer_json: str) -> None:
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"tokenizer.json is not valid: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()

        # Control tokens are found before text is normalised. So a mark inside one's spelling hides
        # it, and a normaliser that deletes the mark leaves the spelling to be encoded as text.
        self._mark = f"{secrets.randbits(96)}"  # digits come through any template's filters
        unmark = normalizers.Replace(self._mark, "")
        others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([unmark, *others])
        controls = [t for t in tokenizer.get_added_tokens_decoder().values() if t.special]
        if found_late := [token for token in controls if token.normalized]:
            tokenizer.add_special_tokens([token.content for token in found_late])
        self._control_start = _first_character_of(t.content for t in controls if t.content[1:])

        sample = tokenizer.encode("a")
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self._opening: list[int] = sample.ids[: own[0]]  # BOS, if the tokenizer adds one
        self._closing: list[int] = sample.ids[own[-1] + 1 :]
        self._memory = PrefixMemory(self._encode_afresh)

    @cached_property
    def max_token_length(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def token_id(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def escape(self, text: str) -> str:
        """Text that encodes as itself, even where it spells a control token."""
        return self._control_start.sub(rf"\g<0>{self._mark}", text)

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode_parts(
        self, parts: list[str | int], add_special: bool, parse_special: bool
    ) -> list[int]:
        """Each text by itself. None is remembered, which would push out the prompts."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            own = self._encode_afresh(part if parse_special else self.escape(part))
            ids += self._opening + own + self._closing if add_special and not index else own
        return ids

    def encode(self, text: str, namespace: str = "") -> list[int]:
        return self._opening + self._memory.encode(text, namespace) + self._closing

    def encode_chat(self, rendered: str, namespace: str | None = "") -> list[int]:
        """Adds no BOS, which is the template's to write. `namespace` is `PrefixMemory`'s."""
        return self._memory.encode(rendered, namespace)

    def encode_settled(self, text: str, sequels: Iterable[str], namespace: str | None) -> list[int]:
        """As `encode_chat`, less the last tokens that any of the sequels would change."""
        tail = text[-TAIL_CHARACTERS:]
        alone = self._encode_afresh(tail)
        num_kept = min(common_length(alone, self._encode_afresh(tail + each)) for each in sequels)
        ids = self.encode_chat(text, namespace)
        return ids[: max(len(ids) - len(alone) + num_kept, 0)]

    def count_within(self, head: str, ids: list[int], namespace: str) -> int:
        """How many of `ids`, which encode a chat that begins with `head`, lie wholly in `head`."""
        head_ids = self.encode_chat(head, namespace)
        count = common_length(head_ids, ids)
        # What follows can split the end of the head in another way: "\n\n" becomes "\n", "\n".
        room = sum(map(self._piece_length, head_ids[count:]))
        ends = accumulate(map(self._piece_length, ids[count:]))
        return count + len(list(takewhile(lambda end: end <= room, ends)))

    def _piece_length(self, token: int) -> int:
        return len(self._tokenizer.id_to_token(token) or "")

    def _encode_afresh(self, text: str) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the prefix that two texts, or two lists of tokens, have in common."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _first_character_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches just the first character, wherever one of the words stands."""
    rests = defaultdict(list)
    for word in words:
        rests[re.escape(word[0])].append(re.escape(word[1:]))
    choices = [f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")
