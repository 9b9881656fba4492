"""The Ministral 3 architecture: Mistral with queries that grow with their position."""

from dataclasses import replace
from typing import ClassVar

from msgspec import Struct, convert, field

from .common.config import Count, Fields
from .common.rope import ORIGINAL, Gain, Rope, only_rope
from .common.specs import AttentionSpec, QueryGrowth
from .llama import LlamaConfig, LlamaGguf
from .mistral import uniform_windows

RATE = "llama_4_scaling_beta"
SPELLINGS = ("rope_parameters", "rope_scaling")  # the second prevails
PUBLISHED_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384}
PUBLISHED_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, RATE: 0.1}


class Mistral3Gguf(LlamaGguf, kw_only=True):
    """Mistral Small 3 is stored so too, and has no growth."""

    name = "mistral3"
    biased = ()

    rate: float = field(name="attention.temperature_scale", default=0.0)
    beta_fast: float = field(name="rope.scaling.yarn_beta_fast", default=32.0)
    beta_slow: float = field(name="rope.scaling.yarn_beta_slow", default=1.0)
    mscale_all_dim: float = field(name="rope.scaling.yarn_log_multiplier", default=0.0)

    def own_fields(self) -> Fields:
        period = self.original_length or self.context_length
        return {"rope_parameters": {"rope_type": "default", RATE: self.rate, ORIGINAL: period}}

    def yarn_fields(self) -> Fields:
        edges = {"beta_fast": self.beta_fast, "beta_slow": self.beta_slow}
        return edges | {"mscale": 1.0, "mscale_all_dim": self.mscale_all_dim}


class Growth(Struct):
    """The fields about it, which config.json has among the rope's."""

    rate: Gain = field(name=RATE, default=0.0)
    period: Count | None = field(name=ORIGINAL, default=None)

    def spec(self) -> QueryGrowth | None:
        if self.rate and self.period:
            return QueryGrowth(self.rate, self.period)
        if self.rate:
            raise ValueError(f"the rope has {RATE}, but no {ORIGINAL}")
        return None


class Ministral3Config(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    }
    gguf = Mistral3Gguf

    growth: QueryGrowth | None

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        others = {RATE: None, "max_position_embeddings": None}  # which are not about turning
        return only_rope(fields | {name: own | others for name, own in _ropes(fields).items()})

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        stated = {name: value for own in _ropes(fields).values() for name, value in own.items()}
        growth = convert(stated | {ORIGINAL: fields.get(ORIGINAL) or stated.get(ORIGINAL)}, Growth)
        windows = uniform_windows(fields)
        return {"windows": windows, "attention_bias": False, "growth": growth.spec()}

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), query_growth=self.growth)

    def kv_fingerprint_extras(self) -> str:
        own = f" growth={self.growth.rate:.9g}/{self.growth.period}" if self.growth else ""
        return super().kv_fingerprint_extras() + own


def _ropes(fields: Fields) -> dict[str, Fields]:
    stated = {name: dict(fields[name]) for name in SPELLINGS if fields.get(name)}
    return stated or {"rope_parameters": PUBLISHED_ROPE}
