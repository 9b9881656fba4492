"""Finds the model that `--model` names on this machine."""

from pathlib import Path

from ..ipc.errors import StartupError
from ..ipc.paths import typed_path
from .gguf_choice import gguf_models

CONFIG = "config.json"


def find_local_model(model: str) -> Path | None:
    """A folder or a GGUF file. None if `model` can only be a name on the hub."""
    path = typed_path(model)
    try:
        if path.is_dir():
            return _find_in_folder(path.resolve())
        if path.is_file():
            return path.absolute()  # a link keeps its name, by which the other parts are found
        if path.exists():
            raise StartupError(f"{path} is neither a folder nor a regular file")
    except OSError as error:
        raise StartupError(f"cannot read --model {path}: {error.strerror}") from None
    is_file = model.lower().endswith(".gguf") and ":" not in model
    if is_file or model.startswith(("/", ".", "~")):
        raise StartupError(f"the {'file' if is_file else 'folder'} {model} does not exist")
    return None


def _find_in_folder(folder: Path) -> Path:
    if (folder / CONFIG).is_file():
        return folder
    models = gguf_models(path.name for path in folder.glob("*"))
    if len(models) == 1:
        return folder / models[0]
    if models:
        raise StartupError(f"{folder} holds several models; name one of {', '.join(models)}")
    raise StartupError(f"{folder} is not a model's folder: it has no {CONFIG} and no GGUF file")
