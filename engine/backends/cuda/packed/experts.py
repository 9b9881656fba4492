"""Lays out a layer's experts so that each is one row of bytes, which can lie anywhere."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ....loading.formats.matrix import Matrix
from ....loading.layers import ExpertsShard
from ..forms import DENSE, Traits, is_packed
from ..kernels.experts import Layout
from .transcode import transcode

log = logging.getLogger(__name__)


def pack_experts(
    shard: ExpertsShard, dtype: torch.dtype, device: torch.device
) -> tuple[Layout, Tensor]:
    """Returns uint8 [experts, bytes]. A stack may be dear to read, so it is read once if it can."""
    stacks = shard.gates, shard.ups, shard.downs
    firsts = [stack[0] for stack in stacks]
    heights, traits = list(map(len, firsts)), list(map(Traits.of, firsts))
    while (packed := _pack(stacks, traits, heights, dtype, device)) is None:
        traits = [Traits.covering(map(Traits.of, stack)) for stack in stacks]
    return packed


class Resident:
    """Locates experts that stay where they are."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows  # an address does not keep them alive
        self._addresses = torch.tensor([row.data_ptr() for row in rows], device=rows.device)

    def __call__(self, counts: Tensor) -> Tensor:
        return self._addresses


def _pack(
    stacks: Sequence[Sequence[Matrix]],
    traits: list[Traits],
    heights: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Layout, Tensor] | None:
    """None, if some matrix needs more than its stack's traits allow."""
    layout = Layout(*map(Traits.form, traits, heights))
    sizes, num_decoded = [form.num_bytes for form in layout], 0
    rows = torch.empty((len(stacks[0]), sum(sizes)), dtype=torch.uint8, device=device)
    for stack, common, form, places in zip(
        stacks, traits, layout, rows.split(sizes, 1), strict=True
    ):
        for matrix, place in zip(stack, places, strict=True):
            if Traits.covering([common, Traits.of(matrix)]) != common:
                return None
            transcode([matrix], form, dtype, place)
            num_decoded += form.kind == DENSE and is_packed(matrix)
    if num_decoded:
        log.warning(
            "WARNING: dequantising %d matrices of a layer whose experts differ in type", num_decoded
        )
    return layout, rows
