"""Which part of the model each tensor-parallel rank holds."""

from dataclasses import dataclass, replace

from ...ipc.errors import StartupError
from ..cache.spec import CacheSpec, KvLayout
from ..models.common.config import ModelConfig
from ..models.common.specs import (
    AttentionSpec,
    Channels,
    DeltaSpec,
    KeyHeads,
    MlpSpec,
    QueryHeads,
    Unsplit,
)

MLP_GRANULE = 32  # shards are cut where the matrix kernels' tiles end


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    size: int  # the number of ranks

    def kv_heads(self, spec: AttentionSpec) -> range:
        """Uneven shares if need be. With more ranks than KV heads, several replicate one."""
        count = spec.cache.num_kv_heads
        if self.size <= count:
            return _part(count, self.rank, self.size)
        head = next(head for head in range(count) if self.rank in _part(self.size, head, count))
        return range(head, head + 1)

    def heads(self, spec: AttentionSpec) -> range:
        """The query heads of its KV heads. Ranks that replicate one divide these among them."""
        count, kv_heads = spec.cache.num_kv_heads, self.kv_heads(spec)
        group = spec.num_heads // count
        heads = range(kv_heads.start * group, kv_heads.stop * group)
        if self.size <= count:
            return heads
        ranks = _part(self.size, kv_heads.start, count)
        own = _part(group, self.rank - ranks.start, len(ranks))
        return heads[own.start : own.stop]

    def cache(self, spec: AttentionSpec) -> CacheSpec:
        return replace(spec.cache, num_kv_heads=len(self.kv_heads(spec)))

    def key_heads(self, spec: DeltaSpec) -> range:
        return _part(spec.num_key_heads, self.rank, self.size)

    def delta(self, spec: DeltaSpec) -> DeltaSpec:
        return replace(spec, num_key_heads=len(self.key_heads(spec)))

    def kv_layout(self, config: ModelConfig) -> KvLayout:
        caches = tuple(map(self.cache, config.cached_attentions))
        states = tuple(self.delta(spec).state for spec in config.recurrences)
        whole = config.kv_layout
        caches, states = caches + whole.layers[len(caches) :], states + whole.states[len(states) :]
        return replace(whole, layers=caches, states=states)

    def mlp(self, width: int) -> range:
        """Every expert is cut so too, which gives ranks equal work however tokens are routed."""
        granules = _part(_granules(width), self.rank, self.size)
        return range(granules.start * MLP_GRANULE, min(granules.stop * MLP_GRANULE, width))

    def channels(self, channels: Channels) -> range:
        if isinstance(channels, MlpSpec):
            return self.mlp(channels.width)
        if isinstance(channels, Unsplit):
            return range(channels.outputs)
        if isinstance(channels, KeyHeads):
            own = self.key_heads(channels.delta)
            return range(own.start * channels.width, own.stop * channels.width)
        spec = channels.attention
        heads = self.heads(spec) if isinstance(channels, QueryHeads) else self.kv_heads(spec)
        return range(heads.start * spec.cache.head_dim, heads.stop * spec.cache.head_dim)

    def vocabulary(self, vocab_size: int) -> range:
        """All parts but the last are equally long, so gathered logits only need their end cut."""
        width = -(-vocab_size // self.size)
        return range(self.rank * width, min((self.rank + 1) * width, vocab_size))


WHOLE = Shard(0, 1)


def shard_of(config: ModelConfig, rank: int, size: int) -> Shard:
    most = min(
        *(attention.num_heads for attention in config.attentions),
        *(delta.num_key_heads for delta in config.recurrences),
        *(_granules(mlp.width) for mlp in config.mlps),
        *(_granules(shared.width) for shared in config.shared_experts),
    )
    if size > most:
        raise StartupError(f"--tp-size is {size}, but this model splits {most} ways at most")
    return Shard(rank, size)


def _granules(width: int) -> int:
    return -(-width // MLP_GRANULE)


def _part(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
