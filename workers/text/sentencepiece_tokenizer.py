"""A tokenizer that SentencePiece runs, between the added tokens."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sentencepiece import SentencePieceProcessor

from ...ipc.errors import StartupError
from .tokens import Added, Tokens, is_control

_PLAIN = Added(special=False)


class SentencePieceTokenizer:
    def __init__(self, model: Any, tokens: Tokens, name: str, spaces_each: bool = True) -> None:
        """`model` is a ModelProto. If it puts a space ahead of a text, `spaces_each` says whether
        the text after an added token gets one too.
        """
        added = ((tokens.pieces[token], how) for token, how in tokens.added.items())
        self.controls = [piece for piece, how in added if is_control(piece, how.special)]
        controls = set(self.controls)
        for piece in model.pieces:  # SentencePiece would find those in any text
            if piece.type in (piece.NORMAL, piece.USER_DEFINED) and piece.piece in controls:
                piece.type = piece.CONTROL
        self._first = self._later = _load(model, name)
        if not spaces_each:
            model.normalizer_spec.add_dummy_prefix = False
            self._later = _load(model, name)
        self._tokens = tokens
        self._added = _longest_of(tokens.pieces[token] for token in tokens.added)
        self._mark = ""
        self.opening, self.closing = tokens.opening, tokens.closing

    def delete_mark(self, mark: str) -> None:
        self._mark = mark

    def encode(self, text: str) -> list[int]:
        parts = self._added.split(text)  # texts, with an added token between each two
        between = [self._tokens.ids[piece] for piece in parts[1::2]]
        edges = [_PLAIN, *(self._tokens.added[token] for token in between), _PLAIN]
        ids: list[int] = []
        for index, part in enumerate(parts[::2]):
            part = part.lstrip() if edges[index].rstrip else part
            part = part.rstrip() if edges[index + 1].lstrip else part
            if part:
                processor = self._later if index else self._first
                ids += processor.encode(part.replace(self._mark, ""))
            ids += between[index : index + 1]
        return ids

    def token_id(self, piece: str) -> int | None:
        return self._tokens.ids.get(piece)

    def piece(self, token: int) -> str:
        return self._tokens.pieces[token]

    def max_token_length(self) -> int:
        return max(map(len, self._tokens.pieces))


def _load(model: Any, name: str) -> Any:
    try:
        return SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"{name} is not valid: {error}") from None


def _longest_of(words: Iterable[str]) -> re.Pattern[str]:
    """Grouped by first character, since a model can have thousands that begin with "<"."""
    rests = defaultdict(list)
    for word in sorted(words, key=len, reverse=True):
        rests[re.escape(word[0])].append(re.escape(word[1:]))
    choices = [f"{first}(?:{'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile(f"({'|'.join(choices) or '(?!)'})")
