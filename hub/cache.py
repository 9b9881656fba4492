"""What the Hugging Face cache can tell about a repository, with no network call."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from msgspec import DecodeError, Struct, json

from .files import CONFIG, OLDER_DOCUMENTS


class NotCachedError(Exception):
    """The repository has, or may have, a file that the cache lacks."""


class Listing(Struct):
    """Which files a commit has, as the hub answered.

    The library caches that a file is absent only if the 404 names the commit, and a mirror's does
    not. Without this record, every start would ask the mirror again for each optional file.
    """

    listed: list[str] = []  # all its files; empty if the hub gave no list
    absent: list[str] = []

    @staticmethod
    def load(repo: str, commit: str) -> "Listing":
        with suppress(OSError, DecodeError):
            return json.decode(_listing_path(repo, commit).read_bytes(), type=Listing)
        with suppress(errors.CachedRepoTreeNotFoundError):  # which `hf download` leaves
            return Listing([file.path for file in hub.get_cached_repo_tree(repo, revision=commit)])
        return Listing()

    def save(self, repo: str, commit: str) -> None:
        with suppress(OSError):  # then the next start asks again
            _listing_path(repo, commit).write_bytes(json.encode(self))


class CachedRepo:
    """A `ModelSource` that raises `NotCachedError` where only the hub knows the answer."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self._repo = repo
        self._folder = _snapshot(repo, revision)
        self.commit = self._folder.name
        self._listing = Listing.load(repo, self.commit)

    def __str__(self) -> str:
        return self._repo

    @cached_property
    def names(self) -> list[str]:
        return self._listing.listed or self._on_disk()

    def get(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self._repo, name, revision=self.commit)
        if isinstance(found, str):
            return Path(found)
        listed = self._listing.listed
        if found is not None or name in self._listing.absent or (listed and name not in listed):
            return None
        raise NotCachedError(name)

    def _on_disk(self) -> list[str]:
        paths = filter(Path.is_file, self._folder.rglob("*"))
        return [str(path.relative_to(self._folder)) for path in paths]


class OfflineRepo(CachedRepo):
    """For when the hub cannot be asked. Like transformers, it takes unknown files to be absent."""

    @cached_property
    def names(self) -> list[str]:
        return self._on_disk()

    def get(self, name: str) -> Path | None:
        try:
            return super().get(name)
        except NotCachedError:
            if name in self._listing.listed and name not in OLDER_DOCUMENTS:
                raise
            return None


def _snapshot(repo: str, revision: str | None) -> Path:
    # This way saves importing `snapshot_download`, which takes 0.1 s of every start.
    if isinstance(config := hub.try_to_load_from_cache(repo, CONFIG, revision=revision), str):
        return Path(config).parent
    try:
        return Path(
            hub.snapshot_download(
                repo, revision=revision, ignore_patterns="*", local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        raise NotCachedError(repo) from None


def _listing_path(repo: str, commit: str) -> Path:
    assets = constants.HF_ASSETS_CACHE
    return hub.cached_assets_path("stoker", repo, "contents", assets_dir=assets) / f"{commit}.json"
