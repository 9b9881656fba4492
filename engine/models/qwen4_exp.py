"""Qwen4-Exp's text model: Qwen3.5-MoE with residual streams, sparse attention and n-grams."""

import zlib
from dataclasses import replace
from typing import ClassVar, Generic

from msgspec import convert

from .common.builder import Builder, CausalLM, Op, Part, Source, X
from .common.config import Fields
from .common.multimodal import text_modules
from .common.rope import Rope, only_rope
from .common.specs import (
    AttentionSpec,
    Channels,
    ConvolutionSpec,
    IndexerSpec,
    NgramSpec,
    NormSpec,
    Table,
    Unsplit,
)
from .qwen3_5_moe import EVERY_LAYER, Qwen35MoeConfig, read_with_experts
from .qwen4_exp_fields import Qwen4Fields
from .qwen4_exp_gguf import Qwen4ExpGguf

INDEXED = ("indexed_attention", "qwen_sparse_attention")  # transformers has written both


class Qwen4ExpConfig(Qwen35MoeConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = Qwen35MoeConfig.defaults | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }
    gguf = Qwen4ExpGguf

    num_streams: int
    rank: int  # of the matrices that weigh the streams
    indexer: IndexerSpec | None
    ngram_layers: tuple[tuple[NgramSpec, ConvolutionSpec], ...]

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields)  # whole heads turn, unless it is said otherwise

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own, types = convert(fields, Qwen4Fields), fields.get("layer_types")
        types = types and ["full_attention" if each in INDEXED else each for each in types]
        as_qwen3_5 = {"layer_types": types, "output_gate_type": None}
        inherited = read_with_experts(fields | EVERY_LAYER | as_qwen3_5)
        if int(fields["head_dim"] * only_rope(fields).partial_rotary_factor) > own.indexer_head_dim:
            raise ValueError("the rope turns more channels than the indexer's heads have")
        delta = replace(inherited["delta"], gate=own.output_gate_type or "silu")
        return inherited | {
            "delta": delta,
            "num_streams": own.hc_count,
            "rank": own.hc_lowrank,
            "indexer": own.indexer(NormSpec(delta.eps, offset=1.0)),
            "ngram_layers": own.ngram_layers(),
        }

    @property
    def residual_width(self) -> int:
        return self.num_streams * self.hidden_size

    @property
    def histories(self) -> list[NgramSpec | ConvolutionSpec]:
        return [spec for specs in self.ngram_layers for spec in specs]

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), indexer=self.indexer)

    def model(self, build: Builder[X]) -> CausalLM[X]:
        root, lm_head = text_modules(build)
        embed, head = build.embedding_and_head(f"{root}.embed_tokens", lm_head)
        return CausalLM(embed, Qwen4Exp(self, build.at(root)), head)

    def build_attend(self, build: Builder[X], spec: AttentionSpec, qkv: Op[X]) -> Op[X]:
        if not spec.indexer:
            return super().build_attend(build, spec, qkv)
        dim, hidden = spec.indexer.head_dim, self.hidden_size
        queries = spec.indexer.num_heads * dim
        q: Source = Part("index_qk_proj", queries + dim, slice(queries))
        k: Source = Part("index_qk_proj", queries + dim, slice(queries, None))
        if build.has("indexer.q_proj.weight"):  # GGUF has taken the matrix apart
            q, k = "q_proj", "k_proj"
        qk = build.at("indexer").linear_to({q: Unsplit(queries, hidden), k: Unsplit(dim, hidden)})
        norms = "q_norm", "k_norm", "indexer.q_layernorm", "indexer.k_layernorm"
        attend = build.indexed_attention(spec, *norms)
        return lambda x: attend(qkv(x), qk(x))

    def stream_norm(self, build: Builder[X], name: str) -> Op[X]:
        gains = 1 + build.vector(f"{name}.weight", self.residual_width)
        return build.group_norm(gains, self.hidden_size, self.rms_norm_eps)

    def further_weights(self) -> list[Channels | Table]:
        hidden, width = self.hidden_size, self.residual_width
        mixer = [Unsplit(self.rank, width), Unsplit(width, self.rank)]
        connection = [*mixer, Unsplit(self.num_streams, width)]
        return [
            *super().further_weights(),
            *mixer,
            *connection * (2 * self.num_hidden_layers),
            *(Unsplit((i.num_heads + 1) * i.head_dim, hidden) for i in self.indexers.values()),
            *(Unsplit(width + hidden, ngrams.width) for ngrams, _ in self.ngram_layers),
        ]

    def kv_fingerprint_extras(self) -> str:
        text = super().kv_fingerprint_extras() + f" streams={self.num_streams} rank={self.rank}"
        if indexer := self.indexer:
            text += f" indexer={indexer.num_heads}x{indexer.head_dim}"
            text += f" chosen={indexer.top_k}x{indexer.group}"
        for ngrams, convolution in self.ngram_layers:
            crc = zlib.crc32(str(tuple(ngrams.hash)).encode())
            text += f" ngrams={ngrams.layer}:{ngrams.width}:{convolution.taps}:{crc:08x}"
        return text


