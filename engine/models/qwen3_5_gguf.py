"""How GGUF stores the Qwen models that have gated delta nets."""

from typing import Any, ClassVar

import numpy as np
from msgspec import field
from numpy.typing import NDArray

from .common.config import Fields
from .common.gguf import GgufArchitecture, Size, Tensors
from .llama import GGUF_ATTENTION, GGUF_MLP
from .qwen3 import GGUF_QK_NORMS
from .qwen3_moe import GGUF_EXPERTS

TILED = "gguf_tiled_value_heads"  # our own field of the config: see `DeltaSpec.tiled`
GGUF_MIXERS = {
    **GGUF_ATTENTION,
    **GGUF_QK_NORMS,
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
GGUF_SHARED_EXPERT = {
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
GGUF_FUSED_EXPERTS = {  # which the converter writes if it is asked to
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}


class Qwen35Gguf(GgufArchitecture, kw_only=True):
    name = "qwen35"
    layer_names = GGUF_MIXERS | GGUF_MLP
    tensor_names: ClassVar[dict[str, str]] = {
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
    }
    biased = ("attn_q", "attn_k", "attn_v", "attn_output")
    # Which channels turn with time, height and width. In text, all three are the position.
    unused_keys: ClassVar[tuple[str, ...]] = ("rope.dimension_sections",)
    # Whether value heads go by their place in their key head's group first, and then by key head.
    tiled: ClassVar[bool] = True

    taps: Size = field(name="ssm.conv_kernel")
    key_dim: Size = field(name="ssm.state_size")
    key_heads: Size = field(name="ssm.group_count")
    value_heads: Size = field(name="ssm.time_step_rank")
    values: Size = field(name="ssm.inner_size")
    full_attention_interval: Size = 4
    recurrent: list[bool] | None = field(name="attention.recurrent_layers", default=None)

    def is_recurrent(self, layer: int) -> bool:
        if self.recurrent is None:
            return (layer + 1) % self.full_attention_interval > 0
        if layer >= len(self.recurrent):
            raise ValueError(f"attention.recurrent_layers has no entry for layer {layer}")
        return self.recurrent[layer]

    def own_fields(self) -> Fields:
        recurrent = map(self.is_recurrent, range(self.num_layers))
        return {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
            "linear_conv_kernel_dim": self.taps,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.values // self.value_heads,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            TILED: self.tiled,
        }

    def implied_fields(self, tensors: Tensors) -> Fields:
        biases = (f"blk.{layer}.attn_q.bias" for layer in range(self.num_layers))
        return {"attention_bias": any(name in tensors for name in biases)}

    def row_order(self, tensor: str, num_rows: int) -> NDArray[np.intp] | None:
        group = self.value_heads // self.key_heads
        module = tensor.partition(".linear_attn.")[2].removesuffix(".weight")
        if not self.tiled or group == 1 or module in ("", "norm", "out_proj"):
            return None
        first = 2 * self.key_heads * self.key_dim if module in ("in_proj_qkv", "conv1d") else 0
        tiles = np.arange(first, num_rows).reshape(group, self.key_heads, -1)
        return np.concatenate([np.arange(first), tiles.swapaxes(0, 1).ravel()])

    def restore(self, tensor: str, values: NDArray[Any]) -> NDArray[Any]:
        """The file has -exp(A_log), and the norms' offset of 1 folded in."""
        if tensor.endswith(".A_log"):
            return np.log(np.maximum(-values.astype(np.float32), np.finfo(np.float32).tiny))
        has_offset = "norm" in tensor and not tensor.endswith("linear_attn.norm.weight")
        return values.astype(np.float32) - 1 if has_offset else values


class Qwen35MoeGguf(Qwen35Gguf, kw_only=True):
    name = "qwen35moe"
    layer_names = GGUF_MIXERS | GGUF_EXPERTS | GGUF_SHARED_EXPERT
    tensor_names = Qwen35Gguf.tensor_names | GGUF_FUSED_EXPERTS

    expert_shared_feed_forward_length: Size | None = None

    def own_fields(self) -> Fields:
        width = self.feed_forward_length
        return super().own_fields() | {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length
            or width // max(self.expert_used_count, 1),
            "shared_expert_intermediate_size": self.expert_shared_feed_forward_length or width,
        }


class Qwen3NextGguf(Qwen35MoeGguf, kw_only=True):
    name = "qwen3next"
    layer_names = Qwen35MoeGguf.layer_names | {
        "linear_attn.in_proj_qkvz": "ssm_in",  # in older files
        "linear_attn.in_proj_ba": "ssm_ba",
    }
    tiled = False
