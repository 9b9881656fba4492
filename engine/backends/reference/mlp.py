"""The gates of MLPs, and the routing between experts."""

from torch import Tensor

from ...models.common.specs import SWIGLU_LIMIT, SWIGLU_SLOPE, ExpertsSpec, Gate
from ..common.tensors import ACTIVATIONS

LEAST_SUM = 1e-20  # of the chosen experts' scores, all of which a sigmoid may round to zero


def gated(gate: Tensor, up: Tensor, function: Gate) -> Tensor:
    if function != "clamped_swiglu":
        return ACTIVATIONS[function](gate) * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * (SWIGLU_SLOPE * gate).sigmoid() * (up + 1)


def route(
    logits: Tensor, spec: ExpertsSpec, choice_bias: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each token's experts, [tokens, top_k]."""
    scores = logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
    chosen = (scores if choice_bias is None else scores + choice_bias).topk(spec.top_k).indices
    shares = scores.gather(1, chosen)
    if spec.normalize:
        shares /= shares.sum(-1, keepdim=True) + LEAST_SUM
    return shares if scales is None else shares * scales[chosen], chosen
