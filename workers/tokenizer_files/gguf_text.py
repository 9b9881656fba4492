"""Reads what a GGUF file says about text. Its tokens are meant to come out as in llama.cpp."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from msgspec import Struct

from ...engine.loading.checkpoints.gguf.config import architecture_of
from ...engine.loading.checkpoints.gguf.file import Fields, GgufFile
from ...ipc.errors import StartupError
from ..tokens.encoder import Encoder
from ..tokens.json_tokenizer import JsonTokenizer
from ..tokens.pre_tokenizers import PRE_TOKENIZERS
from ..tokens.table import Spacing, TokenTable
from .gguf_tokens import added_tokens, end_tokens

SAMPLING = {  # generation_config.json's names for the keys under general.sampling
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
} | {key: key for key in ("mirostat", "xtc_probability", "penalty_last_n", "sequence")}
TEMPLATE = "tokenizer.chat_template"
BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class _Keys(Struct):
    """The file's keys under tokenizer.ggml."""

    model: str
    tokens: list[str]
    pre: str = ""
    token_type: list[int] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True  # only SentencePiece does
    suppress_tokens: list[int] = []


class _Merges(Struct):
    merges: list[str]


class GgufText:
    """Keeps no vocabulary in memory: whoever needs one has it read again."""

    def __init__(self, path: Path) -> None:
        self._file = GgufFile(path)
        self._name = f"the tokenizer in {path}"
        architecture_of(self._file)  # an unknown one is the likelier cause of an unknown tokenizer

    def documents(self) -> dict[str, dict[str, Any]]:
        """What a folder's JSON files would say, by their names."""
        keys, tokens = self._read()
        named = {
            "bos_token": keys.bos_token_id,
            "eos_token": keys.eos_token_id,
            "unk_token": keys.unknown_token_id,
            "pad_token": keys.padding_token_id,
        }
        ends = [keys.eos_token_id, keys.eot_token_id, keys.eom_token_id, keys.fim_pad_token_id]
        ends += [keys.fim_rep_token_id, keys.fim_sep_token_id]
        ends += end_tokens(tokens.pieces, tokens.added)
        default, tool_use = (self._file.get(TEMPLATE + name) for name in ("", ".tool_use"))
        if not isinstance(default, str | None) or not isinstance(tool_use, str | None):
            raise StartupError(f"the chat template in {self._file.path} is not text")
        if tool_use and default in (None, "", "chatml"):
            default = tool_use
        return {
            "tokenizer_config.json": {"chat_template": {"default": default, "tool_use": tool_use}}
            | {name: keys.tokens[token] for name, token in named.items() if token is not None},
            "generation_config.json": {
                "eos_token_id": ends,
                "suppress_tokens": keys.suppress_tokens,
            }
            | {name: self._file.get(f"general.sampling.{key}") for key, name in SAMPLING.items()},
        }

    def tokenizer_json(self) -> str:
        """Without the merges, which only the encoder needs."""
        keys, tokens = self._read()
        if keys.model == "llama":
            return tokens.sentencepiece_json(keys.add_space_prefix)
        return tokens.bpe_json(PRE_TOKENIZERS[keys.pre], merges=[])

    def encoder(self) -> Encoder:
        keys, tokens = self._read()
        if keys.model == "gpt2":
            merges = self._section(_Merges).merges
            source = tokens.bpe_json(PRE_TOKENIZERS[keys.pre], merges)
            return Encoder(JsonTokenizer(source, self._name, tokens.edges), opens_chats=True)
        from ..tokens.sentencepiece_tokenizer import SentencePieceTokenizer

        model = _to_sentencepiece(keys, tokens)
        spacing = Spacing(keys.add_space_prefix, keys.add_space_prefix, doubles=True)
        return Encoder(SentencePieceTokenizer(model, tokens, self._name, spacing), opens_chats=True)

    def _section(self, kind: type[Fields]) -> Fields:
        keys = self._file.section("tokenizer.ggml.", kind)
        self._file.release()
        return keys

    def _read(self) -> tuple[_Keys, TokenTable]:
        keys = self._section(_Keys)
        if keys.model == "gemma4":
            keys.model, keys.pre = "gpt2", "gemma4"
        if problem := _unsupported(keys):
            raise StartupError(f"{self._file.path} has {problem}")
        for name in _Keys.__struct_fields__:
            if name.endswith("_id") and getattr(keys, name) not in range(len(keys.tokens)):
                setattr(keys, name, None)  # some converters write -1, as 4294967295
        if keys.model == "llama":
            keys.bos_token_id = 1 if keys.bos_token_id is None else keys.bos_token_id
            keys.eos_token_id = 2 if keys.eos_token_id is None else keys.eos_token_id
        elif keys.pre in ("gemma4", "granite-embed-multi-311m"):
            keys.add_bos_token = True  # whatever the file says
        return keys, _to_tokens(keys, str(self._file.get("general.name")))


def _unsupported(keys: _Keys) -> str | None:
    if keys.model not in ("gpt2", "llama"):
        return f"the tokenizer {keys.model!r}; Stoker has BPE and SentencePiece"
    if keys.model == "gpt2" and not keys.pre:
        return "no name for its pre-tokenizer; convert it again with a current llama.cpp"
    if keys.model == "gpt2" and keys.pre not in PRE_TOKENIZERS:
        return f"the pre-tokenizer {keys.pre!r}, which Stoker does not know"
    if keys.model == "llama" and not BYTE_PIECES.issubset(keys.tokens):
        return "a SentencePiece tokenizer without a token for each byte"
    for name, values in ("types", keys.token_type), ("scores", keys.scores):
        if 0 < len(values) < len(keys.tokens):
            return f"{len(keys.tokens)} tokens, but {len(values)} {name}"
    return None


def _to_tokens(keys: _Keys, model_name: str) -> TokenTable:
    kinds = keys.token_type or [TokenType.NORMAL] * len(keys.tokens)
    added = added_tokens(keys.tokens, kinds, model_name)
    pieces = [
        "" if kind == TokenType.UNUSED and token not in added else piece
        for token, (piece, kind) in enumerate(zip(keys.tokens, kinds, strict=False))
    ]
    adds_bos = keys.add_bos_token
    if adds_bos is None:
        adds_bos = keys.model == "llama" or PRE_TOKENIZERS[keys.pre].adds_bos
    bos, eos = keys.bos_token_id, keys.eos_token_id
    opening = [bos] if adds_bos and bos is not None else []
    closing = [eos] if keys.add_eos_token and eos is not None else []
    return TokenTable(pieces, added, (opening, closing), from_gguf=True)


def _to_sentencepiece(keys: _Keys, tokens: TokenTable) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, kinds = ModelProto(), ModelProto.SentencePiece
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.remove_extra_whitespaces = False
    add, scores = model.pieces.add, keys.scores or [0.0] * len(tokens.pieces)
    for token, (piece, score) in enumerate(zip(tokens.pieces, scores, strict=False)):
        is_control = token in tokens.added and tokens.added[token].special
        if is_control or tokens.ids.get(piece) != token or "\0" in piece:
            add(piece=f" {token}", type=kinds.CONTROL)  # holds the id; no text reaches it
        else:
            add(piece=piece, score=score, type=kinds.BYTE if piece in BYTE_PIECES else kinds.NORMAL)
    add(piece=" unknown", type=kinds.UNKNOWN)  # required, but the bytes leave it no use
    return model
