"""Opens a model, whether it is a folder of safetensors or a GGUF file."""

from pathlib import Path

from ....ipc.settings import EngineSettings
from ...models.common.config import ModelConfig
from ...models.registry import config_from, read_config
from .checkpoint import Checkpoint
from .quantized.checkpoint import QuantizedSafetensors
from .quantized.methods import quantization_in
from .quantized.random_weights import QuantizedRandomWeights
from .random_weights import RandomWeights
from .safetensors import Safetensors

# The GGUF modules are imported late: their library takes a tenth of a second.


def config_at(path: Path) -> ModelConfig:
    if not path.is_file():
        config = read_config(path)
        quantization_in(path)  # refuses what cannot be read
        return config
    from .gguf.config import config_fields
    from .gguf.file import GgufFile

    return config_from(config_fields(GgufFile(path)), str(path))


def served_config(settings: EngineSettings) -> ModelConfig:
    return config_at(Path(settings.model_path)).for_context(settings.max_seq_len_override)


def declared_checkpoint(path: Path) -> Checkpoint:
    """Random weights in the forms that a folder's config declares."""
    quantization = quantization_in(path) if path.is_dir() else None
    if quantization is None:
        return RandomWeights()
    return QuantizedRandomWeights(read_config(path), quantization)


def open_checkpoint(settings: EngineSettings) -> Checkpoint:
    path = Path(settings.model_path)
    if settings.dummy_weight:
        return declared_checkpoint(path)
    if not path.is_file():
        if quantization := quantization_in(path):
            return QuantizedSafetensors(path, read_config(path), quantization)
        return Safetensors(path)
    from .gguf.checkpoint import GgufCheckpoint
    from .gguf.file import GgufFile

    return GgufCheckpoint(GgufFile(path))
