"""Checks the kernels that see one token at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .....loading.formats.matrix import Matrix, dense
from .....loading.layers import ExpertBiases, ExpertsShard
from .....models.common.builder import Steering
from .....models.common.specs import ExpertsSpec
from ....common.tensors import TorchLayers
from ....reference.mlp import gated
from ...layers import CudaLayers
from .noise import Noise, row_errors


def experts_error(
    spec: ExpertsSpec,
    hidden: int,
    rows: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    steered: bool = False,
    make: Callable[[int, int], Matrix] | None = None,
) -> float:
    """Against running every expert on every row. `make` draws a matrix of a given shape."""
    noise, count, width = Noise(dtype, device), spec.count, spec.width
    x, logits = noise(rows, hidden), noise(rows, count)
    logits[:, 0] = logits[:, 0].abs() * 2  # a favourite, whose list takes several tiles
    reach = 4 if spec.gate == "clamped_swiglu" else 1  # past its limit
    gate, up = noise(2, count, width, hidden, scale=reach * hidden**-0.5)
    weights = gate, up, noise(count, hidden, width, scale=width**-0.5)
    biases = [noise(*each.shape[:2], scale=reach * spec.has_bias) for each in weights]
    choice_bias, scales = noise(count, scale=0.1), noise(count, scale=0.2, mean=1)
    stacks: list[list[Matrix]] = [list(each.cpu().numpy()) for each in weights]
    if make:
        stacks = [[make(*each.shape[1:]) for _ in range(count)] for each in weights]
        for each, stack in zip(weights, stacks, strict=True):
            each.copy_(torch.from_numpy(np.stack(list(map(dense, stack)))))
    gates, ups, downs = stacks
    shard = ExpertsShard(
        spec,
        gates,
        ups,
        downs,
        biases=ExpertBiases(*(each.cpu().numpy() for each in biases)) if spec.has_bias else None,
        steering=Steering(*(each.cpu().numpy() for each in (choice_bias, scales) if steered)),
    )
    actual = CudaLayers(device, dtype, rows).experts(shard)(x.to(dtype), logits.to(dtype))

    def project(x: Tensor, index: int) -> Tensor:
        return x @ weights[index].mT + biases[index][:, None]

    scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
    keys = scores + choice_bias if steered else logits
    shares = scores * (keys.argsort(dim=1, descending=True, stable=True).argsort(1) < spec.top_k)
    if spec.normalize:
        shares /= shares.sum(1, keepdim=True)
    if steered:
        shares *= scales
    outputs = project(gated(project(x, 0), project(x, 1), spec.gate), 2)  # [experts, rows, hidden]
    return float(row_errors(actual, (outputs * shares.T[:, :, None]).sum(0)).max())


def rowwise_error(dtype: torch.dtype, device: torch.device) -> float:
    noise, layers = Noise(dtype), CudaLayers(device, dtype, 0)
    plain = TorchLayers(torch.device("cpu"), torch.float32)
    x, gains = noise(5, 3 * 40, scale=20), noise(3 * 40).numpy()
    own = x.to(device, dtype, copy=True)
    normed = layers.group_norm(gains, 40, 1e-6)(own), plain.group_norm(gains, 40, 1e-6)(x)
    capped = layers.soft_cap(own, 30), plain.soft_cap(x, 30)
    return float(torch.cat([row_errors(*normed), row_errors(*capped)]).max())
