"""Turns `--model` into a folder, fetching from the Hugging Face hub what is not yet on disk."""

import inspect
import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading
from ..ipc.paths import typed_path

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
Check = Callable[[Path], None]


def find_model(
    model: str, with_weights: bool, report: Report, check: Check = lambda folder: None
) -> Path:
    """A model that is whole in the hub's cache is found without a network call.

    Before anything large is downloaded, `check` is given the folder with config.json to refuse.
    """
    path = typed_path(model)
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
        return _find_cached(model, with_weights) or _download(model, with_weights, report, check)
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated: accept its terms on the Hugging Face hub, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _no_such_model(model) from None
    except StartupError:
        raise
    except Exception as error:  # the kinds of network error differ between the hub's versions
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and fetching it from the Hugging Face hub failed; "
            f"check the name and the network ({reason})"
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


def _download(model: str, with_weights: bool, report: Report, check: Check) -> Path:
    """The files that `_find_cached` looks for come last, so a broken-off download is resumed."""
    fetch = partial(_fetch, model, report=report)

    def require(name: str) -> None:
        if fetch(name) is None:
            raise StartupError(f"{model} cannot be served: it has no {name}")

    report(Loading(f"looking up {model}"))
    if (config := fetch(CONFIG)) is None:
        raise _no_such_model(model)
    check(config.parent)
    for name in OPTIONAL_FILES:
        fetch(name)
    if with_weights:
        require(TOKENIZER)
        fetch(WEIGHT_INDEX)
        for name in _weight_files(config.parent):
            require(name)
    else:
        fetch(TOKENIZER)
    return config.parent


def _fetch(model: str, name: str, report: Report) -> Path | None:
    """None if there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    options = {}
    if "tqdm_class" in inspect.signature(hf_hub_download).parameters:  # version 1.0 draws its own
        options["tqdm_class"] = _progress_bar(name, report)
    try:
        return Path(hf_hub_download(model, name, **options))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # A mirror's 404 does not say what is missing, so the library wraps it as a network fault.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
        raise


def _no_such_model(model: str) -> StartupError:
    return StartupError(
        f"{model} is neither a folder nor a model on the Hugging Face hub with a {CONFIG}; "
        "check the name, or set HF_TOKEN if the model is private"
    )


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
