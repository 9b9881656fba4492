"""Rotary position embedding: the frequency at which each pair of a head's channels turns."""

import math
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

# Far beyond any model's, yet what is computed from them stays finite in float32.
Positive = Annotated[float, Meta(ge=1e-6, le=1e12)]
Gain = Annotated[float, Meta(ge=0, le=1000)]
ORIGINAL = "original_max_position_embeddings"
DEFAULT_THETA = 1e4
LAYER_TYPES = ("full_attention", "sliding_attention")
# Found in published ropes, and of no effect on text in transformers.
IGNORED_FIELDS = ("type", "attn_factor", "finetuned", "mrope_section", "mrope_interleaved")


class Rope(Struct, frozen=True, kw_only=True):
    """Of the channels that turn, which are a head's first, one half pairs with the other."""

    TYPES: ClassVar = ("default", "linear", "llama3", "yarn", "factors", "proportional")

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)]
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Positive = 8192
    # llama3:
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn:
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Annotated[float, Meta(gt=0, le=1000)] | None = None
    mscale: Gain = 0.0
    mscale_all_dim: Gain = 0.0
    # factors, which is each of LongRoPE's two ropes, and how GGUF stores llama3's scaling:
    factors: tuple[Positive, ...] = ()  # a divisor for each frequency

    def num_pairs(self, head_dim: int) -> int:
        """That turn, in any type but `proportional`."""
        return -(-int(head_dim * self.partial_rotary_factor) // 2)

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position, for each pair of channels that turns."""
        turning = int(head_dim * self.partial_rotary_factor)
        if self.rope_type != "proportional":  # which pairs up the whole head, and stops slow pairs
            head_dim = turning
        speeds = self.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim)
        if self.rope_type == "linear":
            speeds /= self.factor
        elif self.rope_type == "proportional":
            speeds /= self.factor
            speeds[turning // 2 :] = 0
        elif self.rope_type == "factors":
            speeds /= self.factor * np.array(self.factors)
        elif self.rope_type == "llama3":
            # Channels that turn often within the trained context stay; slow ones are stretched.
            turns = self.original_max_position_embeddings * speeds / (2 * math.pi)
            edges = [self.low_freq_factor, self.high_freq_factor]
            speeds *= np.interp(turns, edges, [1 / self.factor, 1])
        elif self.rope_type == "yarn":  # the same idea, but its ramp is linear in the channel
            pairs = np.arange(len(speeds))
            speeds *= np.interp(pairs, self._yarn_edges(head_dim), [1, 1 / self.factor])
        return speeds.astype(np.float32)

    @property
    def magnitude(self) -> float:
        """By how much queries and keys are lengthened, to keep attention sharp on long contexts."""
        if self.rope_type == "factors":
            return self.attention_factor or 1.0
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _yarn_edges(self, head_dim: int) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times within the trained context."""
        most_turns = self.original_max_position_embeddings / (2 * math.pi)
        first, last = (
            head_dim / 2 * math.log(most_turns / turns, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first = max(first, 0)
        return first, max(min(last, head_dim - 1), first + 0.001)


def only_rope(fields: dict[str, Any], **defaults: Any) -> Rope:
    """Reads the rope of a family whose layers all use the same one.

    `defaults` are the family's own, for fields that config.json has neither in nor around the rope.
    """
    stated = {name: value for name, value in fields.items() if value is not None}
    fields = defaults | stated
    old, new = (dict(fields.get(name) or {}) for name in ("rope_scaling", "rope_parameters"))
    if new.keys() & LAYER_TYPES:
        raise ValueError("rope_parameters differ by type of layer, but this family has one rope")
    # Model cards have users add rope_scaling, which takes the place of rope_parameters. Unlike
    # transformers, we keep the theta that was in there: without it the model is another.
    kept = {name: new[name] for name in ("rope_theta", "partial_rotary_factor") if new.get(name)}
    fields = defaults | kept | stated
    return read_rope(old or new, fields, fields.get("rope_theta", DEFAULT_THETA))


def read_rope(own: dict[str, Any], fields: dict[str, Any], theta: float) -> Rope:
    """From a rope's `own` object in config.json, and the `fields` around it that fill its gaps."""
    own = {name: value for name, value in own.items() if value is not None}
    if own.get("factor", 1) != 1 and not own.keys() & {"type", "rope_type"}:
        raise ValueError("the rope has a factor, but no rope_type says how to scale by it")
    implied = {
        "rope_type": own.get("type", "default"),
        "rope_theta": theta,
        "partial_rotary_factor": fields.get("partial_rotary_factor") or 1.0,
    }
    own = implied | own
    if fields.get(ORIGINAL):  # here the outer one prevails, as it does in transformers
        own[ORIGINAL] = fields[ORIGINAL]
    context = fields.get("max_position_embeddings") or 2048
    if own["rope_type"] in ("llama3", "yarn"):
        own.setdefault(ORIGINAL, context)
    if own["rope_type"] == "yarn":
        own.setdefault("factor", context / (own[ORIGINAL] or context))
    unknown = own.keys() - {*Rope.__struct_fields__, *IGNORED_FIELDS}
    if unknown and own["rope_type"] in Rope.TYPES:  # another type is refused by its name
        raise ValueError(f"the rope has the field {min(unknown)!r}, which is not supported")
    return msgspec.convert(own, Rope)
