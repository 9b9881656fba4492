"""The bytes that each token stands for."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ...ipc.errors import StartupError
from .json_tokenizer import load_json
from .table import SENTENCEPIECE_DECODERS, TokenId, is_control


def _byte_characters() -> list[str]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""
    spare = map(chr, range(256, 512))
    return [c if c.isprintable() and c != " " else next(spare) for c in map(chr, range(256))]


BYTE_CHARACTERS = _byte_characters()
_BYTE_OF_CHARACTER = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = [*SENTENCEPIECE_DECODERS, {"type": "Metaspace", "replacement": "▁"}]


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    verbatim: bool = False  # our own field: it skips the decoder


class TokenizerModel(Struct):
    """The `model` of a tokenizer.json. A Unigram model lists its pieces, with their scores."""

    vocab: dict[str, TokenId] | list[tuple[str, float]]

    def ids(self) -> dict[str, int]:
        if isinstance(self.vocab, dict):
            return self.vocab
        return {piece: token for token, (piece, _) in enumerate(self.vocab)}


class _TokenizerFile(Struct):
    model: TokenizerModel
    normalizer: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None
    added_tokens: list[_AddedToken] = []


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        try:
            file = msgspec.json.decode(tokenizer_json, type=_TokenizerFile)
        except msgspec.DecodeError as error:
            raise StartupError(f"tokenizer.json is not valid: {error}") from None
        vocab = file.model.ids()
        decoder = file.decoder or {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        to_bytes = _choose_decoding(steps)

        self._pieces = {token: to_bytes(piece) for piece, token in vocab.items()}
        normalize = _normalizer(file.normalizer)
        for added in file.added_tokens:
            # Some are found in the normalised text, and so stand for the space that is added there.
            is_late = added.normalized and not is_control(added.content, added.special)
            piece = to_bytes(normalize(added.content) if is_late else added.content)
            # An added "café" is text, though a byte-level decoder takes its "é" for one byte.
            is_text = added.content not in vocab and "\ufffd" in piece.decode(errors="replace")
            self._pieces[added.id] = added.content.encode() if added.verbatim or is_text else piece
        self.control_tokens = {added.id for added in file.added_tokens if added.special}
        # SentencePiece puts a space ahead of the first word, which decoding takes off again.
        self.adds_leading_space = "Strip" in steps or (
            "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        )
        # The common case, ready to send: tokens that are shown and are whole characters.
        self.texts = {
            token: text
            for token, piece in self._pieces.items()
            if "\ufffd" not in (text := piece.decode(errors="replace"))
            and token not in self.control_tokens
        }

    def piece(self, token: int) -> bytes:
        """Empty for the ids that only pad a model's vocabulary."""
        return self._pieces.get(token, b"")


def _normalizer(steps: dict[str, Any] | None) -> Callable[[str], str]:
    source = {"normalizer": steps, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    normalizer = load_json(msgspec.json.encode(source).decode(), "tokenizer.json").normalizer
    return str if normalizer is None else normalizer.normalize_str


def _choose_decoding(steps: dict[str, dict[str, Any]]) -> Callable[[str], bytes]:
    if steps.keys() == {"ByteLevel"}:
        return _from_byte_level
    if steps.keys() & {"Metaspace", "Replace"} and all(map(_is_usual, steps.values())):
        return _from_sentencepiece if "ByteFallback" in steps else _with_spaces
    raise StartupError(
        f"tokenizer.json has an unsupported decoder ({', '.join(sorted(steps))}); "
        "byte-level and SentencePiece ones are supported"
    )


def _is_usual(step: dict[str, Any]) -> bool:
    return any(usual.items() <= step.items() for usual in _SENTENCEPIECE_STEPS)


def _from_byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _from_sentencepiece(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return _with_spaces(piece)


def _with_spaces(piece: str) -> bytes:
    return piece.replace("▁", " ").encode()
