"""Qwen3.5's text model: gated delta nets in three layers of four, gated attention in the rest."""

from dataclasses import replace
from typing import Annotated, ClassVar, Generic, Literal

import numpy as np
from msgspec import Meta, Struct, convert

from .common.builder import Builder, CausalLM, Op, Part, Source, X
from .common.config import Count, Fields
from .common.gguf import GgufArchitecture
from .common.multimodal import text_modules
from .common.rope import Rope, only_rope
from .common.specs import (
    AttentionSpec,
    Channels,
    DeltaSpec,
    KeyHeads,
    KvHeads,
    NormSpec,
    QueryHeads,
    Table,
)
from .llama import LlamaConfig
from .qwen3_5_gguf import TILED, Qwen35Gguf

HeadSize = Annotated[int, Meta(gt=0, le=4096)]
Mixer = tuple[Op[X], Op[X]]  # (from the hidden state to the heads' outputs, and back)


class DeltaFields(Struct, kw_only=True):
    """The fields of config.json about gated delta nets."""

    num_hidden_layers: int
    rms_norm_eps: float | None = None
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: HeadSize = 16
    linear_num_value_heads: HeadSize = 32
    output_gate_type: Literal["silu", "swish"] | None = None

    def recurrent(self) -> tuple[bool, ...]:
        count, types = self.num_hidden_layers, self.layer_types
        if types is not None and len(types) != count:
            raise ValueError(f"layer_types has {len(types)} entries for {count} layers")
        recurrent = tuple(
            types[n] == "linear_attention" if types else (n + 1) % self.full_attention_interval > 0
            for n in range(count)
        )
        if all(recurrent):
            raise ValueError("a model without a layer of full attention is not supported")
        return recurrent

    def delta(self, tiled: bool) -> DeltaSpec:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"{values} value heads cannot be divided among {keys} key heads")
        return DeltaSpec(
            layer=0,
            num_key_heads=keys,
            group=values // keys,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps or 1e-6,
            tiled=tiled and values > keys,
        )


class Qwen35Config(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
    }
    partial_rotary = True
    gguf: ClassVar[type[GgufArchitecture] | None] = Qwen35Gguf

    recurrent: tuple[bool, ...]  # for each layer, whether a delta net takes attention's place
    delta: DeltaSpec

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields, partial_rotary_factor=0.25)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, DeltaFields)
        return {"recurrent": own.recurrent(), "delta": own.delta(fields.get(TILED) is True)}

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, offset=1.0)

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qk_norm=self.norm)

    def mixer(self, layer: int) -> AttentionSpec | DeltaSpec:
        return replace(self.delta, layer=layer) if self.recurrent[layer] else self.attention(layer)

    def model(self, build: Builder[X]) -> CausalLM[X]:
        root, lm_head = text_modules(build)
        embed, head = build.embedding_and_head(f"{root}.embed_tokens", lm_head)
        return CausalLM(embed, Qwen35(self, build.at(root)), head)

    def build_mixer(self, build: Builder[X], layer: int) -> Mixer[X]:
        spec = self.mixers[layer]
        if isinstance(spec, AttentionSpec):
            return gated_attention(self, build.at("self_attn"), spec)
        build = build.at("linear_attn")
        return gated_delta_net(build, spec, self.delta_inputs(build, spec))

    def build_attend(self, build: Builder[X], spec: AttentionSpec, qkv: Op[X]) -> Op[X]:
        """From the hidden state, which `qkv` projects, to the heads' outputs."""
        attend = build.attention(spec, "q_norm", "k_norm")
        return lambda x: attend(qkv(x))

    def delta_inputs(self, build: Builder[X], spec: DeltaSpec) -> list[Source]:
        """Where the projections to q, k, v, z, b and a are stored."""
        return [*qkv_parts(spec), "in_proj_z", "in_proj_b", "in_proj_a"]

    def further_weights(self) -> list[Channels | Table]:
        return [QueryHeads(spec) for spec in self.attentions]  # the gates

    def kv_fingerprint_extras(self) -> str:
        delta, recurrent = self.delta, "".join(f"{each:d}" for each in self.recurrent)
        return (
            f" recurrent={recurrent} delta_keys={delta.num_key_heads}x{delta.key_dim}"
            f" delta_values={delta.num_key_heads * delta.group}x{delta.value_dim}"
            f" taps={delta.taps} delta_gate={delta.gate}"
        )


