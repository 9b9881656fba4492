"""What Qwen4-Exp's config.json says beyond Qwen3.5-MoE's."""

from itertools import accumulate, count, islice
from math import isqrt
from typing import Annotated, Literal

from msgspec import Meta, Struct

from .common.config import Count
from .common.specs import ConvolutionSpec, IndexerSpec, NgramHash, NgramSpec, NormSpec
from .qwen3_5 import HeadSize

Few = Annotated[int, Meta(ge=2, le=16)]
Token = Annotated[int, Meta(ge=0, lt=2**24 - 1)]  # a state's float32 holds these exactly
MOST_TABLES = 4
GOLDEN_GAMMA, SEED_STEP = 0x9E3779B97F4A7C15, 10007


class Qwen4Fields(Struct, kw_only=True):
    vocab_size: Token
    hidden_size: int
    num_hidden_layers: int
    eos_token_id: Token | list[Token] | None = None
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    hc_count: Few = 4
    hc_lowrank: Count = 320
    indexer_n_heads: HeadSize
    indexer_kv_heads: Literal[1]
    indexer_head_dim: Annotated[int, Meta(gt=0, le=4096, multiple_of=2)]
    indexer_budget: Count
    indexer_compress_ratio: HeadSize
    ple_layer_ids: Annotated[list[Count], Meta(max_length=MOST_TABLES)] | None = None  # from 1
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Few = 4
    ngram_size: Few = 3
    heads_per_ngram: Annotated[int, Meta(gt=0, le=64)] = 8
    ngram_vocab_size_base: Count = 20_000_000
    seed: int = 1234
    # Our own fields, for what only a GGUF file says:
    gguf_ngram_hash: NgramHash | None = None  # in place of the seed
    gguf_dense_attention: bool = False

    def indexer(self, norm: NormSpec) -> IndexerSpec | None:
        if self.gguf_dense_attention:
            return None
        top_k, rest = divmod(self.indexer_budget, self.indexer_compress_ratio)
        if rest:
            raise ValueError("indexer_budget is not a multiple of indexer_compress_ratio")
        return IndexerSpec(
            num_heads=self.indexer_n_heads,
            head_dim=self.indexer_head_dim,
            group=self.indexer_compress_ratio,
            top_k=top_k,
            norm=norm,
        )

    def ngram_layers(self) -> tuple[tuple[NgramSpec, ConvolutionSpec], ...]:
        width, heads = self.ple_embed_dim or self.hidden_size, self._num_heads
        layers = sorted({number - 1 for number in self.ple_layer_ids or []})
        if layers and layers[-1] >= self.num_hidden_layers:
            raise ValueError(f"ple_layer_ids names layer {layers[-1] + 1}, which does not exist")
        if layers and width % heads:
            raise ValueError(f"{heads} n-gram heads cannot divide a ple_embed_dim of {width}")
        if stated := self.gguf_ngram_hash:
            self._check(stated)
        channels, taps = self.hc_count * self.hidden_size, self.ple_conv_kernel_size
        return tuple(
            (
                NgramSpec(layer, self.gguf_ngram_hash or self._hash(table), width // heads),
                ConvolutionSpec(layer, channels, taps, dilation=self.ngram_size),
            )
            for table, layer in enumerate(layers)
        )

    @property
    def _num_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    def _check(self, hash: NgramHash) -> None:
        lengths = len(hash.multipliers), len(hash.sizes), len(hash.offsets)
        if lengths != (self.ngram_size, self._num_heads, self._num_heads):
            raise ValueError(f"the n-gram hash is not one of {self._num_heads} heads")
        if not all(0 <= number < 2**63 for number in (*hash.multipliers, hash.end_token)):
            raise ValueError("the n-gram hash lacks its end token, or exceeds 64 bits")

    def _hash(self, table: int) -> NgramHash:
        """Each head of each table has the next prime for its size."""
        ends = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id
        if not ends:
            raise ValueError("n-gram embeddings need an eos_token_id, at which an n-gram ends")
        primes = filter(_is_prime, count(max(self.ngram_vocab_size_base, 2)))
        sizes = tuple(islice(primes, table * self._num_heads, (table + 1) * self._num_heads))
        seed, bound = self.seed + SEED_STEP * table, (2**63 - 1) // self.vocab_size // 2
        draws = (_splitmix64(seed + GOLDEN_GAMMA * (n + 2)) for n in range(self.ngram_size))
        multipliers = tuple(2 * (draw % bound) + 1 for draw in draws)
        return NgramHash(multipliers, sizes, tuple(accumulate(sizes[:-1], initial=0)), ends[0])


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))


def _splitmix64(state: int) -> int:
    state %= 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31
