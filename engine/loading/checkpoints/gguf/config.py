"""States a GGUF file's model as its config.json would."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from .....ipc.errors import StartupError
from . import names
from .file import GgufFile

Count = Annotated[int, Meta(gt=0, le=2**24)]

MODEL_TYPES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}  # where the two differ
GEMMA_27B_LAYERS = 62  # the one size whose scores are not scaled by its heads' width
# In these architectures, llama.cpp computes the same with them and without.
REMARKS = (
    "vocab_size",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
)


class _Shape(Struct, kw_only=True):
    """The keys under the architecture's name."""

    block_count: Annotated[int, Meta(gt=0, le=4096)]
    context_length: Annotated[int, Meta(gt=0)]
    embedding_length: Count
    feed_forward_length: Count
    heads: Count = field(name="attention.head_count")
    kv_heads: Count | None = field(name="attention.head_count_kv", default=None)
    key_length: Count | None = field(name="attention.key_length", default=None)
    value_length: Count | None = field(name="attention.value_length", default=None)
    eps: float = field(name="attention.layer_norm_rms_epsilon")
    causal: bool = field(name="attention.causal", default=True)
    # llama.cpp has windows in Gemma alone, and passes these over in the others.
    window: int = field(name="attention.sliding_window", default=0)
    pattern: Count | list[bool] = field(name="attention.sliding_window_pattern", default=6)
    expert_count: int = 0
    expert_used_count: int = 0
    expert_feed_forward_length: int = 0
    rotated: Count | None = field(name="rope.dimension_count", default=None)
    theta: float = field(name="rope.freq_base", default=10000.0)
    window_theta: float = field(name="rope.freq_base_swa", default=10000.0)
    scaling: str = field(name="rope.scaling.type", default="linear")
    factor: float = field(name="rope.scaling.factor", default=0.0)
    old_factor: float = field(name="rope.scale_linear", default=0.0)
    original_length: int = field(name="rope.scaling.original_context_length", default=0)
    gain: float = field(name="rope.scaling.attn_factor", default=1.0)

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.heads


def architecture_of(file: GgufFile) -> str:
    architecture = file.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in names.LAYERS:
        raise StartupError(
            f"the architecture {architecture!r} in {file.path} is not supported; "
            f"from GGUF, Stoker runs {', '.join(names.LAYERS)}"
        )
    return architecture


def config_fields(file: GgufFile) -> dict[str, Any]:
    architecture = architecture_of(file)
    if names.EMBEDDING not in file.tensors:
        raise StartupError(f"{file.path} is not a whole model: it lacks {names.EMBEDDING}")
    shape = file.section(f"{architecture}.", _Shape)
    if problem := _unsupported(file, architecture, shape):
        raise StartupError(f"{file.path} has {problem}, which is not supported")
    fields = {
        "model_type": MODEL_TYPES.get(architecture, architecture),
        "vocab_size": int(file.tensors[names.EMBEDDING].shape[-1]),
        "hidden_size": shape.embedding_length,
        "intermediate_size": shape.feed_forward_length,
        "num_hidden_layers": shape.block_count,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads or shape.heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.context_length,
        "rms_norm_eps": shape.eps,
        "tie_word_embeddings": names.HEAD not in file.tensors,
        "rope_theta": shape.theta,
        "rope_scaling": _rope_scaling(file, shape),
    }
    if architecture != "qwen2":  # which always has them
        fields["attention_bias"] = any(name.endswith(".bias") for name in file.tensors)
    if architecture == "qwen3moe":
        width = shape.feed_forward_length // max(shape.expert_used_count, 1)
        fields |= {
            "num_experts": shape.expert_count,
            "num_experts_per_tok": shape.expert_used_count,
            "moe_intermediate_size": shape.expert_feed_forward_length or width,
            "norm_topk_prob": True,
        }
    return fields | _gemma_fields(shape) if architecture == "gemma3" else fields


def _gemma_fields(shape: _Shape) -> dict[str, Any]:
    slides = shape.pattern
    if isinstance(slides, int):
        slides = [(layer + 1) % slides > 0 for layer in range(shape.block_count)]
    is_27b = shape.block_count == GEMMA_27B_LAYERS
    return {
        "query_pre_attn_scalar": shape.embedding_length // shape.heads
        if is_27b
        else shape.head_dim,
        "sliding_window": shape.window or None,
        "layer_types": [
            "sliding_attention" if shape.window and each else "full_attention" for each in slides
        ],
        "rope_local_base_freq": shape.window_theta,
    }


def _rope_scaling(file: GgufFile, shape: _Shape) -> dict[str, Any] | None:
    factor = 1.0 if shape.scaling == "none" else shape.factor or shape.old_factor or 1.0
    if (divisors := file.tensors.get(names.ROPE_FACTORS)) is not None:
        return {"rope_type": "factors", "factor": factor, "factors": divisors.data.tolist()}
    if shape.scaling != "yarn":
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": shape.original_length or shape.context_length,
    }


def _unsupported(file: GgufFile, architecture: str, shape: _Shape) -> str | None:
    """Whatever is not understood may change the maths, unless it is zero."""
    for key in file.keys(f"{architecture}."):
        if key not in (*_Shape.__struct_encode_fields__, *REMARKS) and (
            value := file.get(f"{architecture}.{key}")
        ):
            return f"{architecture}.{key} = {value!r:.40}"
    if shape.expert_count and architecture != "qwen3moe":
        return f"experts in the architecture {architecture!r}"
    if not shape.causal:
        return "attention that is not causal"
    if shape.value_length not in (None, shape.head_dim):
        return f"keys {shape.head_dim} wide and values {shape.value_length} wide"
    if shape.rotated not in (None, shape.head_dim):
        return f"a rotary embedding on {shape.rotated} of a head's {shape.head_dim} channels"
    if shape.scaling not in ("none", "linear", "yarn"):
        return f"{shape.scaling!r} rope scaling"
    if shape.gain != 1:
        return f"{architecture}.rope.scaling.attn_factor = {shape.gain:g}"
    if shape.scaling == "yarn" and names.ROPE_FACTORS in file.tensors:
        return f"YaRN on top of {names.ROPE_FACTORS}"
    if unknown := file.tensors.keys() - names.known_names(architecture, shape.block_count):
        return f"the tensor {min(unknown)!r}"
    return None
