"""Where weights come from: safetensors files, or a random generator."""

import zlib
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from ...ipc.errors import StartupError

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint(Protocol):
    def tensor(self, name: str, *shape: int) -> torch.Tensor: ...


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Safetensors:
    """Tensors are views of the mapped files, so a rank reads only the parts that it slices out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {}
        for path in _weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} in {self._folder} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}"
            )
        if tensor.dtype not in DTYPES:
            raise StartupError(f"{name} is stored as {tensor.dtype}; use bf16, fp16 or fp32")
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            names = msgspec.json.decode(index.read_text("utf-8-sig"), type=_Index).weight_map
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            raise StartupError(f"cannot read {index}: {error}") from None
        return [folder / name for name in sorted(set(names.values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} holds no .safetensors file; other weight formats are not loaded")


class RandomWeights:
    """Seeded by name, so every rank and run on one kind of device sees the same model."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        # These scales keep activations near 1 through any depth, as a trained model's are.
        mean, deviation = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        return tensor.normal_(mean, deviation, generator=self._generator)
