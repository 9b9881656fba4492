"""A GGUF file's tensors, under the names and conventions of the model's safetensors."""

import zlib

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, ReaderTensor
from gguf.quants import dequantize

from .....ipc.errors import StartupError
from ...formats.gguf_blocks import GgufBlocks, dense
from ...layers import Matrix, Weight
from ..checkpoint import DTYPES, WeightCount, digest_of
from . import names
from .config import architecture_of
from .file import GgufFile


class GgufCheckpoint:
    def __init__(self, file: GgufFile, head_dim: int) -> None:
        self._file = file
        self._architecture = architecture_of(file)
        self._head_dim = head_dim
        self.quantized: dict[str, WeightCount] = {}
        for tensor in file.tensors.values():
            if (kind := tensor.tensor_type.name) not in DTYPES:
                weights, size = self.quantized.get(kind, (0, 0))
                self.quantized[kind] = WeightCount(
                    weights + tensor.n_elements, size + tensor.n_bytes
                )
        for kind in self.quantized:
            if not _is_decodable(GGMLQuantizationType[kind]):
                raise StartupError(f"{file.path} has {kind} weights, which are not supported")
        file.release()

    def __contains__(self, name: str) -> bool:
        return names.stored_name(self._architecture, name)[0] in self._file.tensors

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def tensor(self, name: str, *shape: int) -> Weight:
        self._file.release()  # every layer has norms, so the file is never resident as a whole
        values = dense(self._rows(name, shape)).reshape(shape)
        if self._architecture == "gemma3" and name.endswith("norm.weight"):
            return values.astype(np.float32) - 1  # the file has the 1 that Gemma adds folded in
        return values

    def matrix(self, name: str, rows: int, depth: int) -> Matrix:
        return self._rows(name, (rows, depth))

    def digest(self) -> str:
        def describe(name: str) -> str:
            tensor = self._file.tensors[name]
            shape, checksum = "x".join(map(str, tensor.shape)), zlib.crc32(tensor.data.data)
            self._file.release()
            return f"{name} {tensor.tensor_type.name} {shape} {checksum:08x}\n"

        return digest_of(self._file.tensors, describe)

    def _rows(self, name: str, shape: tuple[int, ...]) -> Matrix:
        stored, expert = names.stored_name(self._architecture, name)
        if (tensor := self._file.tensors.get(stored)) is None:
            raise StartupError(f"{self._file.path} lacks {stored}")
        found = tuple(reversed(tensor.shape.tolist()))
        if found != shape if expert is None else found[1:] != shape or expert >= found[0]:
            raise StartupError(
                f"{stored} in {self._file.path} has the shape {found}, but the metadata implies "
                f"{shape}{'' if expert is None else f' for expert {expert}'}"
            )
        rows = _view(tensor)
        if expert is not None:
            return rows[expert * shape[0] : (expert + 1) * shape[0]]
        if len(shape) == 1:
            rows = dense(rows)[0]
        if self._architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours together, so its files interleave each head's halves.
            order = np.arange(len(rows)).reshape(-1, self._head_dim // 2, 2).swapaxes(1, 2)
            return rows[order.ravel()]
        return rows


def _view(tensor: ReaderTensor) -> Matrix:
    """As a matrix, whatever its number of dimensions."""
    kind, depth = tensor.tensor_type.name, int(tensor.shape[0])
    if kind in DTYPES:
        values: Weight = tensor.data.view(DTYPES[kind]).reshape(-1, depth)
        return values
    block_size, block_bytes = GGML_QUANT_SIZES[tensor.tensor_type]
    blocks = tensor.data.reshape(-1, depth // block_size, block_bytes)
    return GgufBlocks(kind, blocks, block_size, depth)


def _is_decodable(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
