"""Reads the small files of a model's folder, and names the file in every complaint."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ...ipc.errors import StartupError
from ...ipc.files import decode_text

Json = dict[str, Any]


class Documents:
    def __init__(self, path: Path, stated: dict[str, Json] | None = None) -> None:
        """A GGUF file has `stated`: what a folder's JSON files would say, by their names."""
        self.path = path
        self._stated = stated

    def has(self, name: str) -> bool:
        return (self.path / name).exists() if self._stated is None else name in self._stated

    def where(self, name: str) -> Path:
        return self.path / name if self._stated is None else self.path

    def text(self, name: str) -> str:
        try:
            return decode_text((self.path / name).read_bytes())
        except FileNotFoundError:
            raise StartupError(f"{self.path} has no {name}") from None
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read {self.path / name}: {error}") from None

    def decode(self, name: str, kind: Any) -> Any:
        """Decodes a large JSON file, of which `kind` may want only a part."""
        try:
            return msgspec.json.decode(self.text(name), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.invalid(name, error) from None

    def object(self, name: str) -> Json:
        """A JSON file's object, or an empty one if it is absent. It may hold `Infinity`."""
        if not self.has(name):
            return {}
        if self._stated is not None:
            return self._stated[name]
        try:
            document = json.loads(self.text(name))
            msgspec.json.encode(document)  # which fails on half a surrogate pair
        except (ValueError, RecursionError) as error:
            raise self.invalid(name, error) from None
        return dict(self.convert(name, document, Json))

    def convert(self, name: str, value: Any, kind: Any, field: str = "") -> Any:
        """Checks `value` against `kind`. It is all of the file `name`, or one `field` of it."""
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise self.invalid(name, f"{field}: {error}" if field else error) from None

    def invalid(self, name: str, problem: Exception | str) -> StartupError:
        return StartupError(f"{self.where(name)} is not valid: {problem}")
