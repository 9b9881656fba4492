"""Reads what a model's folder, or its GGUF file, says about text."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from ...ipc.errors import StartupError
from ...ipc.lifecycle import ModelDefaults
from ...ipc.settings import EngineSettings
from . import stand_in
from .encoder import Encoder

if TYPE_CHECKING:
    from .gguf_text import GgufText
    from .sentencepiece_file import SentencePieceFile

SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")

_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class TextFiles:
    """The readers of other formats are imported late, to spare most models their libraries."""

    def __init__(self, settings: EngineSettings) -> None:
        self._folder = Path(settings.model_path)
        self._gguf: GgufText | None = None
        if self._folder.is_file():
            from . import gguf_text

            self._gguf = gguf_text.GgufText(self._folder)
        has_json = (self._folder / "tokenizer.json").exists()
        self._is_sentencepiece = not has_json and (self._folder / "tokenizer.model").exists()
        has_own = self._gguf or has_json or self._is_sentencepiece
        self._stands_in = settings.dummy_weight and not has_own

    def encoder(self) -> Encoder:
        reader = self._gguf or self._sentencepiece()
        return reader.encoder() if reader else Encoder(self.tokenizer_json())

    def tokenizer_json(self) -> str:
        """Of any model, it tells what each token stands for. Encode only with `encoder`."""
        if reader := self._gguf or self._sentencepiece():
            return reader.tokenizer_json()
        if self._stands_in:
            return stand_in.tokenizer_json(self._vocab_size())
        return self._text("tokenizer.json")

    def chat_template(self) -> str | None:
        if (self._folder / "chat_template.jinja").exists():
            return self._text("chat_template.jinja")
        kind = str | list[_NamedTemplate] | None
        template = self._field("tokenizer_config.json", "chat_template", kind)
        if isinstance(template, list):
            template = {entry.name: entry.template for entry in template}.get("default")
        return template or (stand_in.CHAT_TEMPLATE if self._stands_in else None)

    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like, by name."""
        reader = self._sentencepiece()
        return reader.special_tokens if reader else self._named_tokens()

    def generation_config(self) -> dict[str, Any]:
        """Just what it states."""
        generation = self._object("generation_config.json")
        values = {name: value for name, value in generation.items() if value is not None}
        if values.get("do_sample") is False:
            values["temperature"] = 0.0
        return values

    def defaults(self, tokenizer_end_token: int | None) -> ModelDefaults:
        values = self.generation_config()
        file = "generation_config.json" if "eos_token_id" in values else "config.json"
        ends = self._field(file, "eos_token_id", _TokenId | list[_TokenId | None] | None)
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_end_token]
        values["end_tokens"] = [token for token in ends if token is not None]
        try:
            return msgspec.convert(values, ModelDefaults)
        except msgspec.ValidationError as error:
            path = self._folder if self._gguf else self._folder / "generation_config.json"
            raise StartupError(f"{path} is not valid: {error}") from None

    def _vocab_size(self) -> int:
        if isinstance(size := self._object("config.json").get("vocab_size"), int):
            return size
        from ...engine.models.families import read_config  # which knows where else it can be

        return read_config(self._folder).vocab_size

    def _named_tokens(self) -> dict[str, str]:
        found = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            stated = self._object(file)
            for name in filter(stated.get, SPECIAL_TOKEN_NAMES):
                token = self._convert(file, name, stated[name], str | _Token)
                found[name] = token if isinstance(token, str) else token.content
        return found

    def _sentencepiece(self) -> "SentencePieceFile | None":
        if not self._is_sentencepiece:
            return None
        from .sentencepiece_file import SentencePieceFile

        config, more = self._object("tokenizer_config.json"), self._object("added_tokens.json")
        path = self._folder / "tokenizer.model"
        return SentencePieceFile(path, config, more, self._named_tokens())

    def _text(self, name: str) -> str:
        path = self._folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            raise StartupError(f"{self._folder} has no {name}") from None
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None

    def _field(self, file: str, name: str, kind: Any) -> Any:
        return self._convert(file, name, self._object(file).get(name), kind)

    def _convert(self, file: str, name: str, value: Any, kind: Any) -> Any:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{name} in {self._folder / file} is not valid: {error}") from None

    def _object(self, name: str) -> dict[str, Any]:
        """A file that is absent says nothing."""
        if self._gguf:
            return self._gguf.documents.get(name, {})
        if not (self._folder / name).exists():
            return {}
        try:
            return msgspec.json.decode(self._text(name), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise StartupError(f"{self._folder / name} is not valid: {error}") from None
