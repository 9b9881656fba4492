"""Reads what a model's folder says about text."""

from pathlib import Path
from typing import Any

import msgspec

from ...ipc.errors import StartupError
from ...ipc.lifecycle import ModelDefaults
from ...ipc.settings import EngineSettings
from . import stand_in

SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")


class TextFiles:
    def __init__(self, settings: EngineSettings) -> None:
        self._folder = Path(settings.folder)
        self._stands_in = settings.dummy_weight and not (self._folder / "tokenizer.json").exists()

    def tokenizer_json(self) -> str:
        if self._stands_in:
            return stand_in.tokenizer_json(self._object("config.json").get("vocab_size", 0))
        return self._text("tokenizer.json")

    def chat_template(self) -> str | None:
        if (self._folder / "chat_template.jinja").exists():
            return self._text("chat_template.jinja")
        template = self._object("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return template or (stand_in.CHAT_TEMPLATE if self._stands_in else None)

    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like, by name."""
        found = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            for name, token in self._object(file).items():
                if name in SPECIAL_TOKEN_NAMES and token:
                    found[name] = token["content"] if isinstance(token, dict) else token
        return found

    def generation_config(self) -> dict[str, Any]:
        """Just what it states."""
        generation = self._object("generation_config.json")
        values = {name: value for name, value in generation.items() if value is not None}
        if values.get("do_sample") is False:
            values["temperature"] = 0.0
        return values

    def defaults(self, tokenizer_end_token: int | None) -> ModelDefaults:
        values = self.generation_config()
        ends = values.get("eos_token_id", self._object("config.json").get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_end_token]
        values["end_tokens"] = [token for token in ends if token is not None]
        try:
            return msgspec.convert(values, ModelDefaults)
        except msgspec.ValidationError as error:
            path = self._folder / "generation_config.json"
            raise StartupError(f"{path} is not valid: {error}") from None

    def _text(self, name: str) -> str:
        path = self._folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            raise StartupError(f"{self._folder} has no {name}") from None
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None

    def _object(self, name: str) -> dict[str, Any]:
        """A file that is absent says nothing."""
        if not (self._folder / name).exists():
            return {}
        try:
            return msgspec.json.decode(self._text(name), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise StartupError(f"{self._folder / name} is not valid: {error}") from None
