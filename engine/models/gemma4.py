"""Gemma 4's text model: Gemma 3 with wider global heads, normalised values and a scaled stream.

By size, it also has global values that are the keys before their rotation, last layers that read
the KV of earlier ones, an embedding for each layer, or experts beside each MLP.
"""

from dataclasses import replace
from typing import ClassVar, Generic

import numpy as np

from ..cache.spec import CacheSpec
from .common.builder import Builder, Op, Part, Source, Steering, X
from .common.config import Fields
from .common.gguf import GgufArchitecture
from .common.rope import Rope
from .common.specs import (
    AttentionSpec,
    Channels,
    ExpertsSpec,
    KvHeads,
    MlpSpec,
    NormSpec,
    QueryHeads,
    Table,
    Unsplit,
)
from .gemma3 import Gemma3Config
from .gemma4_fields import DEFAULTS, UNDERSTOOD, UNIFIED_DEFAULTS, read_attributes, rope_of
from .gemma4_gguf import Gemma4Gguf
from .qwen3_moe import build_experts


class Gemma4Config(Gemma3Config, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = DEFAULTS
    understood = UNDERSTOOD
    gguf: ClassVar[type[GgufArchitecture] | None] = Gemma4Gguf

    score_divisor: float = 1.0
    global_cache: CacheSpec  # the shared fields give the heads of the layers with a window
    global_values_are_keys: bool
    num_storing_layers: int  # the later ones have no keys and values of their own
    late_mlp_width: int  # of those later layers
    layer_embeddings: Table | None  # its width is one layer's
    experts: ExpertsSpec | None

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return rope_of(fields, "full_attention")

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        return read_attributes(fields)

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps)

    def cache(self, layer: int) -> CacheSpec:
        local = super().cache(layer)
        return local if local.window else self.global_cache

    def attention(self, layer: int) -> AttentionSpec:
        spec, storing = replace(super().attention(layer), v_norm=True), self.num_storing_layers
        if layer < storing:
            return spec
        last_alike = next(n for n in reversed(range(storing)) if self.cache(n) == spec.cache)
        return replace(spec, kv_source=last_alike)

    def mlp(self, layer: int) -> MlpSpec:
        dense = self.dense_mlp(layer)
        return replace(self.experts, shared=dense) if self.experts else dense

    def dense_mlp(self, layer: int) -> MlpSpec:
        is_late = layer >= self.num_storing_layers
        return MlpSpec(self.late_mlp_width if is_late else self.intermediate_size, "gelu_tanh")

    def backbone(self, build: Builder[X]) -> Op[X]:
        return Gemma4(self, build)

    @property
    def residual_width(self) -> int:
        """The layers' embeddings travel beside the stream."""
        each = self.layer_embeddings.width if self.layer_embeddings else 0
        return self.hidden_size + self.num_hidden_layers * each

    def further_weights(self) -> list[Channels | Table]:
        if not (table := self.layer_embeddings):
            return []
        width = self.num_hidden_layers * table.width
        # One projection makes them. The layers' gates, and their ways back, are each as large.
        return [Table(table.size, width), Unsplit(3 * width, self.hidden_size)]

    def kv_fingerprint_extras(self) -> str:
        heads, table, experts = self.global_cache, self.layer_embeddings, self.experts
        text = super().kv_fingerprint_extras() + (
            f" global_kv_heads={heads.num_kv_heads} global_head_dim={heads.head_dim}"
            f" k_eq_v={self.global_values_are_keys:d} storing={self.num_storing_layers}"
        )
        if table:
            text += f" layer_embeddings={table.size}x{table.width}"
        if experts:
            text += f" experts={experts.count} top_k={experts.top_k} expert_mlp={experts.width}"
        return text


class Gemma4UnifiedConfig(Gemma4Config, frozen=True):
    """The same text model, in the sizes that take images and sound without encoders."""

    defaults: ClassVar[Fields] = UNIFIED_DEFAULTS
    gguf = None  # llama.cpp stores it as any Gemma 4


class Gemma4Attention(Generic[X]):
    def __init__(self, config: Gemma4Config, build: Builder[X], spec: AttentionSpec) -> None:
        q, kv = QueryHeads(spec), KvHeads(spec)
        projections: dict[Source, Channels] = {"q_proj": q}
        if spec.kv_source is not None:  # the published weights keep these from their training
            build.pass_over("k_proj.weight", "v_proj.weight", "k_norm.weight")
        elif config.global_values_are_keys and not spec.cache.window:
            keys = Part("k_proj", spec.cache.num_kv_heads * spec.cache.head_dim, slice(None))
            projections |= {"k_proj": kv, keys: kv}
        else:
            projections |= {"k_proj": kv, "v_proj": kv}
        self.qkv = build.linear_to(projections, bias=spec.qkv_bias)
        self.attend = build.attention(spec, "q_norm", "k_norm")
        self.out = build.linear_from("o_proj", q, bias=spec.out_bias)