def interleaved(name: str, num_heads: int, widths: list[int]) -> list[Part]:
    """The parts of a matrix that has, for one head after another, `widths` rows of each."""
    rows = np.arange(num_heads * sum(widths)).reshape(num_heads, -1)
    parts = np.split(rows, np.cumsum(widths[:-1]), axis=1)
    return [Part(name, rows.size, part.ravel()) for part in parts]


def qkv_parts(spec: DeltaSpec) -> list[Part]:
    keys = spec.num_key_heads * spec.key_dim
    rows = 2 * keys + spec.num_key_heads * spec.group * spec.value_dim
    parts = slice(keys), slice(keys, 2 * keys), slice(2 * keys, rows)
    return [Part("in_proj_qkv", rows, part) for part in parts]


def gated_delta_net(build: Builder[X], spec: DeltaSpec, inputs: list[Source]) -> Mixer[X]:
    keys, values = KeyHeads(spec, spec.key_dim), KeyHeads(spec, spec.group * spec.value_dim)
    scalars, heads = KeyHeads(spec, spec.group), spec.num_key_heads * spec.group
    outputs: list[Channels] = [keys, keys, values, values, scalars, scalars]  # q, k, v, z, b, a
    project = build.linear_to(dict(zip(inputs, outputs, strict=True)))
    convolved = spec.num_key_heads * (2 * keys.width + values.width)
    recur = build.gated_delta(
        spec,
        convolution=build.vector("conv1d.weight", convolved, 1, spec.taps)[:, 0],
        rates=np.exp(build.vector("A_log", heads)),
        step_bias=build.vector("dt_bias", heads),
        gains=build.vector("norm.weight", spec.value_dim),
    )
    return lambda x: recur(project(x)), build.linear_from("out_proj", values)


def gated_attention(config: Qwen35Config, build: Builder[X], spec: AttentionSpec) -> Mixer[X]:
    q, kv, ops = QueryHeads(spec), KvHeads(spec), build.arithmetic
    queries, gates = interleaved("q_proj", spec.num_heads, [spec.cache.head_dim] * 2)
    qkv = build.linear_to({queries: q, "k_proj": kv, "v_proj": kv}, bias=spec.qkv_bias)
    gate = build.linear_to({gates: q}, bias=spec.qkv_bias)
    attend = config.build_attend(build, spec, qkv)

    def mix(x: X) -> X:
        return ops.multiply(attend(x), ops.activate(gate(x), "sigmoid"))

    return mix, build.linear_from("o_proj", q, bias=spec.out_bias)


class Qwen35Block(Generic[X]):
    def __init__(self, config: Qwen35Config, build: Builder[X], layer: int) -> None:
        build = build.at(f"layers.{layer}")
        self.mixer_norm = build.norm("input_layernorm", config.norm)
        self.mix, self.out = config.build_mixer(build, layer)
        self.mlp_norm = build.norm("post_attention_layernorm", config.norm)
        self.mlp = config.build_mlp(build.at("mlp"), config.mlp(layer))


class Qwen35(Generic[X]):
    def __init__(self, config: Qwen35Config, build: Builder[X]) -> None:
        layers = build.progress(config.num_hidden_layers)
        self.blocks = [Qwen35Block(config, build, layer) for layer in layers]
        self.norm = build.norm("norm", config.norm)
        self.select_logit_rows = build.select_logit_rows()

    def __call__(self, x: X) -> X:
        residual: X | None = None
        for block in self.blocks:
            x, residual = block.mixer_norm(x, residual)  # [tokens, hidden]
            x = block.mix(x)  # [tokens, heads * head_dim]
            if block is self.blocks[-1]:  # all KV and state is stored, so the other rows are done
                x, residual = self.select_logit_rows(x), self.select_logit_rows(residual)
            x, residual = block.mlp_norm(block.out(x), residual)
            x = block.mlp(x)
        x, _ = self.norm(x, residual)
        return x
