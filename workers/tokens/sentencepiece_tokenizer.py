"""A tokenizer that SentencePiece runs, between the added tokens."""

import re
import string
from collections.abc import Collection
from typing import Any

from sentencepiece import SentencePieceProcessor

from ...ipc.errors import StartupError
from .escaper import other_marks
from .table import AddedFlags, Spacing, TokenTable, any_of, is_control

_PLAIN = AddedFlags(special=False)


class SentencePieceTokenizer:
    def __init__(self, model: Any, tokens: TokenTable, name: str, spacing: Spacing) -> None:
        """`model` is a ModelProto."""
        added = ((tokens.pieces[token], how) for token, how in tokens.added.items())
        self.controls = [piece for piece, how in added if is_control(piece, how.special)]
        controls = set(self.controls)
        for piece, text in zip(model.pieces, tokens.pieces, strict=False):
            # SentencePiece would find a control token in any text, and a renamed one by its old.
            is_hidden = text in controls or text != piece.piece
            if is_hidden and piece.type in (piece.NORMAL, piece.USER_DEFINED):
                piece.type = piece.CONTROL
        symbols = (piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED)
        self.added = list({*symbols, *(tokens.pieces[token] for token in tokens.added)})
        needed = {spacing.first, spacing.later, False}
        self._processors = {adds_space: _load(model, adds_space, name) for adds_space in needed}
        self._spacing = spacing
        self._tokens = tokens
        self._added = any_of(tokens.pieces[token] for token in tokens.added)
        self._mark, self._other_marks = "", re.compile("")  # until `delete_mark`
        self.edges = tokens.edges

    def delete_mark(self, mark: str, hidden: Collection[str]) -> None:
        self._mark = mark
        # SentencePiece would find a symbol of its own again, so there the mark makes a cut.
        self._other_marks = re.compile(other_marks(mark, set(hidden).difference(self.controls)))

    def encode(self, text: str) -> list[int]:
        parts = self._added.split(text)  # texts, with an added token between each two
        between = [self._tokens.ids[piece] for piece in parts[1::2]]
        flags = [_PLAIN, *(self._tokens.added[token] for token in between), _PLAIN]
        spaces = string.whitespace if self._tokens.from_gguf else None
        ids: list[int] = []
        for index, part in enumerate(parts[::2]):
            part = part.lstrip(spaces) if flags[index].rstrip else part
            part = part.rstrip(spaces) if flags[index + 1].lstrip else part
            if part:
                adds_space = self._spacing.later if index else self._spacing.first
                adds_space &= self._spacing.doubles or part[0] not in " ▁"
                for run in self._other_marks.sub("", part).split(self._mark):
                    ids += self._processors[adds_space].encode(run)
                    adds_space = False
            ids += between[index : index + 1]
        return ids

    def token_id(self, piece: str) -> int | None:
        return self._tokens.ids.get(piece)

    def piece(self, token: int) -> str:
        return self._tokens.pieces[token]

    def max_token_length(self) -> int:
        return max(map(len, self._tokens.pieces))


def _load(model: Any, adds_space: bool, name: str) -> Any:
    model.normalizer_spec.add_dummy_prefix = adds_space
    try:
        return SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"{name} is not valid: {error}") from None
