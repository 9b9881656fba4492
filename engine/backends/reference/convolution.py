"""A causal convolution of each channel on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...loading.formats.matrix import Weight
from ...loading.layers import ConvolutionShard


def convolution_layer(
    shard: ConvolutionShard, copy: Callable[[Weight], Tensor]
) -> Callable[[Tensor, Tensor], Tensor]:
    """`Layers.convolution` for one sequence's rows, also given its state, which it updates."""
    taps, dilation = copy(shard.weights).T, shard.spec.dilation

    def run(x: Tensor, state: Tensor) -> Tensor:
        recent = state.view(-1, x.shape[1])
        inputs = torch.cat([recent, x.float()])
        recent.copy_(inputs[len(x) :])
        terms = [inputs[n * dilation :][: len(x)] * tap for n, tap in enumerate(taps)]
        return torch.stack(terms).sum(0).to(x.dtype)

    return run
