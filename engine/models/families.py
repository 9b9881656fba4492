"""Finds the family that a config.json names, and reads the file as that family means it."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from ...ipc.errors import StartupError
from .config import Count, Fields, ModelConfig, Shared
from .gemma3 import Gemma3
from .llama import Llama
from .mistral import Mistral
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_moe import Qwen3Moe
from .rope import Rope, read_rope

ARCHITECTURES: dict[str, type[Llama[Any] | Gemma3[Any]]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3_text": Gemma3,
}
REFUSED = {  # fields that change the maths when set, in ways that no back end follows
    "mlp_bias": "biases in the MLP",
    "attn_logit_softcapping": "a soft cap on attention scores",
    "final_logit_softcapping": "a soft cap on logits",
    "use_bidirectional_attention": "bidirectional attention",
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=Fields)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    return config_from(fields, str(path))


def config_from(fields: Fields, source: str) -> ModelConfig:
    """`fields` are spelled as transformers 4 or 5 does. `source` names them in errors."""
    try:
        fields = _text_part(fields)
        family = ARCHITECTURES.get(str(fields.get("model_type")))
        if family is None:
            raise StartupError(
                f"the architecture {fields.get('model_type')!r} in {source} is not supported; "
                f"Stoker runs {', '.join(ARCHITECTURES)}"
            )
        fields = family.defaults | fields
        config = _with_yarn_context(family.configure(_shared_part(fields), fields))
        problem = _unsupported_field(fields, *family.activation) or _unsupported_shape(config)
    except (ValueError, TypeError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
        raise StartupError(f"cannot read {source}: {error}") from None
    if problem:
        raise StartupError(f"{source} asks for {problem}, which is not supported")
    return config


def _text_part(fields: Fields) -> Fields:
    """A multimodal Gemma 3 nests its text model's fields, except those about the whole file."""
    if fields.get("model_type") != "gemma3":
        return fields
    whole = ("quantization_config", "tie_word_embeddings")
    outer = {name: fields[name] for name in whole if fields.get(name) is not None}
    return dict(fields.get("text_config") or {}) | outer | {"model_type": "gemma3_text"}


def _shared_part(fields: Fields) -> ModelConfig:
    """What all families spell alike, with the values that are implied."""
    fields = {name: value for name, value in fields.items() if value is not None}
    heads, hidden = fields.get("num_attention_heads"), fields.get("hidden_size")
    if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        fields.setdefault("num_key_value_heads", heads)
        fields.setdefault("head_dim", hidden // heads)
    rope = read_rope(_global_rope(fields), fields, fields.get("rope_theta", 1e4))
    return ModelConfig(**asdict(msgspec.convert(fields | {"rope": rope}, Shared)))


def _global_rope(fields: Fields) -> Fields:
    old, new = (dict(fields.get(name) or {}) for name in ("rope_scaling", "rope_parameters"))
    if not new.keys() & {"full_attention", "sliding_attention"}:
        return old or new
    if fields["model_type"] != "gemma3_text":
        raise ValueError("rope_parameters differ by type of layer, but this family has one rope")
    return dict(new.get("full_attention") or {}) | old


def _unsupported_field(fields: Fields, activation_field: str, activation: str) -> str | None:
    if quantization := fields.get("quantization_config"):
        return f"{dict(quantization).get('quant_method')!r} quantisation"
    if fields.get(activation_field) not in (None, activation):
        return f"the activation {fields[activation_field]!r}"
    return next((what for name, what in REFUSED.items() if fields.get(name)), None)


def _unsupported_shape(config: ModelConfig) -> str | None:
    for rope in filter(None, (config.rope, config.local_rope)):
        if rope.rope_type not in Rope.TYPES:
            return f"{rope.rope_type!r} rope scaling"
        if rope.partial_rotary_factor != 1:
            return "a rope that turns only part of each head"
        if rope.rope_type == "factors" and 2 * len(rope.factors) != config.head_dim:
            return f"{len(rope.factors)} rope factors for heads of size {config.head_dim}"
    if config.num_attention_heads % config.num_key_value_heads:
        return f"{config.num_attention_heads} heads over {config.num_key_value_heads} KV heads"
    return None


def _with_yarn_context(config: ModelConfig) -> ModelConfig:
    """Model cards have users add YaRN for a longer context, yet leave the old limit standing."""
    rope = config.rope
    if rope.rope_type != "yarn":
        return config
    stretched = int(rope.original_max_position_embeddings * rope.factor)
    context = msgspec.convert(max(config.max_position_embeddings, stretched), Count)
    return replace(config, max_position_embeddings=context)
