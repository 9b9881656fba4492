"""Turns text into token ids."""

import re
import secrets
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import pairwise

from tokenizers import Tokenizer, normalizers

from ...ipc.errors import StartupError

MIN_REMEMBERED_CHARACTERS = 1024
NUM_REMEMBERED_TURNS = 128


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
        # What precedes such a token is encoded the same whatever follows, and the reverse.
        self._turn_start = _first_character_of(
            token.content for token in controls if not (token.lstrip or token.single_word)
        )
        self._encode_long_turn = lru_cache(NUM_REMEMBERED_TURNS)(self._encode_turn)

    @cached_property
    def max_token_length(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def token_id(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def escape(self, text: str) -> str:
        """Text that encodes as itself, even where it spells a control token."""
        return self._control_start.sub(rf"\g<0>{self._mark}", text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def encode_chat(self, rendered: str) -> list[int]:
        """Adds no BOS, which is the template's to write. Long turns are remembered."""
        starts = [match.start() for match in self._turn_start.finditer(rendered)]
        ids: list[int] = []
        for start, end in pairwise([0, *starts, len(rendered)]):
            is_long = end - start >= MIN_REMEMBERED_CHARACTERS
            ids += (self._encode_long_turn if is_long else self._encode_turn)(rendered[start:end])
        return ids

    def _encode_turn(self, text: str) -> "array[int]":
        return array("i", self.encode(text, add_special_tokens=False))


def _first_character_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches just the first character, wherever one of the words stands."""
    rests = defaultdict(list)
    for word in words:
        rests[re.escape(word[0])].append(re.escape(word[1:]))
    choices = [f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")
