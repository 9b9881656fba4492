"""Checks the layers that have a state, on decodes, drafts and chunks of awkward lengths."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .....cache.spec import StateSpec
from .....loading.layers import ConvolutionShard, DeltaShard
from .....models.common.specs import ConvolutionSpec, DeltaSpec
from .....step import Chunk, StepPlan
from ....common.batch import Batch, Ints
from ....reference.convolution import convolution_layer
from ....reference.delta import delta_layer
from ...kernels.chunks import END, Chunks, Commit, entries_of
from ...kernels.convolution import convolve
from ...kernels.delta import Delta
from ...kernels.delta_chunks import advance
from ...sizes import DELTA_BLOCK
from .noise import Noise, row_errors

_STEPS = [
    StepPlan(chunks=[Chunk(2, 0, [0] * (DELTA_BLOCK + 7), True), Chunk(0, 0, [0], True)]),
    StepPlan(
        decode_slots=[2, 1],
        decode_positions=[DELTA_BLOCK + 7, 0],
        chunks=[Chunk(0, 1, [0] * 2, True), Chunk(3, 9, [0] * DELTA_BLOCK, True)],
    ),
]
DRAFT_STEPS = [
    StepPlan(decode_slots=[3, 1, 2], decode_positions=[5, 9, 1], drafts={0: [0] * 15, 2: [0] * 2})
]


def delta_error(
    spec: DeltaSpec, dtype: torch.dtype, device: torch.device, steps: list[StepPlan] = _STEPS
) -> float:
    """The steps may use four slots."""
    noise, heads = Noise(dtype), spec.num_key_heads * spec.group
    channels = 2 * spec.num_key_heads * spec.key_dim + heads * spec.value_dim
    weights = (
        noise(channels, spec.taps, scale=0.5, mean=0.3),
        noise(heads, scale=2, mean=-2).exp(),  # some heads forget at once, and some hardly
        noise(heads),
        noise(spec.value_dim, scale=0.2, mean=1),
    )
    reference = delta_layer(DeltaShard(0, spec, *(each.numpy() for each in weights)), torch.tensor)
    layer = Delta(spec, *(each.t().contiguous().to(device) for each in weights))
    width = channels + heads * (spec.value_dim + 2)
    return _error(partial(advance, layer=layer), reference, width, spec.state, dtype, device, steps)


def convolution_error(
    spec: ConvolutionSpec, dtype: torch.dtype, device: torch.device, steps: list[StepPlan] = _STEPS
) -> float:
    weights = Noise(dtype)(spec.width, spec.taps)
    reference = convolution_layer(ConvolutionShard(0, spec, weights.numpy()), torch.tensor)
    layer = partial(convolve, taps=weights.T.contiguous().to(device), dilation=spec.dilation)
    return _error(layer, reference, spec.width, spec.state, dtype, device, steps)


@torch.inference_mode()
def _error(
    layer: Callable[..., Tensor],
    reference: Callable[[Tensor, Tensor], Tensor],
    width: int,
    state: StateSpec,
    dtype: torch.dtype,
    device: torch.device,
    steps: list[StepPlan],
) -> float:
    """Of the outputs and of the states, which start as noise. Half of a draft is accepted."""
    noise = Noise(dtype)
    expected_states = noise(4, state.num_values)
    states, errors = expected_states.to(device, copy=True), list[Tensor]()
    for plan in steps:
        batch = Batch.of(plan)
        x = noise(len(batch.tokens), width, mean=0.5)
        kept = (batch.counts + 1) // 2 if plan.drafts else batch.counts
        if plan.drafts:
            actual = _with_drafts(layer, x.to(device, dtype), batch, kept, states)
        else:
            slots = torch.tensor(batch.slots[: batch.num_decodes], device=device)
            positions = torch.tensor(batch.positions, device=device)
            actual = layer(x.to(device, dtype), slots, positions, Chunks.of(batch, device), states)
        expected_states[batch.slots[batch.starts == 0].tolist()] = 0
        expected = []
        for rows, slot, count in zip(
            x.split(batch.counts.tolist()), batch.slots, kept, strict=True
        ):
            expected.append(reference(rows[:count], expected_states[slot]))
            if count < len(rows):
                expected.append(reference(rows[count:], expected_states[slot].clone()))
        errors += row_errors(actual, torch.cat(expected)), row_errors(states, expected_states)
    return float(torch.cat(errors).max())


def _with_drafts(
    layer: Callable[..., Tensor], x: Tensor, batch: Batch, kept: Ints, states: Tensor
) -> Tensor:
    """The last entry is an empty one, as a graph has them."""
    entries = torch.tensor(np.pad(entries_of(batch), ((0, 1), (0, 0))), device=x.device)
    commits, none = list[Commit](), entries[0, :0]
    out = layer(x, none, none, Chunks(entries, entries, commits), states)
    entries[:-1, END.value] = torch.tensor(batch.first_rows + kept, device=x.device)
    for commit in commits:
        commit()
    return out
