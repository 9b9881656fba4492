"""Runs the checks of the kernels that a model uses, on this rank's heads."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .....loading.placement import WeightPlacement
from .....loading.rank_setup import RankSetup
from .....models.common.specs import AttentionSpec, ConvolutionSpec, ExpertsSpec
from ...dtypes import Dtypes
from ...forms import KINDS
from ...kernels.experts import MANY_PAIRS
from ...sizes import draft_shapes
from .attention import attention_error
from .drafts import drafts_error
from .expert_cache import expert_cache_error
from .packed import NoisyBlocks, packed_error
from .recurrent import DRAFT_STEPS, convolution_error, delta_error
from .sparse import sparse_error
from .tokenwise import experts_error, rowwise_error

TOLERANCE = 0.03  # bfloat16 rounding comes to about 0.01, and a misplaced key to over 0.1
SMALL_WIDTH = 48
PACKED_DEPTH = 512  # two of the largest blocks


def kernel_errors(setup: RankSetup, dtypes: Dtypes) -> Iterator[tuple[str, float]]:
    """With what each was found in."""
    config, shard, device, dtype = setup.config, setup.shard, setup.device, dtypes.activations

    def own(spec: AttentionSpec) -> AttentionSpec:
        heads, source = len(shard.heads(spec)), None if spec.kv_source is None else 0
        return replace(spec, layer=0, num_heads=heads, cache=shard.cache(spec), kv_source=source)

    if has_drafts := bool(draft_shapes(setup)):
        yield "check of drafts", drafts_error(dtype, device)
    for attention in dict.fromkeys(map(own, config.attentions)):
        if attention.indexer:
            yield "attention", sparse_error(attention, dtypes, device)
        else:
            yield "attention", attention_error(attention, dtypes, device, has_drafts)
    for delta in {replace(shard.delta(spec), layer=0) for spec in config.recurrences}:
        yield "gated delta net", delta_error(delta, dtype, device)
        if has_drafts:
            yield "gated delta net on drafts", delta_error(delta, dtype, device, DRAFT_STEPS)
    for history in config.histories:
        if isinstance(history, ConvolutionSpec):
            yield "convolution", convolution_error(history, dtype, device)
            if has_drafts:
                yield (
                    "convolution of drafts",
                    convolution_error(history, dtype, device, DRAFT_STEPS),
                )
    kinds = sorted(setup.stored_formats().keys() & KINDS.keys())
    for kind in kinds:
        yield f"product with {kind} weights", packed_error(kind, dtype, device)
    for mlp in set(config.mlps):
        if isinstance(mlp, ExpertsSpec):
            small, many = replace(mlp, width=SMALL_WIDTH), MANY_PAIRS * mlp.count // mlp.top_k + 1
            for rows, steered in ((3, True), (many, False)):
                error = experts_error(small, SMALL_WIDTH, rows, dtype, device, steered=steered)
                yield "mixture of experts", error
            few = replace(small, count=2, top_k=2)  # routing has been checked
            for kind, rows in product(kinds, (3, MANY_PAIRS)):
                error = experts_error(
                    few, PACKED_DEPTH, rows, dtype, device, make=NoisyBlocks(kind)
                )
                yield f"mixture of {kind} experts", error
    if WeightPlacement.of(setup.settings, config).host_expert_layers:
        yield "cache of experts", expert_cache_error(device, num_experts=6, cache_size=4)
    yield "norm of groups, or soft cap", rowwise_error(dtype, device)
