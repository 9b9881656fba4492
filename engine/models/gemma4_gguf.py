"""How llama.cpp stores Gemma 4."""

from typing import ClassVar

from msgspec import field

from .common.config import Fields
from .common.gguf import GgufArchitecture, Size, Tensors
from .gemma3 import WINDOW_PATTERN, Gemma3Gguf

STILL = 1e20  # the least divisor in rope_freqs that is meant to stop a pair of channels


class Gemma4Gguf(GgufArchitecture, kw_only=True):
    """The keys that do not end in _swa describe the global layers."""

    name = "gemma4"
    outer_names: ClassVar[dict[str, str]] = GgufArchitecture.outer_names | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    }
    layer_names = Gemma3Gguf.layer_names | {
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "experts.{}.gate_proj": "ffn_gate_exps",
        "experts.{}.up_proj": "ffn_up_exps",
        "experts.{}.down_proj": "ffn_down_exps",
    }
    tensor_names: ClassVar[dict[str, str]] = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }
    varies_by_layer = True
    reads_own_rope = True

    window: Size = field(name="attention.sliding_window")
    window_pattern: list[bool] = field(name="attention.sliding_window_pattern")
    local_dim: Size = field(name="attention.key_length_swa")
    local_value_dim: Size = field(name="attention.value_length_swa")
    local_rotated: Size | None = field(name="rope.dimension_count_swa", default=None)
    num_shared: int = field(name="attention.shared_kv_layers", default=0)
    embedding_length_per_layer_input: int = 0
    final_logit_softcapping: float = 30.0

    def own_fields(self) -> Fields:
        if problem := self._unsupported():
            raise ValueError(f"it has {problem}, which is not supported")
        counts = self.kv_head_counts
        heads = counts if isinstance(counts, list) else [self.kv_heads] * self.block_count
        dims = [self.local_dim if each else self.head_dim for each in self.window_pattern]
        return {
            "sliding_window": self.window,
            "layer_types": self.layer_types(WINDOW_PATTERN),
            "per_layer_config": {
                str(layer): {"num_key_value_heads": heads[layer], "head_dim": dim}
                for layer, dim in enumerate(dims)
            },
            "num_kv_shared_layers": self.num_shared,
            "use_double_wide_mlp": self._is_double_wide,
            "hidden_size_per_layer_input": self.embedding_length_per_layer_input,
            "vocab_size_per_layer_input": None,
            "num_experts": self.expert_count,
            "top_k_experts": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "final_logit_softcapping": self.final_logit_softcapping or None,
        }

    def implied_fields(self, tensors: Tensors) -> Fields:
        storing = self.window_pattern[: self.num_layers - self.num_shared]
        global_layers = (layer for layer, slides in enumerate(storing) if not slides)
        divisors = tensors.numbers("rope_freqs.weight")
        turning = divisors.count(1)
        if 2 * len(divisors) != self.head_dim or not all(d >= STILL for d in divisors[turning:]):
            raise ValueError("rope_freqs.weight is not that of a proportional rope")
        rope = {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}
        return {
            "attention_k_eq_v": not any(f"blk.{n}.attn_v.weight" in tensors for n in global_layers),
            "enable_moe_block": any(
                f"blk.{n}.ffn_gate_inp.weight" in tensors for n in range(self.num_layers)
            ),
            "rope_parameters": {
                "full_attention": rope | {"rope_theta": self.theta},
                "sliding_attention": {"rope_theta": self.window_theta},
            },
        }

    @property
    def _is_double_wide(self) -> bool:
        return isinstance(self.widths, list) and len(set(self.widths)) > 1

    def _unsupported(self) -> str | None:
        pattern, width, count = self.window_pattern, self.feed_forward_length, self.num_layers
        if len(pattern) != count:
            return f"a sliding_window_pattern of {len(pattern)} layers for {count}"
        if pattern[-1]:
            return "a window in its last layer"
        doubled = (width * (1 if n < count - self.num_shared else 2) for n in range(count))
        if self._is_double_wide and self.widths != list(doubled):
            return "MLPs that differ other than by being twice as wide where KV is shared"
        if self.local_value_dim != self.local_dim:
            return f"keys {self.local_dim} wide and values {self.local_value_dim} wide"
        if self.rotated not in (None, self.head_dim):
            return f"rope.dimension_count = {self.rotated} for heads of size {self.head_dim}"
        if self.local_rotated not in (None, self.local_dim):
            return f"rope.dimension_count_swa = {self.local_rotated} for heads of {self.local_dim}"
        is_scaled = self.scaling != "none" and (self.factor or self.old_factor or 1) != 1
        return "rope scaling" if is_scaled or self.gain != 1 else None
