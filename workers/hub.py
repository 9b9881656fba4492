"""The files of a repository on the Hugging Face hub. Its library is imported only if needed."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ipc.lifecycle import Loading

Report = Callable[[Loading], None]


def list_files(repo: str) -> list[str]:
    """Empty if there is no such repository, or the hub is a mirror that lists nothing."""
    from huggingface_hub import HfApi, errors

    try:
        return HfApi().list_repo_files(repo)
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (403, 404):
            return []
        raise


def list_cached(repo: str) -> dict[str, Path]:
    """The files of the main branch that are whole on disk, by name."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    root = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
    if not (branch := root / "refs/main").exists():
        return {}
    folder = root / "snapshots" / branch.read_text().strip()
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def fetch_file(repo: str, name: str, report: Report) -> Path | None:
    """None if there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    options = {}
    if "tqdm_class" in inspect.signature(hf_hub_download).parameters:  # version 1.0 draws its own
        options["tqdm_class"] = _progress_bar(name, report)
    try:
        return Path(hf_hub_download(repo, name, **options))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # A mirror's 404 does not say what is missing, so the library wraps it as a network fault.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
        raise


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
