"""How much memory a model's weights take once they are loaded."""

from ..models.common.config import ModelConfig
from ..models.common.specs import ExpertsSpec, KvHeads, NgramSpec, QueryHeads, Table, Unsplit
from .checkpoints.checkpoint import WeightCount
from .shard import WHOLE, Shard


def weight_bytes(
    config: ModelConfig, shard: Shard, kept: list[WeightCount], dense_bytes: float
) -> int:
    """A shard's bytes, if `kept` weights stay quantised and each other one takes `dense_bytes`."""
    total = num_weights(config, WHOLE)
    num_dense = total - sum(count.weights for count in kept)
    size = num_dense * dense_bytes + sum(count.size for count in kept)
    return int(size * num_weights(config, shard) / total)


def num_table_weights(config: ModelConfig, shard: Shard) -> int:
    """In a shard's n-gram embeddings, which are no part of `num_weights` and stay on the host."""
    tables = [spec for spec in config.histories if isinstance(spec, NgramSpec)]
    return sum(len(shard.vocabulary(spec.hash.num_rows)) * spec.head_dim for spec in tables)


def num_weights(config: ModelConfig, shard: Shard) -> int:
    """In a shard's matrices: most have the hidden size as one side, so the other sides add up."""
    sides = len(shard.vocabulary(config.vocab_size)) * (1 if config.tie_word_embeddings else 2)
    for spec in config.attentions:  # queries and the output
        sides += 2 * len(shard.channels(QueryHeads(spec)))
    for spec in config.cached_attentions:
        sides += 2 * len(shard.channels(KvHeads(spec)))
    for delta in config.recurrences:  # q and k; v, z and the output; b and a
        each = 2 * delta.key_dim + delta.group * (3 * delta.value_dim + 2)
        sides += len(shard.key_heads(delta)) * each
    for mlp in config.mlps + config.shared_experts:
        one = 3 * len(shard.channels(mlp))
        sides += mlp.count * (one + 1) if isinstance(mlp, ExpertsSpec) else one  # 1: the router
    others = 0
    for matrix in config.further_weights():
        if isinstance(matrix, Unsplit):
            others += matrix.outputs * matrix.inputs
        elif isinstance(matrix, Table):
            others += len(shard.vocabulary(matrix.size)) * matrix.width
        else:
            sides += len(shard.channels(matrix))
    return sides * config.hidden_size + others
