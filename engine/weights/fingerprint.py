"""Describes a model by all that decides its KV. Stored files depend on every character of this."""

from pathlib import Path

from ...ipc.sequences import EngineInfo
from ...ipc.settings import EngineSettings
from ..blueprint import ARCHITECTURES
from ..disk.model import KvModel
from ..models.config import ModelConfig, read_config
from ..models.rope import Rope
from .checkpoint import RandomWeights, Safetensors


def describe(settings: EngineSettings, info: EngineInfo) -> KvModel:
    """Maps the weights now, in case their files are replaced, but reads them only when asked."""
    folder = Path(settings.folder)
    config = read_config(folder, list(ARCHITECTURES))
    checkpoint = RandomWeights() if settings.dummy_weight else Safetensors(folder)
    return KvModel(
        shape=(config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim),
        dtype="F32" if info.kv_dtype == "float32" else "BF16",
        vocab_size=config.vocab_size,
        identify=lambda: {
            "architecture": _architecture(config),
            "weights": checkpoint.digest(),
            "quantization": "none",
            "rope": _rope(config.rope),
        },
    )


def _architecture(config: ModelConfig) -> str:
    return (
        f"{config.model_type} layers={config.num_hidden_layers} hidden={config.hidden_size} "
        f"mlp={config.intermediate_size} heads={config.num_attention_heads} "
        f"kv_heads={config.num_key_value_heads} head_dim={config.head_dim} "
        f"bias={config.attention_bias:d} eps={config.rms_norm_eps:.9g}"
    )


def _rope(rope: Rope) -> str:
    text = f"{rope.rope_type} theta={rope.rope_theta:.9g}"
    if rope.rope_type != "default":
        text += f" factor={rope.factor:.9g}"
    if rope.rope_type == "llama3":
        text += (
            f" low={rope.low_freq_factor:.9g} high={rope.high_freq_factor:.9g}"
            f" original={rope.original_max_position_embeddings:.9g}"
        )
    return text
