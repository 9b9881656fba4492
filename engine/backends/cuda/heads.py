"""The kinds of attention that a rank computes, which decide the modules that FlashInfer builds."""

from dataclasses import dataclass

from ...cache.spec import CacheSpec
from ...loading.rank_setup import RankSetup

NARROWEST = 64  # of FlashInfer's head sizes, which double from there


@dataclass(frozen=True, slots=True)
class Heads:
    """Layers that agree in this share their plans."""

    count: int  # of queries
    cache: CacheSpec
    score_cap: float = 0.0

    @property
    def width(self) -> int:
        return kernel_width(self.cache.head_dim)


def kernel_width(head_dim: int) -> int:
    """The head size at which FlashInfer computes. `pool.py` says how narrower heads get by."""
    return max(1 << (head_dim - 1).bit_length(), NARROWEST)


def kinds_of(setup: RankSetup) -> list[Heads]:
    """Layers with an indexer are none of them: they have kernels of their own."""
    shard = setup.shard
    kinds = (
        Heads(len(shard.heads(spec)), shard.cache(spec), spec.score_cap)
        for spec in setup.config.attentions
        if not spec.indexer
    )
    return list(dict.fromkeys(kinds))
