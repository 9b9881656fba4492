"""Parses one GGUF file, as docs/gguf.md in the ggml repository specifies it.

The library's `GGUFReader` makes arrays for each token of a vocabulary: on Qwen2's 151,936 it
takes 10 s and 500 MB. Here a value is decoded only when it is asked for.
"""

import mmap
import struct
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from .....ipc.errors import StartupError

VERSIONS = (2, 3)
MAX_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")  # ahead of each string


class GgufTensor(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    data: NDArray[np.uint8]


class GgufHeader:
    """A mapped file's metadata and tensors. Any fault in it is a `StartupError`."""

    def __init__(self, path: Path) -> None:
        self.values: dict[str, Callable[[], Any]] = {}  # each call decodes one
        self.tensors: dict[str, GgufTensor] = {}
        try:
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise StartupError(
                        f"{path} is not a GGUF file; give one, or the folder that holds "
                        "config.json and the weights"
                    )
                self.mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                self._at = file.tell()
            self._parse(path)
        except (EOFError, struct.error, OverflowError):
            raise StartupError(
                f"{path} is truncated: it ends after {path.stat().st_size} bytes; download it again"
            ) from None
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise StartupError(f"cannot read {path}: {error}") from None

    def _parse(self, path: Path) -> None:
        if (version := self._integer(4)) not in VERSIONS:
            raise ValueError(f"it is of version {version}" if version % 256 else "it is big-endian")
        num_tensors, num_values = self._integer(8), self._integer(8)
        for _ in range(num_values):
            if (key := self._name()) in self.values:
                raise ValueError(f"it has the key {key!r} twice")
            self.values[key] = self._value()
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        alignment = self.values.get("general.alignment", lambda: GGUF_DEFAULT_ALIGNMENT)()
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        # Data begins where the header ends, so a header of the wrong length shifts every weight.
        start = self._at = self._at + -self._at % alignment
        for name, kind, shape, offset in entries:  # llama.cpp too wants each to follow the last
            if start + offset != self._at or name in self.tensors:
                raise StartupError(f"{path} is damaged: {name!r} is not where it should be")
            block_size, block_bytes = GGML_QUANT_SIZES[kind]
            if not shape or 0 in shape or shape[-1] % block_size:
                raise ValueError(f"{name!r} has the shape {shape}, which {kind.name} cannot have")
            data = self._take(prod(shape) // block_size * block_bytes)
            self.tensors[name] = GgufTensor(kind, shape, np.frombuffer(data, np.uint8))
            self._at += -self._at % alignment
        if (spare := len(self.mapping) - self._at) > 0:
            raise StartupError(f"{path} is damaged: {spare} bytes at its end belong to no tensor")

    def _tensor_entry(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, num_dimensions = self._name(), self._integer(4)
        if num_dimensions > MAX_DIMENSIONS:
            raise ValueError(f"{name!r} has {num_dimensions} dimensions")
        shape = tuple(self._integer(8) for _ in range(num_dimensions))[::-1]
        return name, GGMLQuantizationType(self._integer(4)), shape, self._integer(8)

    def _value(self) -> Callable[[], Any]:
        kind, count = GGUFValueType(self._integer(4)), 1
        if is_list := kind == GGUFValueType.ARRAY:
            kind, count = GGUFValueType(self._integer(4)), self._integer(8)
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its metadata has a list of lists")
        if kind == GGUFValueType.STRING:
            end, length_at = self._at, partial(_LENGTH.unpack_from, self.mapping)
            for _ in range(count):
                end += _LENGTH.size + length_at(end)[0]
            data = self._take(end - self._at)
            return lambda: _strings(bytes(data)) if is_list else _strings(bytes(data))[0]
        dtype = np.dtype(kind.name.lower())
        numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        if kind == GGUFValueType.FLOAT32 and not is_list:
            return lambda: float(str(numbers[0]))  # 1e-05 as it was written, not 9.999999747e-06
        return numbers.tolist if is_list else numbers.item

    def _name(self) -> str:
        return str(self._take(self._integer(8)), "utf-8")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> memoryview:
        start, self._at = self._at, self._at + size
        if self._at > len(self.mapping):
            raise EOFError
        return memoryview(self.mapping)[start : self._at]


def _strings(data: bytes) -> list[str]:
    strings, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end].decode())
    return strings
