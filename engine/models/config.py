"""A model's shape, read from config.json."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...ipc.errors import StartupError
from .rope import Rope

Count = Annotated[int, Meta(gt=0)]


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Fields keep their config.json names."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    rope: Rope
    max_position_embeddings: Count = 2048
    rms_norm_eps: Annotated[float, Meta(gt=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = "silu"
    use_sliding_window: bool = False
    quantization_config: dict[str, Any] | None = None
    dtype: str = "bfloat16"


def read_config(folder: Path, supported: list[str]) -> ModelConfig:
    path = folder / "config.json"
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        if fields.get("model_type") not in supported:
            raise StartupError(
                f"the architecture {fields.get('model_type')!r} in {path} is not supported; "
                f"Stoker runs {', '.join(supported)}"
            )
        config = msgspec.convert(_normalise(fields), ModelConfig)
    except (OSError, ValueError, TypeError, msgspec.MsgspecError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if problem := _unsupported(config):
        raise StartupError(f"{path} asks for {problem}, which is not supported")
    return config


def _normalise(fields: dict[str, Any]) -> dict[str, Any]:
    """Fill in implied values and bring the spellings of transformers 4 and 5 together."""
    fields = {name: value for name, value in fields.items() if value is not None}
    heads, hidden = fields.get("num_attention_heads"), fields.get("hidden_size")
    if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        fields.setdefault("num_key_value_heads", heads)
        fields.setdefault("head_dim", 128 if fields["model_type"] == "qwen3" else hidden // heads)
    if "torch_dtype" in fields:
        fields.setdefault("dtype", fields["torch_dtype"])
    rope = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", fields.get("rope_theta", 10000.0))
    return fields | {"rope": rope}


def _unsupported(config: ModelConfig) -> str | None:
    if config.quantization_config:
        return f"{config.quantization_config.get('quant_method')!r} quantisation"
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act!r}"
    if config.mlp_bias:
        return "biases in the MLP"
    if config.use_sliding_window:
        return "a sliding window"
    if config.rope.rope_type not in Rope.TYPES:
        return f"{config.rope.rope_type!r} rope scaling"
    if config.num_attention_heads % config.num_key_value_heads:
        return f"{config.num_attention_heads} heads over {config.num_key_value_heads} KV heads"
    return None
