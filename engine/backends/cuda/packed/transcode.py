"""Sorts stored blocks into planes. The device does the work, on a slab of rows at a time."""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from ....loading.formats.blocks import Blocks
from ....loading.formats.matrix import Matrix
from ...common.tensors import as_tensor
from ..forms import DENSE, KINDS, UNIT, Bits, Form

SLAB_WEIGHTS = 2**24


def transcode(parts: Sequence[Matrix], form: Form, dtype: torch.dtype, data: Tensor) -> None:
    """Fills `data`, the bytes of a matrix of that form, with `parts` one above the other."""
    first, step = 0, max(SLAB_WEIGHTS // form.depth, 1)
    for part in parts:
        for start in range(0, len(part), step):
            slab = part[start : start + step]
            rows = slice(first + start, first + start + len(slab))
            if form.kind == DENSE:
                _plane(data, 0, dtype, form.rows, form.depth)[rows] = as_tensor(slab, data.device)
            else:
                assert isinstance(slab, Blocks)
                _fill_rows(slab, form, data, rows)
        first += len(part)
    if form.order_at:
        assert isinstance(parts[0], Blocks)
        order = _plane(data, form.order_at, torch.int32, form.units * UNIT).fill_(-1)
        own = np.arange(form.depth) if parts[0].order is None else parts[0].order
        order[: len(own)] = torch.tensor(own)


def _fill_rows(slab: Blocks, form: Form, data: Tensor, rows: slice) -> None:
    kind, stored = KINDS[form.kind], slab.blocks[:, : form.blocks]
    if missing := form.blocks - stored.shape[1]:  # another expert's order has more padding
        stored = np.pad(stored, [(0, 0), (0, missing), (0, 0)])
    blocks = as_tensor(np.ascontiguousarray(stored), data.device).to(data.device)

    def write(at: int, values: Tensor) -> None:
        _plane(data, at, torch.uint8, form.rows, values[0].numel())[rows] = values.flatten(1)

    def span(bits: Bits) -> slice:
        return slice(bits.start, bits.start + kind.weights * bits.width // 8)

    def codes(bits: Bits) -> Tensor:
        runs = torch.unflatten(blocks[..., span(bits)], 2, (-1, 1, bits.run))
        fields: Tensor = runs >> _shifts(bits.width, data.device)[:, None] & 2**bits.width - 1
        return fields.reshape(len(slab), -1, UNIT)[:, form.skipped : form.skipped + form.units]

    low = codes(kind.low)
    write(0, _packed(low ^ 128 if form.kind == "Q8_0" else low, form.low_bits))  # none is signed
    if form.high_bits:  # the low words that share a high word take turns in each of its fields
        by_word = torch.unflatten(codes(kind.high), 2, (form.high_bits, -1, UNIT // form.low_bits))
        write(form.high_at, _packed(by_word.mT, form.high_bits))
    spans = [span(bits) for bits in (kind.low, kind.high) if bits.width]
    start, stop = min(each.start for each in spans), max(each.stop for each in spans)
    write(form.headers_at, torch.cat([blocks[..., :start], blocks[..., stop:]], 2))
    if form.gains_at:
        gains = _plane(data, form.gains_at, torch.float32, form.rows)
        gains[rows] = 1 if slab.gains is None else torch.tensor(slab.gains)


def _packed(codes: Tensor, width: int) -> Tensor:
    """Each row's codes in bytes, with the first in the lowest bits."""
    fields = codes.reshape(len(codes), -1, 8 // width) << _shifts(width, codes.device)
    return fields.sum(2, dtype=torch.uint8)


@cache
def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)


def _plane(data: Tensor, at: int, dtype: torch.dtype, *shape: int) -> Tensor:
    return data[at : at + prod(shape) * dtype.itemsize].view(dtype).view(shape)
