"""How much memory a model's weights take once they are loaded."""

from ..models.common.config import ModelConfig
from .checkpoints.checkpoint import WeightCount
from .shard import Shard, shard_of

CPU_KINDS = frozenset({"Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"})  # these stay quantised
INT8_BYTES = 1.07  # for a weight and its share of a scale, under --quantization int8


def weight_bytes(
    config: ModelConfig, shard: Shard, kept: list[WeightCount], dense_bytes: float
) -> int:
    """Of a shard, if the `kept` weights stay quantised and each other one takes `dense_bytes`."""
    total = shard_of(config, 0, 1).num_weights(config)
    num_dense = total - sum(tally.weights for tally in kept)
    size = num_dense * dense_bytes + sum(tally.size for tally in kept)
    return int(size * shard.num_weights(config) / total)
