"""Where weights come from: safetensors files, or a random generator."""

import mmap
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from ml_dtypes import bfloat16
from safetensors import SafetensorError, safe_open

from ....hub.files import files_at
from ....ipc.errors import StartupError
from ..layers import Matrix, Weight

DTYPES = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32}
DIGEST_THREADS = 4


class WeightCount(NamedTuple):
    weights: int
    size: int  # in bytes


class Checkpoint(Protocol):
    """Names and conventions are those of the model's safetensors on the hub."""

    quantized: dict[str, WeightCount]  # what is stored in each of GGUF's block formats

    def __contains__(self, name: str) -> bool: ...

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the stored tensors, unless the format's reader refuses those that it does not know."""
        ...

    def tensor(self, name: str, *shape: int) -> Weight: ...

    def matrix(self, name: str, rows: int, depth: int) -> Matrix:
        """Like `tensor`, but left quantised if it is stored so."""
        ...

    def digest(self) -> str:
        """Of every byte of every tensor, however they are spread over files."""
        ...


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Safetensors:
    """Tensors are views of the mapped files, so a rank reads only the parts that it slices out."""

    def __init__(self, folder: Path, files: list[str] | None = None) -> None:
        self.quantized: dict[str, WeightCount] = {}
        self._folder = folder
        self._entries: dict[str, tuple[_Entry, memoryview]] = {}
        for path in (folder / name for name in files or files_at(folder).weights):
            try:
                self._map(path)
            except (OSError, ValueError, SafetensorError, msgspec.MsgspecError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None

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
        if entry.dtype not in DTYPES:
            raise StartupError(f"{name} is stored as {entry.dtype}; use bf16, fp16 or fp32")
        return np.frombuffer(data, DTYPES[entry.dtype]).reshape(shape)

    def matrix(self, name: str, rows: int, depth: int) -> Matrix:
        return self.tensor(name, rows, depth)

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


def digest_of(names: Iterable[str], describe: Callable[[str], str]) -> str:
    with ThreadPoolExecutor(DIGEST_THREADS) as threads:
        lines = threads.map(describe, sorted(names))
    return sha256("".join(lines).encode()).hexdigest()


class RandomWeights:
    """Seeded by name, so that every rank, device and run sees the same model."""

    ROW_SHIFT = 8

    def __init__(self) -> None:
        self.quantized: dict[str, WeightCount] = {}

    def __contains__(self, name: str) -> bool:
        return False  # none is stored: each is made when it is asked for

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def matrix(self, name: str, rows: int, depth: int) -> Matrix:
        return self.tensor(name, rows, depth)

    def digest(self) -> str:
        return "random"

    def tensor(self, name: str, *shape: int) -> Weight:
        # These scales keep activations near 1 through any depth, as a trained model's are.
        mean, deviation = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        # Rows are overlapping windows on one random run: billions of draws would take minutes.
        rows = shape[0] if len(shape) == 2 else 1
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        run = generator.normal(mean, deviation, (rows - 1) * self.ROW_SHIFT + shape[-1])
        windows = np.lib.stride_tricks.sliding_window_view(run.astype(bfloat16), shape[-1])
        return windows[:: self.ROW_SHIFT].reshape(shape)
