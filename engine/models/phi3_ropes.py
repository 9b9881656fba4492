"""LongRoPE: a divisor for each frequency, in one set for short contexts and one for long ones."""

import logging
import math
from functools import cache

from msgspec import Struct, convert

from .common.config import Count, Fields
from .common.rope import ORIGINAL, Positive, Rope, only_rope

NAMES = ("longrope", "su", "yarn")  # all of which Phi-3's configs have used for it

log = logging.getLogger(__name__)


class LongRope(Struct, kw_only=True):
    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Positive | None = None  # how many times the original context is stretched
    attention_factor: Positive | None = None


def short_and_long_ropes(fields: Fields) -> tuple[Rope, Rope]:
    """They are the same, unless the model has LongRoPE."""
    spelling = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    stated = dict(fields.get(spelling) or {})
    if stated.get("rope_type", stated.get("type")) not in NAMES:
        return only_rope(fields), only_rope(fields)
    own = convert(stated, LongRope)
    if len(own.short_factor) != len(own.long_factor):
        raise ValueError("the rope's short_factor and long_factor differ in length")
    original, context = (convert(fields[n], Count) for n in (ORIGINAL, "max_position_embeddings"))
    stretch = max(own.factor or context / original, 1)
    gain = own.attention_factor or math.sqrt(1 + math.log(stretch, original))
    rest = stated | dict.fromkeys(LongRope.__struct_fields__)
    rest |= {"rope_type": "factors", "attention_factor": gain}
    short, long = (
        only_rope(fields | {spelling: rest | {"factors": factors}})
        for factors in (own.short_factor, own.long_factor)
    )
    return short, long


@cache
def warn_of_short_context(original: int, longest: int) -> None:
    log.warning(
        "WARNING: the context is %d tokens, as far as this model's short LongRoPE factors go; "
        "--max-seq-len-override %d takes the long ones, for short prompts too",
        original,
        longest,
    )
