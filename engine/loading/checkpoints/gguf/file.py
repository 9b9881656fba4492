"""Maps a GGUF file, or all the parts of a split one."""

import mmap
import struct
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField, ReaderTensor
from numpy.typing import NDArray

from .....hub.gguf_names import split_parts
from .....ipc.errors import StartupError

Fields = TypeVar("Fields", bound=msgspec.Struct)

_LENGTH = struct.Struct("<Q")  # ahead of each string


class GgufFile:
    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in split_parts(path.name)]
        if len(paths) > 1 and (missing := [part for part in paths if not part.exists()]):
            raise StartupError(f"{missing[0]} is missing: the model is split in {len(paths)} files")
        self.path = paths[0]
        self._readers = [_open(part) for part in paths]
        self._fields = self._readers[0].fields
        self.tensors: dict[str, ReaderTensor] = {
            tensor.name: tensor for reader in self._readers for tensor in reader.tensors
        }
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
            return _value(self._fields[key]) if key in self._fields else None
        except UnicodeError:
            raise StartupError(f"{key} in {self.path} is not valid UTF-8") from None

    def keys(self, prefix: str) -> list[str]:
        """Those that begin with `prefix`, without it."""
        return [key.removeprefix(prefix) for key in self._fields if key.startswith(prefix)]

    def section(self, prefix: str, kind: type[Fields]) -> Fields:
        """Of the keys that begin with `prefix`, those that `kind` has fields for."""
        keys = set(self.keys(prefix)).intersection(kind.__struct_encode_fields__)
        try:
            return msgspec.convert({key: self.get(prefix + key) for key in keys}, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{prefix}* in {self.path} is not valid: {error}") from None

    def release(self) -> None:
        """Stops the pages read so far from counting as this process's memory. Views stay valid."""
        for reader in self._readers:
            assert isinstance(reader.data.base, mmap.mmap)
            reader.data.base.madvise(mmap.MADV_DONTNEED)


class _Reader(GGUFReader):
    """The library takes seconds over a vocabulary, making an array for each of its tokens.

    Here a list is one part, which is decoded only if someone asks for it.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if item == GGUFValueType.ARRAY:
            raise ValueError("its metadata has a list of lists")
        if item == GGUFValueType.STRING:
            end, length_at = start, partial(_LENGTH.unpack_from, self.data.data)
            try:
                for _ in range(count):
                    end += _LENGTH.size + length_at(end)[0]
            except (struct.error, OverflowError):
                raise EOFError from None
            part = self._get(start, np.uint8, end - start)
        else:
            part = self._get(start, self.gguf_scalar_to_np[item], count)
        return 12 + part.nbytes, [part], [0], [GGUFValueType.ARRAY, item]


def _open(path: Path) -> GGUFReader:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(
                    f"{path} is not a GGUF file; give one, or the folder that holds config.json "
                    "and the weights"
                )
        reader = _Reader(path)
    except EOFError:
        raise StartupError(
            f"{path} is truncated: it ends after {path.stat().st_size} bytes; download it again"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    _check_layout(path, reader)
    return reader


def _check_layout(path: Path, reader: GGUFReader) -> None:
    """Data begins where the header ends, so a header of the wrong length shifts every weight."""
    offset, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in reader.tensors:  # llama.cpp too wants each to follow the one before
        if tensor.data_offset != offset:
            raise StartupError(f"{path} is damaged: {tensor.name!r} is not where it should be")
        offset += tensor.n_bytes + -tensor.n_bytes % alignment
    if (spare := len(reader.data) - offset) > 0:
        raise StartupError(f"{path} is damaged: {spare} bytes at its end belong to no tensor")


def _value(field: ReaderField) -> Any:
    part = field.parts[-1]
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(part[0]))  # 1e-05 as it was written, not 9.999999747e-06
    if field.types[0] != GGUFValueType.ARRAY:
        return field.contents()
    return _strings(part.tobytes()) if field.types[1] == GGUFValueType.STRING else part.tolist()


def _strings(data: bytes) -> list[str]:
    strings, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end].decode())
    return strings
