"""The description of each part of a layer, which a family makes from its config.

Sizes are those of the whole model. Sharding, the memory plan and the back ends read only these.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...cache.spec import CacheSpec, StateSpec
from .rope import Rope

# "signed_sqrt" is sign(x) * sqrt(max(|x|, SQRT_FLOOR)).
Activation = Literal["silu", "gelu_tanh", "sigmoid", "signed_sqrt"]
SQRT_FLOOR = 1e-6
# How an MLP joins its two projections: function(gate) * up, but for "clamped_swiglu", which is
# g * sigmoid(SWIGLU_SLOPE * g) * (u + 1) with the gate cut off above at SWIGLU_LIMIT, and u at ±.
Gate = Literal["silu", "gelu_tanh", "clamped_swiglu"]
SWIGLU_SLOPE, SWIGLU_LIMIT = 1.702, 7.0


@dataclass(frozen=True, slots=True)
class NormSpec:
    """x / rms(x) * (offset + weight)."""

    eps: float
    offset: float = 0.0


class QueryGrowth(NamedTuple):
    """A query is multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexerSpec:
    """Chooses the keys that a token attends to, in groups of consecutive tokens.

    A group's key is the mean of its tokens', normalised, and rotated as at its first token.
    Its score is the sum of relu(q · key) over the heads. A token sees its `top_k` best whole
    groups, the earlier of equal ones, and the tokens since the last whole group.
    """

    num_heads: int
    head_dim: int
    group: int  # tokens
    top_k: int
    norm: NormSpec

    @property
    def cache(self) -> CacheSpec:
        """The value is a token's own key. The key is its group's if it ends one, and else zero."""
        return CacheSpec(1, self.head_dim)


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    layer: int
    num_heads: int
    cache: CacheSpec  # the KV heads, their size and the window
    rope: Rope | None
    scale: float  # of the scores
    qk_norm: NormSpec | None = None  # of each head's query and key, before they are rotated
    v_norm: bool = False  # each head's value is normalised too, with no weight
    qkv_bias: bool = False
    out_bias: bool = False
    kv_source: int | None = None  # an earlier layer whose KV it reads, having none of its own
    score_cap: float = 0.0  # if set, a score becomes cap * tanh(score / cap)
    has_sinks: bool = False  # each head has one more score, a constant, whose value is zero
    query_growth: QueryGrowth | None = None
    indexer: IndexerSpec | None = None  # it uses the same rope, and every rank has all of it


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaSpec:
    """A gated delta net, whose value heads each keep a matrix S in place of a cache of KV.

    q, k, v = silu(causal convolution), with q and k scaled to length 1, and q by key_dim ** -0.5
    S = S * exp(-rate * softplus(a + step_bias))
    S = S + k ⊗ (v - k S) * sigmoid(b)
    output = rms_norm(q S) * gate(z)
    """

    layer: int
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    eps: float
    gate: Activation = "silu"
    # The output has every key head's first value head, then every second one, and so on. GGUF's
    # output projection wants that, and quantised columns cannot be reordered.
    tiled: bool = False

    @property
    def state(self) -> StateSpec:
        """For each key head: its last [taps - 1, q | k | v] inputs, then [group, key, value]."""
        values = self.group * self.value_dim
        recent = (self.taps - 1) * (2 * self.key_dim + values)
        return StateSpec(self.num_key_heads, recent + self.key_dim * values)


class NgramHash(NamedTuple):
    """A head's row is offset + xor(multiplier * token, over its n-gram) % size, in int64.

    The heads are divided evenly among the 2-grams, the 3-grams and so on that end in a token.
    `end_token` stands for all before the first token, and before an earlier `end_token`.
    """

    multipliers: tuple[int, ...]  # the first is for the token itself, the next for the one before
    sizes: tuple[int, ...]  # by head
    offsets: tuple[int, ...]
    end_token: int

    @property
    def num_rows(self) -> int:
        return max(map(sum, zip(self.offsets, self.sizes, strict=True)))


@dataclass(frozen=True, slots=True)
class NgramSpec:
    """Embeds a token as the rows that its n-grams hash to, side by side."""

    layer: int
    hash: NgramHash
    head_dim: int

    @property
    def width(self) -> int:
        return len(self.hash.sizes) * self.head_dim

    @property
    def state(self) -> StateSpec:
        """The last tokens plus 1, the oldest first, so that zero stands for none."""
        return StateSpec(1, len(self.hash.multipliers) - 1)


@dataclass(frozen=True, slots=True)
class ConvolutionSpec:
    """Each channel's weighted sum over `taps` tokens, `dilation` apart, up to the token's own."""

    layer: int
    width: int
    taps: int
    dilation: int

    @property
    def state(self) -> StateSpec:
        """The last [(taps - 1) * dilation, width] inputs."""
        return StateSpec(1, (self.taps - 1) * self.dilation * self.width)


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """down(gate_function(gate(x)) * up(x))."""

    width: int
    gate: Gate


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec(MlpSpec):
    """`count` MLPs, of which a router picks and weighs `top_k` for each token."""

    gate: Gate = "silu"
    count: int
    top_k: int
    normalize: bool  # whether the chosen experts' weights are scaled to add up to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits
    has_bias: bool = False  # in each expert's three projections
    shared: MlpSpec | None = None  # one more, which every token takes; the family builds it

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ValueError(f"a token cannot take {self.top_k} of {self.count} experts")


class QueryHeads(NamedTuple):
    attention: AttentionSpec


class KvHeads(NamedTuple):
    attention: AttentionSpec


class KeyHeads(NamedTuple):
    """`width` channels for each key head of a gated delta net."""

    delta: DeltaSpec
    width: int


class Unsplit(NamedTuple):
    """A matrix that every rank has whole."""

    outputs: int
    inputs: int


class Table(NamedTuple):
    """An embedding, whose rows the ranks divide."""

    size: int
    width: int


# The inner side of a projection. It gives the width, and where ranks may divide it.
Channels = QueryHeads | KvHeads | KeyHeads | MlpSpec | Unsplit
