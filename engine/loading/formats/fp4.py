"""Repacks 4-bit floats into GGUF's blocks, which hold the same values."""

from dataclasses import dataclass

import numpy as np

from .blocks import Blocks
from .nibbles import fold
from .scheme import (
    FLOATS,
    Scheme,
    Slot,
    Tensors,
    as_slice,
    assemble,
    blocks_around,
    finite,
    padded,
)

MX_GROUP, NV_GROUP = 32, 16  # weights that have one scale
E8M0_NAN, E4M3_NAN = 255, 127


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """e2m1 codes, times a power of two for each group."""

    kind = "MXFP4"

    codes: str
    scales: str = "weight_scale"
    is_by_block: bool = False  # the codes have a dimension for the groups

    def slots(self, rows: int, depth: int) -> dict[str, Slot]:
        groups = -(-depth // MX_GROUP)
        shape = (rows, groups, MX_GROUP // 2) if self.is_by_block else (rows, -(-depth // 2))
        return {
            "codes": Slot((self.codes,), ("U8",), shape),
            "scales": Slot((self.scales,), ("U8", "F8_E8M0"), (rows, groups)),
        }

    def repack(self, tensors: Tensors, shape: tuple[int, int], rows: range, cut: range) -> Blocks:
        span, own = blocks_around(cut, self.kind), as_slice(rows)
        scales = tensors["scales"][own, span.start // MX_GROUP : span.stop // MX_GROUP]
        if scales.view(np.uint8).max() == E8M0_NAN:
            raise ValueError("a scale is not a finite number")
        codes = padded(tensors["codes"].reshape(shape[0], -1)[own], span.start // 2, span.stop // 2)
        return assemble(self.kind, cut, scales, fold(codes))


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """e2m1 codes, times an e4m3 scale for each group and one number for the whole matrix."""

    kind = "NVFP4"
    has_gains = True

    codes: str
    gain: str
    divides: bool = False  # by that number

    def slots(self, rows: int, depth: int) -> dict[str, Slot]:
        return {
            "codes": Slot((self.codes,), ("U8",), (rows, -(-depth // 2))),
            "scales": Slot(("weight_scale",), ("F8_E4M3",), (rows, -(-depth // NV_GROUP))),
            "gain": Slot((self.gain,), FLOATS, (1,)),
        }

    def repack(self, tensors: Tensors, shape: tuple[int, int], rows: range, cut: range) -> Blocks:
        span, own = blocks_around(cut, self.kind), as_slice(rows)
        scales = tensors["scales"][own].view(np.uint8)
        scales = padded(scales, span.start // NV_GROUP, span.stop // NV_GROUP)
        if scales.max() >= E4M3_NAN:
            raise ValueError("a scale is negative or not a number")
        gain = finite(tensors["gain"])
        with np.errstate(divide="ignore", over="ignore"):
            gains = finite(1 / gain if self.divides else gain).repeat(len(rows))
        codes = fold(padded(tensors["codes"][own], span.start // 2, span.stop // 2), NV_GROUP)
        return assemble(
            self.kind, cut, scales.reshape(len(rows), len(span), -1), codes, gains=gains
        )
