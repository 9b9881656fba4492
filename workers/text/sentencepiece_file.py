"""Reads a folder's tokenizer.model."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from msgspec import Meta, Struct
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from ...ipc.errors import StartupError
from .encoder import Encoder
from .sentencepiece_tokenizer import SentencePieceTokenizer
from .tokens import Added, Tokens

TokenId = Annotated[int, Meta(ge=0, lt=2**24)]


class _AddedToken(Struct):
    content: Annotated[str, Meta(min_length=1)]
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Options(Struct):
    """Of tokenizer_config.json, with the defaults of Llama's tokenizer."""

    added_tokens_decoder: dict[TokenId, _AddedToken] = {}
    add_bos_token: bool = True
    add_eos_token: bool = False
    add_prefix_space: bool | None = None
    legacy: bool | None = None  # unless False, text after an added token begins with a space


class SentencePieceFile:
    def __init__(
        self, path: Path, config: dict[str, Any], more: dict[str, Any], named: dict[str, str]
    ) -> None:
        """`more` is added_tokens.json, and `named` has the text of `bos_token` and its like."""
        self._path = path
        try:
            self._model = ModelProto.FromString(path.read_bytes())
            self._options = msgspec.convert(config, _Options, str_keys=True)
            more = msgspec.convert(more, dict[str, TokenId])
        except (OSError, DecodeError, msgspec.ValidationError) as error:
            raise StartupError(f"cannot read {path} and its settings: {error}") from None
        if not self._model.pieces:
            raise StartupError(f"{path} is not a SentencePiece model")
        if self._options.add_prefix_space is False:
            self._model.normalizer_spec.add_dummy_prefix = False
        spec = self._model.trainer_spec
        own = {
            "bos_token": spec.bos_piece,
            "eos_token": spec.eos_piece,
            "unk_token": spec.unk_piece,
        }
        pieces = {piece.piece for piece in self._model.pieces}
        self.special_tokens = {name: text for name, text in own.items() if text in pieces} | named
        self._extra = {
            token: _AddedToken(text, text in named.values()) for text, token in more.items() if text
        } | self._options.added_tokens_decoder

    def tokenizer_json(self) -> str:
        return self._tokens().sentencepiece_json(self._model.normalizer_spec.add_dummy_prefix)

    def encoder(self) -> Encoder:
        spaces_each = self._options.legacy is not False
        return Encoder(
            SentencePieceTokenizer(self._model, self._tokens(), str(self._path), spaces_each)
        )

    def _tokens(self) -> Tokens:
        pieces, named = [piece.piece for piece in self._model.pieces], self.special_tokens
        added = {
            token: Added(special=True)
            for token, piece in enumerate(self._model.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN) or piece.piece in named.values()
        }
        pieces += [""] * (max(self._extra, default=0) + 1 - len(pieces))
        for token, extra in self._extra.items():
            pieces[token] = extra.content
            added[token] = Added(extra.special or token in added, extra.lstrip, extra.rstrip)

        def edge(name: str, is_added: bool) -> list[int]:
            return [pieces.index(named[name])] if is_added and named.get(name) in pieces else []

        bos, eos = self._options.add_bos_token, self._options.add_eos_token
        return Tokens(pieces, added, edge("bos_token", bos), edge("eos_token", eos))
