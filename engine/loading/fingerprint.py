"""Describes a model by all that decides its KV. Stored files depend on every character of this."""

import zlib
from pathlib import Path

import numpy as np

from ...ipc.errors import StartupError
from ...ipc.sequences import EngineInfo
from ...ipc.settings import EngineSettings
from ..cache.tiers.disk.identity import KvIdentity
from ..models.common.config import ModelConfig
from ..models.common.rope import Rope
from .checkpoints.opening import open_checkpoint, served_config
from .legacy_fingerprints import misread_config, misread_weights


def make_kv_identity(settings: EngineSettings, info: EngineInfo) -> KvIdentity:
    """Maps the weights now, in case their files are replaced, but reads them only when asked."""
    config = served_config(settings)
    checkpoint = open_checkpoint(settings)
    quantization = "+".join(sorted(checkpoint.quantized)) or settings.quantization  # "Q4_K+Q6_K"
    if checkpoint.method and checkpoint.quantized:
        quantization = f"{checkpoint.method} {quantization}"
    if settings.kv_cache_dtype != "auto":  # its rounding in one layer changes the next one's KV
        quantization += f" kv={settings.kv_cache_dtype}"
    return KvIdentity(
        layout=config.kv_layout,
        dtype="F32" if info.kv_dtype == "float32" else "BF16",
        vocab_size=config.vocab_size,
        identify=lambda: {  # an error names the first part that differs, so the hash comes last
            "architecture": _architecture(config),
            "quantization": quantization,
            "rope": _ropes(config),
            "weights": checkpoint.digest(),
        },
        identify_former=lambda: _former_parts(settings, config),
    )


def _former_parts(settings: EngineSettings, config: ModelConfig) -> dict[str, str]:
    try:
        config = misread_config(Path(settings.model_path), config)
        parts = {"architecture": _architecture(config), "rope": _ropes(config)}
        if weights := misread_weights(settings):
            parts["weights"] = weights.digest()
    except (StartupError, OSError, ValueError, TypeError, LookupError, AttributeError):
        return {}  # that release could not load these files, so it stored nothing for them
    return parts


def _architecture(config: ModelConfig) -> str:
    return (
        f"{config.model_type} layers={config.num_hidden_layers} hidden={config.hidden_size} "
        f"mlp={config.intermediate_size} heads={config.num_attention_heads} "
        f"kv_heads={config.num_key_value_heads} head_dim={config.head_dim} "
        f"bias={config.attention_bias:d} eps={config.rms_norm_eps:.9g}"
        f"{config.kv_fingerprint_extras()}"
    )


def _ropes(config: ModelConfig) -> str:
    return "; ".join(f"{label} {_rope(rope)}".lstrip() for label, rope in config.ropes().items())


def _rope(rope: Rope) -> str:
    text = f"{rope.rope_type} theta={rope.rope_theta:.9g}"
    if rope.partial_rotary_factor != 1:
        text += f" partial={rope.partial_rotary_factor:.9g}"
    if rope.rope_type != "default":
        text += f" factor={rope.factor:.9g}"
    if rope.rope_type == "llama3":
        text += (
            f" low={rope.low_freq_factor:.9g} high={rope.high_freq_factor:.9g}"
            f" original={rope.original_max_position_embeddings:.9g}"
        )
    if rope.rope_type == "yarn":
        text += (
            f" fast={rope.beta_fast:.9g} slow={rope.beta_slow:.9g} truncate={rope.truncate:d}"
            f" original={rope.original_max_position_embeddings:.9g} magnitude={rope.magnitude:.9g}"
        )
    if rope.rope_type == "factors":
        text += f" crc={zlib.crc32(np.array(rope.factors, '<f4').tobytes()):08x}"
        if rope.magnitude != 1:
            text += f" magnitude={rope.magnitude:.9g}"
    return text
