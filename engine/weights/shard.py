"""Which part of the model each tensor-parallel rank holds."""

from dataclasses import dataclass

from ...ipc.errors import StartupError
from ..models.config import ModelConfig

MLP_GRANULE = 32  # shards are cut where the matrix kernels' tiles end


@dataclass(frozen=True, slots=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    vocabulary: range


def shard_of(config: ModelConfig, rank: int, size: int) -> Shard:
    granules = -(-config.intermediate_size // MLP_GRANULE)
    if size > (most := min(config.num_attention_heads, granules)):
        raise StartupError(f"--tp-size is {size}, but this model splits {most} ways at most")
    heads, kv_heads = _heads(config.num_attention_heads, config.num_key_value_heads, rank, size)
    mlp = _part(granules, rank, size)
    return Shard(
        heads,
        kv_heads,
        range(mlp.start * MLP_GRANULE, min(mlp.stop * MLP_GRANULE, config.intermediate_size)),
        vocabulary_part(config.vocab_size, rank, size),
    )


def vocabulary_part(vocab_size: int, rank: int, size: int) -> range:
    """All parts but the last are equally long, so that gathered logits only need their end cut."""
    width = -(-vocab_size // size)
    return range(rank * width, min((rank + 1) * width, vocab_size))


def _heads(num_heads: int, num_kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    group = num_heads // num_kv_heads
    if size <= num_kv_heads:  # whole KV groups, unevenly if need be
        kv_heads = _part(num_kv_heads, rank, size)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
    # Several ranks replicate one KV head and divide its query heads.
    kv_head = next(h for h in range(num_kv_heads) if rank in _part(size, h, num_kv_heads))
    ranks = _part(size, kv_head, num_kv_heads)
    heads = _part(group, rank - ranks.start, len(ranks))
    first = kv_head * group
    return range(first + heads.start, first + heads.stop), range(kv_head, kv_head + 1)


def _part(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
