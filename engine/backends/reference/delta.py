"""The gated delta rule, token by token."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...loading.formats.matrix import Weight
from ...loading.layers import DeltaShard
from ..common.tensors import ACTIVATIONS
from .attention import rms_norm

UNIT_EPS = 1e-6  # under the root of a query's or key's length


def delta_layer(shard: DeltaShard, copy: Callable[[Weight], Tensor]) -> Callable[..., Tensor]:
    """`Layers.gated_delta` for one sequence's rows, also given its state, which it updates."""
    spec = shard.spec
    heads, group, dk, dv = spec.num_key_heads, spec.group, spec.key_dim, spec.value_dim
    rates, step_bias = (copy(each).view(heads, group) for each in (shard.rates, shard.step_bias))
    gains, widths = copy(shard.gains), [dk, dk, group * dv]

    def by_key_head(x: Tensor) -> Tensor:
        """From [rows, q | k | v] to [rows, key heads, q | k | v]."""
        parts = x.split([heads * width for width in widths], dim=1)
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2)

    taps = by_key_head(copy(shard.convolution).T)

    def run(x: Tensor, state: Tensor) -> Tensor:
        qkv, z, b, a = x.float().split(
            [heads * n for n in (sum(widths), group * dv, group, group)], 1
        )
        recent, memory = state.view(heads, -1).tensor_split([(spec.taps - 1) * sum(widths)], dim=1)
        recent = recent.unflatten(1, (-1, sum(widths))).transpose(0, 1)
        memory = memory.unflatten(1, (group, dk, dv))

        inputs = torch.cat([recent, by_key_head(qkv)])
        recent.copy_(inputs[len(x) :])
        convolved = torch.stack([inputs[n : n + len(x)] * tap for n, tap in enumerate(taps)]).sum(0)
        q, k, v = functional.silu(convolved).split(widths, dim=2)
        q, k, v = _unit(q) * dk**-0.5, _unit(k), v.unflatten(2, (group, dv))
        strength = b.unflatten(1, (heads, group)).sigmoid()
        decay = (-rates * functional.softplus(a.unflatten(1, (heads, group)) + step_bias)).exp()

        out = torch.empty_like(v)  # [rows, key heads, group, value_dim]
        for t in range(len(x)):
            memory *= decay[t, :, :, None, None]
            error = v[t] - torch.einsum("hk,hgkv->hgv", k[t], memory)
            memory += torch.einsum("hk,hgv->hgkv", k[t], error * strength[t, :, :, None])
            out[t] = torch.einsum("hk,hgkv->hgv", q[t], memory)
        out = rms_norm(out, gains, spec.eps) * ACTIVATIONS[spec.gate](z.reshape(out.shape))
        return (out.transpose(1, 2) if spec.tiled else out).flatten(1).to(x.dtype)

    return run


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
