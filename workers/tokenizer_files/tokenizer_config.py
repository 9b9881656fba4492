"""Reads tokenizer_config.json and the two files that came before it, as transformers does."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...ipc.errors import StartupError
from ..tokens.table import AddedFlags, Edges, Spacing, TokenId, TokenTable
from .documents import Documents

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

# The classes of transformers that have rules of their own, with the tokens that they name.
_END = "<|endoftext|>"
CLASSES = {
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Gemma": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "Qwen3_5": {"eos": _END, "unk": _END, "pad": _END},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
}
_USUAL_CLASSES = {
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma"),
    "qwen3_5_text": "Qwen3_5",
}
_IMPOSED_CLASSES = {  # whatever the files say
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5"),
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral", "phi3", "glm4_moe"), ""),
}


class AddedToken(Struct):
    """An entry of `added_tokens` in a tokenizer.json."""

    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None

    def __post_init__(self) -> None:
        if self.normalized is None:
            self.normalized = not self.special


_Token = str | AddedToken


class _Options(Struct):
    added_tokens_decoder: dict[TokenId, AddedToken] | None = None
    additional_special_tokens: list[_Token] | None = None
    extra_special_tokens: list[_Token] | dict[str, _Token] | None = None
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None


class _Model(Struct):
    model_type: str = ""
    tokenizer_class: str | None = None


class TokenizerConfig:
    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        fields = documents.object(CONFIG)
        self.options: _Options = documents.convert(CONFIG, fields, _Options)
        for name in filter(fields.get, ("split_special_tokens", "fast_tokenizer_files")):
            raise StartupError(f"{documents.where(CONFIG)} sets {name}, which is not supported")
        self.kind = self._class()  # a key of CLASSES, or else empty
        self._named = self._read_names(CONFIG, fields, self.options)
        self._unnamed = _unnamed(self.options)
        self.listed = self.options.added_tokens_decoder or {}
        if self.options.added_tokens_decoder is None:
            self._read_older_files()

    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like, by name."""
        usual = {f"{name}_token": text for name, text in CLASSES.get(self.kind, {}).items()}
        stated = {name: token and token.content for name, token in self._named.items()}
        return {name: text for name, text in (usual | stated).items() if text}

    def added_tokens(self, vocab: Mapping[str, int], own: Iterable[AddedToken]) -> list[AddedToken]:
        """The config's added tokens and a file's `own`. New ones get the next free ids."""
        added = {token.content: token for token in own}
        is_newer = self.options.added_tokens_decoder is not None
        for _, token in sorted(self.listed.items()):
            if is_newer or token.content not in added:
                added[token.content] = token
        named = dict.fromkeys(NAMES) | self._named  # in the order in which they get their ids
        for token in (*filter(None, named.values()), *self._unnamed):
            added.setdefault(token.content, token)
            if self.kind == "Qwen2":  # which adds each again, by its text alone
                added[token.content] = AddedToken(token.content, special=True)
        for text in self.special_tokens().values():
            if text in added:
                added[text] = replace(added[text], special=True)
            elif text in vocab:
                added[text] = AddedToken(text, special=True)
        added.pop("", None)
        new = (text for text in added if text not in vocab)
        ids = {text: token for token, text in enumerate(new, len(vocab))}
        return [replace(token, id=vocab.get(t, ids.get(t))) for t, token in added.items()]

    def token_table(self, pieces: list[str], own: list[AddedToken]) -> TokenTable:
        """Adds the config's tokens to a file's pieces, among which `own` are added tokens."""
        ids = {piece: token for token, piece in enumerate(pieces)}
        if len(ids) < len(pieces):
            raise StartupError("the tokenizer has two tokens with the same text")
        pieces, added = list(pieces), {}
        for token in self.added_tokens(ids, own):
            # Gemma's class would strip only after it has respelled the spaces.
            strips = self.kind == "Gemma" and token.normalized and (token.lstrip or token.rstrip)
            if token.single_word or strips:
                marks = "single_word" if token.single_word else "normalized and lstrip or rstrip"
                problem = f"is marked {marks}, which needs a tokenizer.json"
                raise StartupError(f"the added token {token.content!r} {problem}")
            if token.id == len(pieces):
                pieces.append(token.content)
            added[token.id] = AddedFlags(token.special, token.lstrip, token.rstrip)
        edges = self.edges({pieces[token]: token for token in added})
        return TokenTable(pieces, added, edges, num_appended=len(pieces) - len(ids))

    def edges(self, ids: Mapping[str, int]) -> Edges:
        """What stands before and after a prompt, if no tokenizer.json says so."""
        named, options = self.special_tokens(), self.options

        def edge(name: str, is_added: bool | None) -> list[int]:
            return [ids[named[name]]] if is_added and named.get(name) in ids else []

        return edge("bos_token", options.add_bos_token), edge("eos_token", options.add_eos_token)

    def llama_spacing(self) -> Spacing:
        first = self.options.add_prefix_space is not False
        return Spacing(first, later=first and bool(self.options.legacy), doubles=False)

    def set_default_names(self, texts: dict[str, str]) -> None:
        """Takes `bos_token` and its like from a tokenizer's own file, where the config has none."""
        for name in texts.keys() - self._named.keys() - self.special_tokens().keys():
            self._named[name] = AddedToken(texts[name], special=True)

    def _class(self) -> str:
        documents = self._documents
        model = documents.convert("config.json", documents.object("config.json"), _Model)
        stated = self.options.tokenizer_class or model.tokenizer_class or ""
        name = stated.removesuffix("Fast").removesuffix("Tokenizer")
        name = _IMPOSED_CLASSES.get(model.model_type, name or _USUAL_CLASSES.get(model.model_type))
        return name if name in CLASSES else ""

    def _read_older_files(self) -> None:
        documents = self._documents
        fields = documents.object(SPECIAL_TOKENS)
        options = documents.convert(SPECIAL_TOKENS, fields, _Options)
        self._named |= self._read_names(SPECIAL_TOKENS, fields, options)
        self._unnamed += _unnamed(options)
        special = {*self.special_tokens().values(), *(token.content for token in self._unnamed)}
        ids = documents.convert(ADDED_TOKENS, documents.object(ADDED_TOKENS), dict[str, TokenId])
        self.listed = {id: AddedToken(text, special=text in special) for text, id in ids.items()}

    def _read_names(
        self, file: str, fields: dict[str, Any], options: _Options
    ) -> dict[str, AddedToken | None]:
        """A file's `bos_token` and its like. None takes away a token that the class names."""
        stated = {
            name: value
            for name, value in fields.items()
            if name in NAMES or (name.endswith("_token") and isinstance(value, str | dict))
        }
        named = {
            name: self._documents.convert(file, value, _Token | None, name)
            for name, value in stated.items()
        }
        if isinstance(options.extra_special_tokens, dict):
            named |= options.extra_special_tokens
        return {name: _special(token) if token else None for name, token in named.items()}


def _unnamed(options: _Options) -> list[AddedToken]:
    extra = options.extra_special_tokens or options.additional_special_tokens
    return list(map(_special, extra)) if isinstance(extra, list) else []


def _special(token: _Token) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=True)
    return replace(token, special=True)
