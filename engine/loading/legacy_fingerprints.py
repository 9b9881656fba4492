"""Reproduces how the first release misread some models.

It stored their pins under other fingerprints, which an upgrade needs in order to find them.
"""

import json
from pathlib import Path

from msgspec import convert
from msgspec.structs import replace

from ...hub.files import WEIGHT_INDEX, files_at
from ...ipc.settings import EngineSettings
from ..models.common.config import Fields, ModelConfig
from ..models.common.rope import DEFAULT_THETA, ORIGINAL, Rope
from ..models.gemma3 import Gemma3Config
from ..models.qwen2 import QwenWindows
from ..models.registry import read_fields, text_part
from .checkpoints.safetensors import Safetensors

YARN_KEYS = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}


def misread_weights(settings: EngineSettings) -> Safetensors | None:
    """The files that an index names, or else all safetensors. None if those are the right ones."""
    path = Path(settings.model_path)
    if settings.dummy_weight or path.is_file():
        return None
    folder = Path(settings.stamps[0].origin).parent if settings.stamps else path
    if (index := folder / WEIGHT_INDEX).exists():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    else:
        names = sorted(each.name for each in folder.glob("*.safetensors"))
    return None if names == files_at(path).weights else Safetensors(folder, names)


def misread_config(path: Path, config: ModelConfig) -> ModelConfig:
    """`config` is the right reading of `path`."""
    if path.is_file():
        return _of_gguf(path, config)
    fields = text_part(read_fields(path / "config.json"))
    scaling, parameters = (fields.get(name) or {} for name in ("rope_scaling", "rope_parameters"))
    if isinstance(config, Gemma3Config):
        stated = (parameters.get("full_attention") or {}) | scaling
        local = _llama3_context(
            config.local_rope, parameters.get("sliding_attention") or {}, fields
        )
        return replace(config, rope=_llama3_context(config.rope, stated, fields), local_rope=local)
    rope = _llama3_context(config.rope, scaling or parameters, fields)
    if scaling and not scaling.get("rope_theta") and not fields.get("rope_theta"):
        rope = replace(rope, rope_theta=DEFAULT_THETA)
    if config.model_type == "mistral":
        config = replace(config, attention_bias=bool(fields.get("attention_bias")))
    if config.model_type == "qwen3_moe":
        config = replace(config, windows=convert(fields, QwenWindows).of_layers_from(0))
    return replace(config, rope=rope)


def _llama3_context(rope: Rope, stated: Fields, fields: Fields) -> Rope:
    if rope.rope_type != "llama3" or stated.get(ORIGINAL) or fields.get(ORIGINAL):
        return rope
    return replace(rope, original_max_position_embeddings=8192)


def _of_gguf(path: Path, config: ModelConfig) -> ModelConfig:
    """That release followed keys that llama.cpp ignores."""
    from .checkpoints.gguf.file import GgufFile

    file = GgufFile(path)
    architecture = file.get("general.architecture")
    if architecture == "llama" and (window := file.get("llama.attention.sliding_window")):
        config = replace(config, model_type="mistral", windows=(window,) * config.num_hidden_layers)
    if config.rope.rope_type == "yarn":
        for key, name in YARN_KEYS.items():
            if value := file.get(f"{architecture}.rope.scaling.yarn_{key}"):
                config = replace(config, rope=replace(config.rope, **{name: float(value)}))
    return config
