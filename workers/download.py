"""Turns `--model` into a folder, fetching from the Hugging Face hub what is not yet on disk."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
OPTIONAL_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOKENIZER_CONFIG,
)

Report = Callable[[Loading], None]


def find_model(model: str, with_weights: bool, report: Report) -> Path:
    """A model that is whole in the hub's cache is found without a network call."""
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise StartupError(f"{path} is not a model's folder: it has no {CONFIG}")
        return path.resolve()
    if path.exists():
        raise StartupError(f"{path} is a file; give the folder that holds {CONFIG} and the weights")
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"the folder {model} does not exist")

    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # we report its failures
    try:
        return _find_cached(model, with_weights) or _download(model, with_weights, report)
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated: accept its terms on the Hugging Face hub, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{model} is neither a folder nor a model on the Hugging Face hub; "
            "check the name, or set HF_TOKEN if the model is private"
        ) from None
    except StartupError:
        raise
    except Exception as error:  # the kinds of network error differ between the hub's versions
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and fetching it from the Hugging Face hub failed: {reason}"
        ) from None


def _find_cached(model: str, with_weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, CONFIG)
    # None is "never asked for", which differs from a file that the model is known not to have.
    if not isinstance(config, str) or try_to_load_from_cache(model, TOKENIZER_CONFIG) is None:
        return None
    folder = Path(config).parent
    needed = [TOKENIZER, *(_weight_files(folder) if with_weights else [])]
    return folder if all((folder / name).exists() for name in needed) else None


def _weight_files(folder: Path) -> list[str]:
    index = folder / WEIGHT_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _download(model: str, with_weights: bool, report: Report) -> Path:
    """The files that `_find_cached` looks for come last, so a broken-off download is resumed."""
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str, required: bool) -> Path:
        try:
            return Path(hf_hub_download(model, name, tqdm_class=_progress_bar(name, report)))
        except errors.RemoteEntryNotFoundError:
            if required:
                raise StartupError(f"{model} cannot be served: it has no {name}") from None
            return Path(name)

    report(Loading(f"looking up {model}"))
    folder = fetch(CONFIG, required=True).parent
    for name in OPTIONAL_FILES:
        fetch(name, required=False)
    fetch(TOKENIZER, required=with_weights)
    if with_weights:
        fetch(WEIGHT_INDEX, required=False)
        for name in _weight_files(folder):
            fetch(name, required=True)
    return folder


def _progress_bar(name: str, report: Report) -> Any:
    """A class for the hub to draw its progress with, which reports it instead."""
    from huggingface_hub.utils.tqdm import tqdm

    done = 0  # the hub may draw several bars for a file; the one that is furthest counts

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            self.n += n or 0
            done = max(done, int(self.n))
            report(Loading(f"downloading {name}", done, max(done, int(self.total or 0))))

    return Bar
