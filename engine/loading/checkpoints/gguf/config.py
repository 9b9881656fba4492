"""States a GGUF file's model as its config.json would."""

from .....ipc.errors import StartupError
from ....models.common.config import Fields
from ....models.common.gguf import GgufArchitecture
from ....models.registry import FAMILIES, gguf_model_types
from ..checkpoint import DTYPES
from .file import GgufFile

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
ARCHITECTURES = {family.gguf.name: family.gguf for family in FAMILIES.values() if family.gguf}
MODEL_TYPES = gguf_model_types(FAMILIES)
# In our architectures, llama.cpp computes the same with these keys and without.
IGNORED_KEYS = (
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


def architecture_of(file: GgufFile) -> type[GgufArchitecture]:
    name = file.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise StartupError(
            f"the architecture {name!r} in {file.path} is not supported; "
            f"from GGUF, Stoker runs {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


def read_architecture(file: GgufFile) -> GgufArchitecture:
    architecture = architecture_of(file)
    if EMBEDDING not in file.tensors:
        raise StartupError(f"{file.path} is not a whole model: it lacks {EMBEDDING}")
    return file.section(f"{architecture.name}.", architecture)


def config_fields(file: GgufFile) -> Fields:
    model = read_architecture(file)
    if problem := _unsupported(file, model):
        raise StartupError(f"{file.path} has {problem}, which is not supported")
    return {
        "model_type": MODEL_TYPES[model.name],
        "vocab_size": file.tensors[EMBEDDING].shape[0],
        "hidden_size": model.embedding_length,
        "intermediate_size": model.feed_forward_length,
        "num_hidden_layers": model.block_count,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.head_dim,
        "max_position_embeddings": model.context_length,
        "rms_norm_eps": model.eps,
        "tie_word_embeddings": HEAD not in file.tensors,
        "attention_bias": any(name.endswith(".bias") for name in file.tensors),
        "rope_theta": model.theta,
        "rope_scaling": _rope_scaling(file, model),
    } | model.own_fields()


def _rope_scaling(file: GgufFile, model: GgufArchitecture) -> Fields | None:
    factor = 1.0 if model.scaling == "none" else model.factor or model.old_factor or 1.0
    if tensor := file.tensors.get(ROPE_FACTORS):
        divisors = tensor.data.view(DTYPES[tensor.kind.name]).reshape(tensor.shape)
        return {"rope_type": "factors", "factor": factor, "factors": divisors.tolist()}
    if model.scaling != "yarn":
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": model.original_length or model.context_length,
    }


def _unsupported(file: GgufFile, model: GgufArchitecture) -> str | None:
    """Whatever is not understood may change the maths, unless it is zero."""
    for key in file.keys(f"{model.name}."):
        if key not in (*model.__struct_encode_fields__, *IGNORED_KEYS) and (
            value := file.get(f"{model.name}.{key}")
        ):
            return f"{model.name}.{key} = {value!r:.40}"
    if model.expert_count and not any("{}" in name for name in model.layer_names):
        return f"experts in the architecture {model.name!r}"
    if not model.causal:
        return "attention that is not causal"
    if model.value_length not in (None, model.head_dim):
        return f"keys {model.head_dim} wide and values {model.value_length} wide"
    if model.rotated not in (None, model.head_dim):
        return f"a rotary embedding on {model.rotated} of a head's {model.head_dim} channels"
    if model.scaling not in ("none", "linear", "yarn"):
        return f"{model.scaling!r} rope scaling"
    if model.gain != 1:
        return f"{model.name}.rope.scaling.attn_factor = {model.gain:g}"
    if (factors := file.tensors.get(ROPE_FACTORS)) and model.scaling == "yarn":
        return f"YaRN on top of {ROPE_FACTORS}"
    if factors and factors.kind.name not in DTYPES:
        return f"{ROPE_FACTORS} in {factors.kind.name}"
    if unknown := file.tensors.keys() - _known_tensors(model):
        return f"the tensor {min(unknown)!r}"
    return None


def _known_tensors(model: GgufArchitecture) -> set[str]:
    inner = [f"{name}.weight" for name in model.layer_names.values()]
    inner += [f"{name}.bias" for name in model.biased]
    layers = (f"blk.{layer}.{name}" for layer in range(model.block_count) for name in inner)
    return {*(f"{name}.weight" for name in model.outer_names.values()), ROPE_FACTORS, *layers}
