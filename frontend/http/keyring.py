"""The keys that the server accepts now. Past this module an API key exists only as a digest."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import json

OWN_KEY_VARIABLE = "STOKER_API_KEY"
KEY_VARIABLES = (OWN_KEY_VARIABLE, "VLLM_API_KEY", "LLAMA_API_KEY")

Access = Literal["tenant", "operator", "metrics"]


@dataclass(frozen=True)
class Grant:
    """What a key opens."""

    tenant: str  # its id. What is stored is found by this, so it must not change between releases.
    name: str | None = None  # None for a plain key
    access: Access = "tenant"


Grants = Mapping[str, Grant]  # by the digest of the key


class Keyring:
    """A server that starts with keys always has some, and one that starts without never has."""

    def __init__(self, grants: Grants | None = None) -> None:
        self.on_change: list[Callable[[], None]] = []  # called after each reload
        self._grants = grants or {}

    @property
    def has_keys(self) -> bool:
        return bool(self._grants)

    @property
    def tenants(self) -> dict[str, str | None]:
        """The name of every tenant that has a key, by its id. Without keys there is one, ""."""
        grants = self._grants.values() or [Grant("")]
        return {each.tenant: each.name for each in grants if each.access != "metrics"}

    @property
    def names_tenants(self) -> bool:
        return any(each.name and each.access == "tenant" for each in self._grants.values())

    def describe(self) -> str:
        """As in "3 API keys (1 plain, 2 named)"."""
        kinds = Counter(
            each.access if each.access != "tenant" else "named" if each.name else "plain"
            for each in self._grants.values()
        )
        parts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return f"{kinds.total()} API key{'s' * (kinds.total() != 1)} ({parts})"

    def name_of(self, tenant: str) -> str:
        """For the log."""
        name = self.tenants.get(tenant)
        return f"tenant {name!r}" if name else f"the tenant with the id {tenant[:12]}…"

    def find(self, key: str) -> Grant | None:
        """Its time depends only on the key's digest, which tells nothing about any key."""
        return self._grants.get(key_digest(key))

    def replace(self, grants: Grants) -> None:
        if bool(grants) != self.has_keys:
            raise ValueError("a reload can neither open nor close the server")
        self._grants = grants
        for callback in self.on_change:
            callback()


def key_digest(key: str) -> str:
    """It is also the id of a plain key's tenant."""
    return hashlib.sha256(b"stoker key " + key.strip().encode(errors="surrogateescape")).hexdigest()


def digest(*parts: str | None) -> str:
    return hashlib.sha256(json.encode(parts)).hexdigest()
