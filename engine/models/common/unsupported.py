"""Finds what a config.json asks for that no back end computes."""

import re

from .config import Fields, ModelConfig
from .rope import Rope

REFUSED = {  # when they are set
    "attn_logit_softcapping": "a soft cap on attention scores",
    "final_logit_softcapping": "a soft cap on logits",
    "use_bidirectional_attention": "bidirectional attention",
    "is_encoder_decoder": "an encoder and a decoder",
    "per_layer_config": "layers with settings of their own (per_layer_config)",
    "configuration_files": "another config to be read in its place (configuration_files)",
}
# Trainers and converters leave notes under any name, so an unknown field cannot simply be refused.
# One is if its name has both a part of the model and a way to alter it, as logit_scale has.
_PART = re.compile(
    "attention|attn|logit|emb|residual|depth|width|rope|rotary|qk|query|kv|norm|mlp|expert|rout"
)
_ALTERATION = re.compile(
    "scal[ei]|multiplier|temperature|softcap|clip_|clamp|alibi|sink|interleave|chunk_size|shar[ei]"
    "|no_rope|pct"
)
_UNDERSTOOD = ("rope_scaling", "scale_attn_weights")  # the second is what every family does


def unsupported_field(fields: Fields, family: type[ModelConfig]) -> str | None:
    if fields.get(name := family.activation_field) not in (None, *family.activations):
        return f"the activation {fields[name]!r}"
    if not fields.get("is_causal", True):
        return "attention that is not causal (is_causal)"
    for field, value in fields.items():
        if field in family.understood:
            continue
        if value and field in REFUSED:
            return REFUSED[field]
        if _alters_the_maths(field, value):
            return f"{field} = {value!r:.40}"
    return None


def unsupported_shape(config: ModelConfig) -> str | None:
    for rope in config.ropes().values():
        if rope.rope_type not in Rope.TYPES:
            return f"{rope.rope_type!r} rope scaling"
        is_partial = rope.partial_rotary_factor != 1 and rope.rope_type != "proportional"
        if is_partial and not config.partial_rotary:
            return "a rope that turns only part of each head"
        if rope.rope_type == "factors" and len(rope.factors) != rope.num_pairs(config.head_dim):
            return f"{len(rope.factors)} rope factors for heads of size {config.head_dim}"
        if rope.rope_type == "llama3" and rope.low_freq_factor > rope.high_freq_factor:
            return "a low_freq_factor above the high_freq_factor"
        if rope.rope_type == "yarn" and rope.beta_slow > rope.beta_fast:
            return "a beta_slow above the beta_fast"
    if config.num_attention_heads % config.num_key_value_heads:
        return f"{config.num_attention_heads} heads over {config.num_key_value_heads} KV heads"
    return None


def _alters_the_maths(field: str, value: object) -> bool:
    is_neutral = not value or (value == 1 and value is not True)
    if is_neutral or field in _UNDERSTOOD:
        return False
    return bool(_PART.search(field) and _ALTERATION.search(field))