class StreamMixer(Generic[X]):
    """Reads a hidden state from the streams."""

    def __init__(self, config: Qwen4ExpConfig, build: Builder[X]) -> None:
        self.ops, self.count, width = build.arithmetic, config.num_streams, config.residual_width
        self.norm = config.stream_norm(build, "hc_norm")
        self.down = build.linear("input_mix_weight_down", config.rank, width)
        self.up = build.linear("input_mix_weight_up", width, config.rank)

    def mix(self, normed: X) -> X:
        ops = self.ops
        low = ops.activate(ops.scale(self.down(normed), 1 / self.count), "silu")
        weights = ops.activate(self.up(low), "sigmoid")  # [tokens, streams * hidden]
        return ops.mean(ops.multiply(weights, normed), self.count)


class HyperConnection(StreamMixer[X]):
    """Also weighs how much of a sublayer's output each stream takes."""

    def __init__(self, config: Qwen4ExpConfig, build: Builder[X]) -> None:
        super().__init__(config, build)
        self.inject = build.linear("block_inject_weight", self.count, config.residual_width)

    def read(self, streams: X) -> tuple[X, X]:
        """Returns the sublayer's input, and the streams' shares of its output."""
        ops, normed = self.ops, self.norm(streams)
        halves = ops.activate(ops.scale(self.inject(normed), 1 / self.count), "sigmoid")
        return self.mix(normed), ops.scale(halves, 2.0)

    def write(self, streams: X, output: X, shares: X) -> X:
        return self.ops.add(streams, self.ops.spread(output, self.count, shares))


class NgramLayer(Generic[X]):
    """Adds a value for the last few tokens to each stream, as far as that agrees with their key."""

    def __init__(
        self, config: Qwen4ExpConfig, build: Builder[X], ngrams: NgramSpec, taps: ConvolutionSpec
    ) -> None:
        self.ops, self.count, self.hidden = build.arithmetic, config.num_streams, config.hidden_size
        self.embed = build.at("ple_embedding").ngram_embedding(ngrams)
        self.key = build.linear("key_proj", config.residual_width, ngrams.width)
        self.value = build.linear("value_proj", self.hidden, ngrams.width)
        self.key_norm = config.stream_norm(build, "norm_key")
        self.query_norm = config.stream_norm(build, "norm_query")
        self.value_norm = config.stream_norm(build, "norm_conv")
        self.convolve = build.convolution("conv1d", taps)

    def __call__(self, streams: X) -> X:
        ops, embedded = self.ops, self.embed()
        scores = ops.dot(self.key_norm(self.key(embedded)), self.query_norm(streams), self.count)
        scores = ops.activate(ops.scale(scores, self.hidden**-0.5), "signed_sqrt")
        values = ops.spread(self.value(embedded), self.count, ops.activate(scores, "sigmoid"))
        local = ops.activate(self.convolve(self.value_norm(values)), "silu")
        return ops.add(streams, ops.add(values, local))


class Qwen4ExpBlock(Generic[X]):
    def __init__(self, config: Qwen4ExpConfig, build: Builder[X], layer: int) -> None:
        build = build.at(f"layers.{layer}")
        specs = next((each for each in config.ngram_layers if each[0].layer == layer), None)
        self.add_ngrams = NgramLayer(config, build.at("ple"), *specs) if specs else None
        self.mixer_connection = HyperConnection(config, build.at("attn_hyper_connection"))
        self.mix, self.out = config.build_mixer(build, layer)
        self.mlp_connection = HyperConnection(config, build.at("mlp_hyper_connection"))
        self.mlp = config.build_mlp(build.at("mlp"), config.mlp(layer))


class Qwen4Exp(Generic[X]):
    def __init__(self, config: Qwen4ExpConfig, build: Builder[X]) -> None:
        self.ops, self.count = build.arithmetic, config.num_streams
        layers = build.progress(config.num_hidden_layers)
        self.blocks = [Qwen4ExpBlock(config, build, layer) for layer in layers]
        self.last = StreamMixer(config, build.at("hyper_connection_mixer"))
        self.select_logit_rows = build.select_logit_rows()

    def __call__(self, x: X) -> X:
        streams = self.ops.spread(x, self.count, None)  # [tokens, streams * hidden]
        for block in self.blocks:
            if block.add_ngrams:
                streams = block.add_ngrams(streams)
            x, shares = block.mixer_connection.read(streams)  # [tokens, hidden], [tokens, streams]
            x = block.mix(x)
            if block is self.blocks[-1]:  # all KV and state is stored, so the other rows are done
                streams, x, shares = map(self.select_logit_rows, (streams, x, shares))
            streams = block.mixer_connection.write(streams, block.out(x), shares)
            x, shares = block.mlp_connection.read(streams)
            streams = block.mlp_connection.write(streams, block.mlp(x), shares)
        return self.last.mix(self.last.norm(streams))
