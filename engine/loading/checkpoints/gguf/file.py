"""A model's GGUF file, or all the parts of a split one as if they were one."""

import mmap
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .....hub.gguf_names import split_parts
from .....ipc.errors import StartupError
from .header import GgufHeader

Fields = TypeVar("Fields", bound=msgspec.Struct)


class GgufFile:
    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in split_parts(path.name)]
        if len(paths) > 1 and (missing := [part for part in paths if not part.exists()]):
            raise StartupError(f"{missing[0]} is missing: the model is split in {len(paths)} files")
        self.path = paths[0]
        self._parts = [GgufHeader(part) for part in paths]
        self._values = self._parts[0].values
        self.tensors = {name: each for part in self._parts for name, each in part.tensors.items()}
        if (count := self.get("split.count") or 1) != len(paths):
            raise StartupError(
                f"{self.path} is a part of a model in {count} files; "
                f"their names must end like -00001-of-{count:05}.gguf"
            )
        if (count := self.get("split.tensors.count")) not in (None, len(self.tensors)):
            raise StartupError(
                f"the parts of {self.path} hold {len(self.tensors)} tensors, not {count}: "
                "they are not of the same model"
            )

    def get(self, key: str) -> Any:
        """A value of the metadata, or None."""
        try:
            return self._values[key]() if key in self._values else None
        except UnicodeError:
            raise StartupError(f"{key} in {self.path} is not valid UTF-8") from None

    def keys(self, prefix: str) -> list[str]:
        """The keys that begin with `prefix`, without it."""
        return [key.removeprefix(prefix) for key in self._values if key.startswith(prefix)]

    def section(self, prefix: str, kind: type[Fields]) -> Fields:
        """Of the keys that begin with `prefix`, those that `kind` has fields for."""
        keys = set(self.keys(prefix)).intersection(kind.__struct_encode_fields__)
        try:
            return msgspec.convert({key: self.get(prefix + key) for key in keys}, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{prefix}* in {self.path} is not valid: {error}") from None

    def release(self) -> None:
        """Stops the pages read so far from counting as this process's memory. Views stay valid."""
        for part in self._parts:
            part.mapping.madvise(mmap.MADV_DONTNEED)
