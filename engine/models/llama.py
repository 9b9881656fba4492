"""The Llama architecture, which the other families vary."""

from collections.abc import Callable
from typing import ClassVar, Generic

from ..loading.builder import Builder
from ..loading.layers import X
from .common.config import Fields, ModelConfig
from .common.rope import only_rope


class LlamaBlock(Generic[X]):
    def __init__(self, model: "Llama[X]", build: Builder[X], layer: int) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = build.norm(f"{name}.input_layernorm")
        self.qkv = build.qkv(f"{name}.self_attn", bias=model.qkv_bias)
        self.attend = build.attention(f"{name}.self_attn", layer, qk_norm=model.qk_norm)
        self.attention_out = build.attention_out(f"{name}.self_attn.o_proj")
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self.mlp = model.mlp(build, f"{name}.mlp", layer)


class Llama(Generic[X]):
    defaults: ClassVar[Fields] = {}  # of fields that config.json leaves out
    activation_field = "hidden_act"
    activations = ("silu", "swish")  # the names of the one that runs
    rope = staticmethod(only_rope)
    qkv_bias = False  # whether q, k and v have biases even without `attention_bias`
    qk_norm = False

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        """Add what only this family's `fields` say. Raises ValueError if they make no sense."""
        if fields.get("mlp_bias"):
            raise ValueError("biases in the MLP (mlp_bias) are not supported")
        return config

    def __init__(self, build: Builder[X]) -> None:
        self.embed, self.unembed = build.vocabulary()
        self.blocks = [LlamaBlock(self, build, layer) for layer in build.layers()]
        self.norm = build.norm("model.norm")
        self.keep_outputs = build.keep_outputs
        build.finish()

    def mlp(self, build: Builder[X], name: str, layer: int) -> Callable[[X], X]:
        return build.mlp(name)

    def __call__(self) -> X:
        """The logits of the step's output rows, [outputs, vocabulary]."""
        x = self.embed()  # [tokens, hidden]
        residual: X | None = None
        for block in self.blocks:
            x, residual = block.attention_norm(x, residual)
            x = block.attend(block.qkv(x))  # [tokens, heads * head_dim]
            if block is self.blocks[-1]:  # all KV is stored, so the other rows are done
                x, residual = self.keep_outputs(x), self.keep_outputs(residual)
            x, residual = block.mlp_norm(block.attention_out(x), residual)
            x = block.mlp(x)
        x, _ = self.norm(x, residual)
        return self.unembed(x)
