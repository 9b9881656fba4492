"""Opens a model, whether it is a folder of safetensors or a GGUF file."""

from pathlib import Path

from ....ipc.settings import EngineSettings
from ...models.common.config import ModelConfig
from ...models.registry import config_from, read_config
from .checkpoint import Checkpoint
from .declared import declared_formats
from .random_weights import RandomWeights
from .safetensors import Safetensors

# The GGUF modules are imported late: their library takes a tenth of a second.


def config_at(path: Path) -> ModelConfig:
    if not path.is_file():
        return read_config(path)
    from .gguf.config import config_fields
    from .gguf.file import GgufFile

    return config_from(config_fields(GgufFile(path)), str(path))


def served_config(settings: EngineSettings) -> ModelConfig:
    return config_at(Path(settings.model_path)).for_context(settings.max_seq_len_override)


def open_checkpoint(settings: EngineSettings) -> Checkpoint:
    path = Path(settings.model_path)
    if settings.dummy_weight:
        return RandomWeights(declared_formats(config_at(path)))
    if not path.is_file():
        return Safetensors(path)
    from .gguf.checkpoint import GgufCheckpoint
    from .gguf.file import GgufFile

    return GgufCheckpoint(GgufFile(path))
