"""Remembers the tokens of long texts, so that a prefix which comes again is not encoded again."""

import hashlib
import re
from array import array
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from ...fairness.memo import FairMemo
from ..errand import current_errand

BLOCK = 4096  # characters
MARGIN = 128  # characters on either side of a cut that can decide how it is encoded
MAX_BLOCKS = 4096  # about 4 million tokens in 20 MB
MAX_CUTS_TRIED = 8
# Text between two cuts is encoded in one go, at over 100 bytes of memory a character.
MAX_UNCUT_CHARACTERS = 2**20

# Before whitespace or punctuation, which tokenizers rarely join to the letter ahead of it.
_CUT = re.compile(r"(?<=[^\W\d_])(?=\W)|(?<=\d)(?=\s)")


class _Piece(NamedTuple):
    """The tokens from the cut of the block before, up to the cut of this block."""

    cut: int
    tokens: "array[int]"


class PrefixMemo:
    """A text is cut once in each block, where both sides are seen to be encoded independently.

    A piece is known by a hash of all the text up to its block's end, and depends on nothing else.
    So what is remembered changes only how soon the tokens come, and that only within a namespace.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._shared: dict[bytes, _Piece] = {}
        self._recent: FairMemo[str, tuple[str, bytes], _Piece] = FairMemo(MAX_BLOCKS)  # by tenant

    def encode(self, text: str, namespace: str | None, remembers: bool = True) -> list[int]:
        """A namespace of None is the operator's: its text is kept for good, and for everyone."""
        errand = current_errand()
        errand.check()
        ids: list[int] = []
        start, digest = 0, hashlib.sha256()
        for end in range(BLOCK, len(text), BLOCK):
            errand.check()
            if end - start > MAX_UNCUT_CHARACTERS:
                raise ValueError(
                    f"it has over {MAX_UNCUT_CHARACTERS} characters in a row in which no word "
                    "ends; shorten that part"
                )
            digest.update(text[end - BLOCK : end].encode())
            if (piece := self._recall(namespace, digest.digest())) is None:
                if (cut := self._find_cut(text, end)) is None:
                    continue
                if (tokens := self._encode_after(ids, text, start, cut)) is None:
                    return self._encode(text)
                piece = _Piece(cut, array("i", tokens))
                if remembers:
                    self._remember(namespace, digest.digest(), piece)
            start = piece.cut
            ids += piece.tokens
        rest = self._encode_after(ids, text, start, len(text))
        return self._encode(text) if rest is None else ids + rest

    def _find_cut(self, text: str, end: int) -> int | None:
        for match in islice(_CUT.finditer(text, end - BLOCK // 2, end - MARGIN), MAX_CUTS_TRIED):
            cut = match.start()
            before = self._encode(text[cut - MARGIN : cut])
            if self._encode(text[cut - MARGIN : cut + MARGIN])[: len(before)] == before:
                return cut
        return None

    def _encode_after(self, ids: list[int], text: str, start: int, end: int) -> list[int] | None:
        """The tokens of `text[start:end]` that follow `ids`, or None if the two would not join."""
        if not start:
            return self._encode(text[:end])
        # The margin comes along, since some tokenizers encode the start of a text differently.
        before = self._encode(text[start - MARGIN : start])
        tokens = self._encode(text[start - MARGIN : end])
        joins = before[-1:] == ids[-1:] and tokens[: len(before)] == before
        return tokens[len(before) :] if joins else None

    def _recall(self, namespace: str | None, key: bytes) -> _Piece | None:
        if namespace is None or key in self._shared:
            return self._shared.get(key)
        return self._recent.get(current_errand().tenant, (namespace, key))

    def _remember(self, namespace: str | None, key: bytes, piece: _Piece) -> None:
        if namespace is None:
            self._shared[key] = piece
        else:
            self._recent.put(current_errand().tenant, (namespace, key), piece)
