"""Reads what a GGUF file says about text. Its tokens are meant to come out as in llama.cpp."""

from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import TokenType
from msgspec import Struct

from ...engine.weights.gguf.config import architecture_of
from ...engine.weights.gguf.file import Fields, GgufFile
from ...ipc.errors import StartupError
from .encoder import Encoder
from .json_tokenizer import JsonTokenizer
from .pre_tokenizers import PRE_TOKENIZERS
from .tokens import Added, Tokens

# A file names only one or two of the tokens that end a reply, so the rest are known by their text.
END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>", "<EOT>"),
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
)
END_CONTROLS = ("</s>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")  # "</s>" can be plain HTML
SAMPLING = {  # generation_config.json's names for the keys under general.sampling
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class _Keys(Struct):
    """Those under tokenizer.ggml."""

    model: str
    tokens: list[str]
    pre: str = ""
    token_type: list[int] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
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

    @cached_property
    def documents(self) -> dict[str, dict[str, Any]]:
        """What a folder's JSON files would say, by their names."""
        keys, tokens = self._read()
        named = {
            "bos_token": keys.bos_token_id,
            "eos_token": keys.eos_token_id,
            "unk_token": keys.unknown_token_id,
            "pad_token": keys.padding_token_id,
        }
        ends = [keys.eos_token_id, keys.eot_token_id, keys.eom_token_id] + [
            token
            for token, how in tokens.added.items()
            if how.special and tokens.pieces[token] in END_TEXTS + END_CONTROLS
        ]
        template = self._file.get("tokenizer.chat_template")
        if not isinstance(template, str | None):
            raise StartupError(f"the chat template in {self._file.path} is not text")
        return {
            "tokenizer_config.json": {"chat_template": template}
            | {name: keys.tokens[token] for name, token in named.items() if token is not None},
            "generation_config.json": {"eos_token_id": ends}
            | {name: self._file.get(f"general.sampling.{key}") for key, name in SAMPLING.items()},
        }

    def tokenizer_json(self) -> str:
        """Without the merges, which only the encoder needs."""
        keys, tokens = self._read()
        if keys.model == "llama":
            return tokens.sentencepiece_json(keys.add_space_prefix)
        return tokens.byte_level_json(PRE_TOKENIZERS[keys.pre], merges=[])

    def encoder(self) -> Encoder:
        keys, tokens = self._read()
        if keys.model == "gpt2":
            merges = self._section(_Merges).merges
            source = tokens.byte_level_json(PRE_TOKENIZERS[keys.pre], merges)
            tokenizer = JsonTokenizer(source, self._name)
            tokenizer.opening, tokenizer.closing = tokens.opening, tokens.closing
            return Encoder(tokenizer, opens_chats=True)
        from .sentencepiece_tokenizer import SentencePieceTokenizer

        model = _to_sentencepiece(keys, tokens)
        return Encoder(SentencePieceTokenizer(model, tokens, self._name), opens_chats=True)

    def _section(self, kind: type[Fields]) -> Fields:
        keys = self._file.section("tokenizer.ggml.", kind)
        self._file.release()
        return keys

    def _read(self) -> tuple[_Keys, Tokens]:
        keys = self._section(_Keys)
        if problem := _unsupported(keys):
            raise StartupError(f"{self._file.path} has {problem}")
        if keys.model == "llama":
            keys.bos_token_id = 1 if keys.bos_token_id is None else keys.bos_token_id
            keys.eos_token_id = 2 if keys.eos_token_id is None else keys.eos_token_id
        for name in _Keys.__struct_fields__:
            if name.endswith("_id") and getattr(keys, name) not in range(len(keys.tokens)):
                setattr(keys, name, None)  # some converters write -1, as 4294967295
        return keys, _to_tokens(keys)


def _unsupported(keys: _Keys) -> str | None:
    if keys.model not in ("gpt2", "llama"):
        return f"the tokenizer {keys.model!r}; Stoker has byte-level BPE and SentencePiece"
    if keys.model == "gpt2" and not keys.pre:
        return "no name for its pre-tokenizer; convert it again with a current llama.cpp"
    if keys.model == "gpt2" and keys.pre not in PRE_TOKENIZERS:
        return f"the pre-tokenizer {keys.pre!r}; Stoker knows {', '.join(sorted(PRE_TOKENIZERS))}"
    if keys.model == "llama" and not BYTE_PIECES.issubset(keys.tokens):
        return "a SentencePiece tokenizer without a token for each byte"
    for name, values in ("types", keys.token_type), ("scores", keys.scores):
        if 0 < len(values) < len(keys.tokens):
            return f"{len(keys.tokens)} tokens, but {len(values)} {name}"
    return "tokens to suppress, which is not supported" if keys.suppress_tokens else None


def _to_tokens(keys: _Keys) -> Tokens:
    pieces, added, end_texts = list(keys.tokens), {}, set(END_TEXTS)
    kinds = keys.token_type or [TokenType.NORMAL] * len(pieces)
    ordinary = {TokenType.NORMAL, TokenType.BYTE}
    for token, (piece, kind) in enumerate(zip(keys.tokens, kinds, strict=False)):
        if piece in end_texts:
            added[token] = Added(special=True)
        elif kind in ordinary or not piece:
            continue
        elif kind == TokenType.UNUSED:
            pieces[token] = ""
        else:
            added[token] = Added(special=kind != TokenType.USER_DEFINED)
    adds_bos = keys.add_bos_token
    if adds_bos is None:
        adds_bos = keys.model == "llama" or PRE_TOKENIZERS[keys.pre].adds_bos
    bos, eos = keys.bos_token_id, keys.eos_token_id
    opening = [bos] if adds_bos and bos is not None else []
    return Tokens(pieces, added, opening, [eos] if keys.add_eos_token and eos is not None else [])


def _to_sentencepiece(keys: _Keys, tokens: Tokens) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, kinds = ModelProto(), ModelProto.SentencePiece
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = keys.add_space_prefix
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
