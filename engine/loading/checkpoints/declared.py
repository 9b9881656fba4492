"""What a model's safetensors hold quantised, as far as its config.json tells."""

from ...models.common.config import ModelConfig
from ...models.common.specs import ExpertsSpec
from ..formats import mxfp4
from .checkpoint import WeightCount


def declared_formats(config: ModelConfig) -> dict[str, WeightCount]:
    if not config.has_mxfp4_experts:
        return {}
    rows = sum(3 * mlp.count * mlp.width for mlp in config.mlps if isinstance(mlp, ExpertsSpec))
    weights = rows * config.hidden_size
    return {mxfp4.KIND: WeightCount(weights, mxfp4.stored_bytes(weights))}