class Gemma4Experts(Generic[X]):
    """Adds the experts' output to the MLP's. They and their router norm the stream themselves."""

    def __init__(self, config: Gemma4Config, build: Builder[X], spec: ExpertsSpec) -> None:
        hidden, eps, self.math = config.hidden_size, config.rms_norm_eps, build.arithmetic
        router_gains = build.vector("router.scale", hidden) / hidden**0.5
        gains = build.vector("pre_feedforward_layernorm_2.weight", hidden)
        scales = build.vector("router.per_expert_scale", spec.count)
        self.router_norm = build.group_norm(router_gains, hidden, eps)
        self.route = build.router("router.proj", spec)
        self.pre_norm = build.group_norm(gains, hidden, eps)
        self.mix = build_experts(build, spec, Steering(scales=scales))
        self.post_norm = build.norm("post_feedforward_layernorm_2", config.norm)
        self.mlp_norm = build.norm("post_feedforward_layernorm_1", config.norm)

    def __call__(self, stream: X, from_mlp: X) -> X:
        mixed = self.mix(self.pre_norm(stream), self.route(self.router_norm(stream)))
        return self.math.add(self.mlp_norm(from_mlp, None)[0], self.post_norm(mixed, None)[0])


class LayerEmbeddings(Generic[X]):
    """Gives [tokens, layers * width]: (a token's row + a projection of its embedding) / √2."""

    def __init__(self, config: Gemma4Config, build: Builder[X], table: Table) -> None:
        hidden, layers, self.math = config.hidden_size, config.num_hidden_layers, build.arithmetic
        width, scale = layers * table.width, (table.width / 2) ** 0.5
        gains = build.vector("per_layer_projection_norm.weight", table.width) / 2**0.5
        self.look_up = build.embedding("embed_tokens_per_layer", table.size, width, scale)
        self.project = build.linear("per_layer_model_projection", width, hidden)
        eps = config.rms_norm_eps * hidden  # stands for dividing the norm's input by √hidden
        self.norm = build.group_norm(np.tile(gains, layers), table.width, eps)

    def __call__(self, x: X) -> X:
        return self.math.add(self.look_up(), self.norm(self.project(x)))


class EmbeddingGate(Generic[X]):
    """What one layer's embedding adds to the stream."""

    def __init__(self, config: Gemma4Config, build: Builder[X], width: int) -> None:
        self.math, self.width = build.arithmetic, width
        self.gate = build.linear("per_layer_input_gate", width, config.hidden_size)
        self.project = build.linear("per_layer_projection", config.hidden_size, width)
        self.norm = build.norm("post_per_layer_input_norm", config.norm)

    def __call__(self, stream: X, embeddings: X, layer: int) -> X:
        own = self.math.columns(embeddings, layer * self.width, (layer + 1) * self.width)
        x = self.math.multiply(self.math.activate(self.gate(stream), "gelu_tanh"), own)
        return self.norm(self.project(x), None)[0]


class Gemma4Block(Generic[X]):
    def __init__(self, config: Gemma4Config, build: Builder[X], layer: int) -> None:
        build, mlp, table = build.at(f"layers.{layer}"), config.mlp(layer), config.layer_embeddings
        self.pre_attention_norm = build.norm("input_layernorm", config.norm)
        self.attention = Gemma4Attention(config, build.at("self_attn"), config.attention(layer))
        self.post_attention_norm = build.norm("post_attention_layernorm", config.norm)
        self.pre_mlp_norm = build.norm("pre_feedforward_layernorm", config.norm)
        self.mlp = config.build_mlp(build.at("mlp"), config.dense_mlp(layer))
        self.experts = Gemma4Experts(config, build, mlp) if isinstance(mlp, ExpertsSpec) else None
        self.post_mlp_norm = build.norm("post_feedforward_layernorm", config.norm)
        self.embedding_gate = EmbeddingGate(config, build, table.width) if table else None
        self.scalar = build.vector("layer_scalar", 1).item() if build.has("layer_scalar") else 1.0


class Gemma4(Generic[X]):
    def __init__(self, config: Gemma4Config, build: Builder[X]) -> None:
        layers, table = build.progress(config.num_hidden_layers), config.layer_embeddings
        self.layer_embeddings = LayerEmbeddings(config, build, table) if table else None
        self.blocks = [Gemma4Block(config, build, layer) for layer in layers]
        self.last_storing = config.num_storing_layers - 1
        self.norm = build.norm("norm", config.norm)
        self.math, self.select_logit_rows = build.arithmetic, build.select_logit_rows()

    def __call__(self, stream: X) -> X:
        embeddings = self.layer_embeddings(stream) if self.layer_embeddings else None
        for layer, block in enumerate(self.blocks):
            x, stream = block.pre_attention_norm(stream, None)  # [tokens, hidden]
            x = block.attention.attend(block.attention.qkv(x))  # [tokens, heads * head_dim]
            if layer == self.last_storing:  # all KV is stored, so the other rows are done
                x, stream = self.select_logit_rows(x), self.select_logit_rows(stream)
                embeddings = None if embeddings is None else self.select_logit_rows(embeddings)
            x, _ = block.post_attention_norm(block.attention.out(x), None)
            x, stream = block.pre_mlp_norm(x, stream)
            x = block.experts(stream, block.mlp(x)) if block.experts else block.mlp(x)
            stream = self.math.add(stream, block.post_mlp_norm(x, None)[0])
            if block.embedding_gate and embeddings is not None:
                stream = self.math.add(stream, block.embedding_gate(stream, embeddings, layer))
            stream = self.math.scale(stream, block.scalar)
        return self.norm(stream, None)[0]
