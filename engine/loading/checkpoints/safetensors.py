"""A folder's safetensors files as one checkpoint."""

import mmap
import zlib
from itertools import count, takewhile
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ....hub.files import files_at
from ....ipc.errors import StartupError
from ..formats import mxfp4
from ..formats.matrix import Matrix, Weight
from .checkpoint import DTYPES, Checkpoint, WeightCount, digest_of

_CODES, _SCALES = f"_proj{mxfp4.CODES}", f"_proj{mxfp4.SCALES}"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Safetensors(Checkpoint):
    """Tensors are views of the mapped files, so a rank reads only the parts that it slices out."""

    def __init__(self, folder: Path, files: list[str] | None = None) -> None:
        self._folder = folder
        self._entries: dict[str, tuple[_Entry, memoryview]] = {}
        for path in (folder / name for name in files or files_at(folder).weights):
            try:
                self._map(path)
            except (OSError, ValueError, SafetensorError, msgspec.MsgspecError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
        codes = sum(len(data) for name, (_, data) in self._entries.items() if name.endswith(_CODES))
        count = WeightCount(2 * codes, mxfp4.stored_bytes(2 * codes))
        self.quantized = {mxfp4.KIND: count} if codes else {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, (entry, _) in self._entries.items()}

    def tensor(self, name: str, *shape: int) -> Weight:
        if name not in self._entries:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        entry, data = self._entries[name]
        if entry.shape != shape:
            raise StartupError(
                f"{name} in {self._folder} has the shape {entry.shape}, "
                f"but config.json implies {shape}"
            )
        if name.endswith((_CODES, _SCALES)):
            if entry.dtype != "U8":
                raise StartupError(f"{name} is stored as {entry.dtype}, but MXFP4 is in U8")
            return np.frombuffer(data, np.uint8).reshape(shape)
        if entry.dtype not in DTYPES:
            raise StartupError(f"{name} is stored as {entry.dtype}; use bf16, fp16 or fp32")
        return np.frombuffer(data, DTYPES[entry.dtype]).reshape(shape)

    def table(self, module: str, num_rows: int, width: int) -> dict[str, Matrix]:
        shards = takewhile(self.__contains__, (f"{module}.shard_{n}.weight" for n in count()))
        shapes = self.shapes()
        return {
            name: self.tensor(name, (shapes.get(name) or (num_rows,))[0], width)
            for name in list(shards) or [f"{module}.weight"]
        }

    def integers(self, name: str, count: int) -> tuple[int, ...] | None:
        if name not in self._entries:
            return None
        entry, data = self._entries[name]
        if (entry.dtype, entry.shape) != ("I64", (count,)):
            raise StartupError(f"{name} in {self._folder} must be {count} integers of 64 bits")
        return tuple(np.frombuffer(data, "<i8").tolist())

    def digest(self) -> str:
        def describe(name: str) -> str:
            entry, data = self._entries[name]
            shape = "x".join(map(str, entry.shape))
            return f"{name} {entry.dtype} {shape} {zlib.crc32(data):08x}\n"

        return digest_of(self._entries, describe)

    def _map(self, path: Path) -> None:
        # The library checks the file. It would copy each tensor, so the views are our own.
        names = safe_open(path, "numpy").keys()
        with path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))[file.tell() :]
        fields = msgspec.json.decode(header)
        for name in names:
            entry = msgspec.convert(fields[name], _Entry)
            self._entries[name] = entry, data[slice(*entry.data_offsets)]
