"""Which part of the model each tensor-parallel rank holds."""

from dataclasses import dataclass

from ...ipc.errors import StartupError
from ..models.common.config import ModelConfig

MLP_GRANULE = 32  # shards are cut where the matrix kernels' tiles end


@dataclass(frozen=True, slots=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    expert: range  # of each expert's width, so that ranks have equal work however tokens are routed
    vocabulary: range

    def num_weights(self, config: ModelConfig) -> int:
        """In this rank's matrices."""
        layers, mixture = config.num_hidden_layers, config.mixture
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * config.head_dim
        mlps = [3 * len(self.mlp)] * layers
        if mixture:
            for layer in mixture.layers:
                mlps[layer] = mixture.count * (3 * len(self.expert) + 1)  # 1 is the router's row
        vocabulary = len(self.vocabulary) * (1 if config.tie_word_embeddings else 2)
        return (layers * attention + sum(mlps) + vocabulary) * config.hidden_size


def shard_of(config: ModelConfig, rank: int, size: int) -> Shard:
    mlp, expert = config.intermediate_size, config.mixture.width if config.mixture else 0
    most = min(config.num_attention_heads, _granules(mlp), _granules(expert or mlp))
    if size > most:
        raise StartupError(f"--tp-size is {size}, but this model splits {most} ways at most")
    heads, kv_heads = _heads(config.num_attention_heads, config.num_key_value_heads, rank, size)
    return Shard(
        heads,
        kv_heads,
        _mlp_part(mlp, rank, size),
        _mlp_part(expert, rank, size),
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


def _granules(width: int) -> int:
    return -(-width // MLP_GRANULE)


def _mlp_part(width: int, rank: int, size: int) -> range:
    granules = _part(_granules(width), rank, size)
    return range(granules.start * MLP_GRANULE, min(granules.stop * MLP_GRANULE, width))


def _part(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
