"""A repository on the Hugging Face hub, whose library downloads each file into its cache."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from ..ipc.lifecycle import Loading
from .cache import Listing

SECONDS_TO_LIST = 10
NO_LIST = (401, 403, 404, 405, 501)  # the statuses of mirrors that cannot list a repository


class RemoteRepo:
    """A `ModelSource` that downloads each file when it is asked for."""

    def __init__(self, repo: str, revision: str | None, report: Callable[[Loading], None]) -> None:
        self._repo = repo
        self._revision = revision
        self._report = report
        self._listed: dict[str | None, list[str]] = {}  # by commit
        self._commit: str | None = None
        self.absent: list[str] = []
        self.last_asked = ""

    def __str__(self) -> str:
        return self._repo

    @cached_property
    def names(self) -> list[str]:
        try:
            info = hub.HfApi().model_info(
                self._repo, revision=self._revision, timeout=SECONDS_TO_LIST
            )
        except errors.HfHubHTTPError as error:
            if error.response.status_code in NO_LIST:
                return []
            raise
        self._listed[info.sha] = [file.rfilename for file in info.siblings or []]
        return self._listed[info.sha]

    def get(self, name: str) -> Path | None:
        self.last_asked = name
        if name in self.absent or (path := self._download(name)) is None:
            self.absent.append(name)
            return None
        commit = path.parents[len(PurePath(name).parts) - 1].name
        if self._commit not in (None, commit):
            raise OSError("it got a new commit during the download")
        self._commit = commit
        return path

    def save_listing(self) -> None:
        """Records what the hub answered, so that `CachedRepo` can give the same answers."""
        if commit := self._commit or next(iter(self._listed), None):
            Listing(self._listed.get(commit, []), self.absent).save(self._repo, commit)

    def _download(self, name: str) -> Path | None:
        bar = _progress_bar(name, self._report)
        try:
            return Path(
                hub.hf_hub_download(self._repo, name, revision=self._revision, tqdm_class=bar)
            )
        except errors.RevisionNotFoundError:
            raise
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            # A mirror's 404 does not say what is missing, so the library takes it for a fault.
            for cause in (error, error.__cause__):
                if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                    return None
            raise


def _progress_bar(name: str, report: Callable[[Loading], None]) -> Any:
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
