"""Turns `--model` into a folder or a GGUF file, fetching from the hub what is not yet on disk."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading
from ..ipc.paths import gguf_parts
from .gguf_choice import DEFAULT_TAGS, choose_gguf, gguf_models
from .hub import Report, fetch_file, list_cached, list_files
from .model_path import CONFIG, find_local_model

TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
OPTIONAL_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOKENIZER_CONFIG,
)

Check = Callable[[Path], None]


def find_model(
    model: str, with_weights: bool, report: Report, check: Check = lambda folder: None
) -> Path:
    """A model that is whole in the hub's cache is found without a network call.

    Before anything large is downloaded, `check` is given the folder with config.json to refuse.
    """
    if path := find_local_model(model):
        return path

    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # we report its failures
    try:
        return _find_on_hub(model, with_weights, report, check)
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated: accept its terms on the Hugging Face hub, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _no_such_model(model) from None
    except StartupError:
        raise
    except Exception as error:  # the kinds of network error differ between the hub's versions
        if ":" not in model and (cached := _find_cached_gguf(model, "")):
            return cached
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and fetching it from the Hugging Face hub failed; "
            f"check the name and the network ({reason})"
        ) from None


def _find_on_hub(model: str, with_weights: bool, report: Report, check: Check) -> Path:
    repo, _, tag = model.partition(":")
    if cached := _find_cached_gguf(repo, tag) if tag else _find_cached(repo, with_weights):
        return cached
    report(Loading(f"looking up {model}"))
    if tag:
        return _download_gguf(repo, tag, list_files(repo), report)
    try:
        return _download(repo, with_weights, report, check)
    except StartupError:  # beside its GGUF files, a repository may have a stub of a config.json
        names = list_files(repo)
        if not gguf_models(names) or any(name.endswith(".safetensors") for name in names):
            raise
    return _download_gguf(repo, "", names, report)


def _find_cached_gguf(repo: str, tag: str) -> Path | None:
    cached = list_cached(repo)
    first = choose_gguf(cached, tag)
    return cached[first] if first and cached.keys() >= set(gguf_parts(first)) else None


def _download_gguf(repo: str, tag: str, names: list[str], report: Report) -> Path:
    # A file's name needs no list of the files, which some mirrors do not give.
    first = choose_gguf([*names, tag], tag)
    if first is None and not names:
        raise _no_such_model(repo)
    if first is None:
        raise StartupError(
            f"{repo} has no GGUF file for {tag or ' or '.join(DEFAULT_TAGS)}; name one as "
            f"{repo}:FILE (it has {', '.join(gguf_models(names)) or 'none'})"
        )
    paths = [_require(repo, name, report) for name in gguf_parts(first)]
    return paths[0]


def _find_cached(model: str, with_weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, CONFIG)
    if config is not None and not isinstance(config, str):  # it is known to have none
        return _find_cached_gguf(model, DEFAULT_TAGS[0])
    # None is "never asked for", which differs from a file that the model is known not to have.
    if not isinstance(config, str) or try_to_load_from_cache(model, TOKENIZER_CONFIG) is None:
        return None
    folder = Path(config).parent
    tokenizer = SENTENCEPIECE if (folder / SENTENCEPIECE).exists() else TOKENIZER
    needed = [tokenizer, *(_weight_files(folder) if with_weights else [])]
    return folder if all((folder / name).exists() for name in needed) else None


def _weight_files(folder: Path) -> list[str]:
    index = folder / WEIGHT_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _download(model: str, with_weights: bool, report: Report, check: Check) -> Path:
    """The files that `_find_cached` looks for come last, so a broken-off download is resumed."""
    fetch = partial(fetch_file, model, report=report)
    if (config := fetch(CONFIG)) is None:
        raise _no_such_model(model)
    check(config.parent)
    for name in OPTIONAL_FILES:
        fetch(name)
    if fetch(TOKENIZER) is None:
        fetch("added_tokens.json")
        if fetch(SENTENCEPIECE) is None and with_weights:
            raise _lacks(model, f"{TOKENIZER} or {SENTENCEPIECE}")
    if with_weights:
        fetch(WEIGHT_INDEX)
        for name in _weight_files(config.parent):
            _require(model, name, report)
    return config.parent


def _require(repo: str, name: str, report: Report) -> Path:
    if (path := fetch_file(repo, name, report)) is None:
        raise _lacks(repo, name)
    return path


def _lacks(repo: str, what: str) -> StartupError:
    return StartupError(f"{repo} cannot be served: it has no {what}")


def _no_such_model(model: str) -> StartupError:
    return StartupError(
        f"{model} is neither a folder nor a model on the Hugging Face hub with a {CONFIG} or "
        "GGUF files; check the name, or set HF_TOKEN if the model is private"
    )
