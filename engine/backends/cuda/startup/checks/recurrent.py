"""Checks the layers that have a state, on decodes and on chunks of awkward lengths."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .....cache.spec import StateSpec
from .....loading.layers import ConvolutionShard, DeltaShard
from .....models.common.specs import ConvolutionSpec, DeltaSpec
from .....step import Chunk, StepPlan
from ....common.batch import Batch
from ....reference.convolution import convolution_layer
from ....reference.delta import delta_layer
from ...kernels.chunks import Chunks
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


def convolution_error(spec: ConvolutionSpec, dtype: torch.dtype, device: torch.device) -> float:
    weights = Noise(dtype)(spec.width, spec.taps)
    reference = convolution_layer(ConvolutionShard(0, spec, weights.numpy()), torch.tensor)
    layer = partial(convolve, taps=weights.T.contiguous().to(device), dilation=spec.dilation)
    return _error(layer, reference, spec.width, spec.state, dtype, device, _STEPS)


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
    """Of the outputs and of the states, which start as noise."""
    noise = Noise(dtype)
    expected_states = noise(4, state.num_values)
    states, errors = expected_states.to(device, copy=True), list[Tensor]()
    for batch in map(Batch.of, steps):
        x = noise(len(batch.tokens), width, mean=0.5)
        slots = torch.tensor(batch.slots[: batch.num_decodes], device=device)
        positions, chunks = torch.tensor(batch.positions, device=device), Chunks.of(batch, device)
        actual = layer(x.to(device, dtype), slots, positions, chunks, states)
        expected_states[batch.slots[batch.starts == 0].tolist()] = 0
        sequences = zip(x.split(batch.counts.tolist()), batch.slots.tolist(), strict=True)
        expected = torch.cat([reference(rows, expected_states[slot]) for rows, slot in sequences])
        errors += row_errors(actual, expected), row_errors(states, expected_states)
    return float(torch.cat(errors).max())
