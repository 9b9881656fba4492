"""Gemma 3's two ropes, of its global layers and of those with a window."""

import logging
from functools import cache

from .common.config import Fields
from .common.rope import LAYER_TYPES, ORIGINAL, Rope, read_rope

log = logging.getLogger(__name__)


def global_rope(fields: Fields) -> Rope:
    stated = _parameters(fields, "full_attention") or {"rope_type": "default"}
    own = stated | dict(fields.get("rope_scaling") or {})
    if own.get("type") and own["type"] != own.get("rope_type", own["type"]):
        # transformers 4 scales by it, and transformers 5 does not.
        raise ValueError(f"on Gemma, the rope's type {own['type']!r} must be given as rope_type")
    return read_gemma_rope(own, fields, fields["rope_theta"])


def local_rope(fields: Fields) -> Rope:
    return read_gemma_rope(
        _parameters(fields, "sliding_attention"), fields, fields["rope_local_base_freq"]
    )


def _parameters(fields: Fields, layer_type: str) -> Fields:
    parameters = dict(fields.get("rope_parameters") or {})
    if flat := parameters.keys() - LAYER_TYPES:
        _warn_once(", ".join(sorted(flat)))
    return dict(parameters.get(layer_type) or {})


def read_gemma_rope(own: Fields, fields: Fields, theta: float) -> Rope:
    """Refuses the two fields that transformers follows in every family but this one."""
    rope = read_rope(own, fields | {ORIGINAL: None}, theta)
    if rope.rope_type in ("llama3", "yarn") and rope != read_rope(own, fields, theta):
        raise ValueError(f"on Gemma, {ORIGINAL} belongs among the rope's own fields")
    if rope.rope_type == "yarn" and not rope.truncate:
        raise ValueError("on Gemma, YaRN with truncate set to false is not supported")
    return rope


@cache
def _warn_once(names: str) -> None:
    log.warning(
        "WARNING: Gemma's rope_parameters go under full_attention and sliding_attention; "
        "as in transformers, these others have no effect: %s",
        names,
    )
