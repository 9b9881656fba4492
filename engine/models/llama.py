"""The Llama architecture."""

from typing import Generic

from ..weights.builder import Builder
from .layers import X


class LlamaBlock(Generic[X]):
    def __init__(self, build: Builder[X], layer: int, *, qk_norm: bool) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = build.norm(f"{name}.input_layernorm")
        self.qkv = build.qkv(f"{name}.self_attn")
        self.attend = build.attention(f"{name}.self_attn", layer, qk_norm=qk_norm)
        self.attention_out = build.attention_out(f"{name}.self_attn.o_proj")
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self.gate_up = build.gate_up(f"{name}.mlp")
        self.down = build.down(f"{name}.mlp.down_proj")


class Llama(Generic[X]):
    qk_norm = False

    def __init__(self, build: Builder[X]) -> None:
        self.embed, self.unembed = build.vocabulary("model.embed_tokens", "lm_head")
        self.blocks = [LlamaBlock(build, layer, qk_norm=self.qk_norm) for layer in build.layers()]
        self.norm = build.norm("model.norm")
        self.keep_outputs = build.keep_outputs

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
            x = block.down(block.gate_up(x))
        x, _ = self.norm(x, residual)
        return self.unembed(x)
