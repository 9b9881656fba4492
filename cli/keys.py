"""Reads API keys from flags, variables and files. No error message repeats one."""

import argparse
import logging
import os
import re
import tomllib
from collections.abc import Iterator

from msgspec import Struct, ValidationError, convert

from ..frontend.http.keyring import (
    KEY_VARIABLES,
    OWN_KEY_VARIABLE,
    Access,
    Grant,
    Grants,
    digest,
    key_digest,
)
from ..ipc.errors import StartupError
from ..ipc.files import user_path
from .files import read_text

_COMMENT = re.compile(r"(^|\s)#.*")
_KEY = re.compile(r"""(?:(?!["',;])[!-~])+""")
_KEY_RULE = "a key is ASCII text without spaces, quotes, commas or semicolons"
_NAME = re.compile(r"\w[\w.@ -]{0,63}")

_LABEL = r"(?i:(x-)?(api[-_]?)?(key|token)s?|api[-_]?secret)|[A-Z_]+_(KEY|TOKEN)S?"
# Lines that pass the rule, but that anyone could guess or that no client would send.
_NOT_KEYS = {
    "has no letter or digit": r"[\W_]+",
    "is a heading or a comment": rf"{_LABEL}|\[.*\]|.*:|(//|```).*",
    "has a name ahead of the key": rf"({_LABEL})[=:].*|[A-Za-z_][\w.-]*=[^=].*",
    "is a placeholder": r"<.*>|\{.*\}|\$\{.*\}|\$[A-Z_]+|%\w+%|.*(\.\.\.|\*\*\*).*",
    "is a number that a spreadsheet has rounded": r"\d\.\d+E\+\d+",
}

log = logging.getLogger(__name__)

Entry = tuple[str, Grant, str]  # a key, what it opens, and where it was found


class _Tenant(Struct, forbid_unknown_fields=True):
    keys: list[str]
    inherits: str | None = None  # the plain key whose cache, pins and slots it takes over


class _TenantsFile(Struct, forbid_unknown_fields=True):
    tenants: dict[str, _Tenant] = {}
    operator_keys: list[str] = []
    metrics_keys: list[str] = []


def read_keys(flags: argparse.Namespace) -> Grants:
    """A flag or file without a key is refused, since it could leave the server open."""
    named = [] if flags.tenants_file is None else _read_tenants(flags.tenants_file)
    heirs = {grant.tenant: grant for _, grant, _ in named}
    plain = [
        (key, heirs.get(id := key_digest(key), Grant(id)), place)
        for key, place in _read_plain_keys(flags)
    ]
    grants: dict[str, Grant] = {}
    places: dict[str, str] = {}
    for key, grant, place in plain + named:
        id = key_digest(key)
        if grants.setdefault(id, grant) != grant:
            raise StartupError(
                f"{places[id]} and {place} have the same key; a key has one owner, and a tenant "
                "takes over a plain key with `inherits`"
            )
        places.setdefault(id, place)
    if grants and all(grant.access == "metrics" for grant in grants.values()):
        raise StartupError("there are only metrics_keys, so nobody could use the model")
    return grants


def _read_plain_keys(flags: argparse.Namespace) -> Iterator[tuple[str, str]]:
    lists = [(value, "--api-key") for value in flags.api_key]
    for name in KEY_VARIABLES:
        if os.environ.get(name) or (name == OWN_KEY_VARIABLE and name in os.environ):
            lists.append((os.environ[name], name))
        elif name in os.environ:  # which means no key to the servers that these come from
            log.warning("WARNING: %s is empty, and is ignored", name)
    for value, place in lists:
        for key in map(str.strip, value.split(",")):
            if not _KEY.fullmatch(key):
                raise StartupError(f"a key in {place} is empty or not valid: {_KEY_RULE}")
            yield key, place
    for name in flags.api_key_file:
        yield from _read_list(name)


def _read_list(name: str) -> list[tuple[str, str]]:
    found = []
    for number, line in enumerate(_read_secret("--api-key-file", name).split("\n"), 1):
        if key := _COMMENT.sub("", line).strip():
            place = f"line {number} of --api-key-file {name}"
            if problem := _find_problem(key):
                raise StartupError(
                    f"{place} is no key: {problem}. Put one bare key on each line; "
                    "tenants with names go in --tenants-file"
                )
            found.append((key, place))
    if not found:
        raise StartupError(f"--api-key-file {name} has no key")
    return found


def _read_tenants(name: str) -> list[Entry]:
    source = f"--tenants-file {name}"
    file = _parse_tenants(_read_secret("--tenants-file", name), source)
    roles: dict[Access, list[str]] = {"operator": file.operator_keys, "metrics": file.metrics_keys}
    lists = [
        (keys, Grant(digest(role), role, role), f"{role}_keys") for role, keys in roles.items()
    ]
    secrets = {key for keys in roles.values() for key in keys}
    secrets.update(
        key for each in file.tenants.values() for key in [*each.keys, each.inherits or ""]
    )
    owners: dict[str, str] = {}
    for number, (tenant, fields) in enumerate(file.tenants.items(), 1):
        if tenant in secrets or not _NAME.fullmatch(tenant):
            raise StartupError(
                f"tenant {number} of {source} needs a name that is no key, of up to 64 letters, "
                "digits, spaces and . _ - @"
            )
        if tenant == "operator":
            raise StartupError(
                f"{source} names a tenant 'operator', which is the operator_keys' own"
            )
        if fields.inherits is not None and not _KEY.fullmatch(fields.inherits):
            raise StartupError(f"what {tenant!r} inherits in {source} is no key: {_KEY_RULE}")
        id = key_digest(fields.inherits) if fields.inherits else digest("tenant", tenant)
        if owners.setdefault(id, tenant) != tenant:
            raise StartupError(f"{owners[id]!r} and {tenant!r} inherit the same key in {source}")
        lists.append((fields.keys, Grant(id, tenant), f"tenant {tenant!r}"))
    entries = []
    for keys, grant, owner in lists:
        for number, key in enumerate(keys, 1):
            if problem := _find_problem(key):
                raise StartupError(f"key {number} of {owner} in {source} is no key: {problem}")
            entries.append((key, grant, f"{owner} in {source}"))
    if not entries:
        raise StartupError(f"{source} has no key")
    return entries


def _parse_tenants(text: str, source: str) -> _TenantsFile:
    """The libraries' messages may quote the file, so only their places are passed on."""
    try:
        return convert(tomllib.loads(text), _TenantsFile)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"(at line \d+, column \d+)\)$", str(error))
        problem = f"is not valid TOML {place[1] if place else 'at its end'}"
    except ValidationError as error:
        place = re.search(r" - at `\$\.([a-z_.\[\]\d]+)`$", str(error))
        problem = f"has a wrong, missing or unknown field {f'at {place[1]}' if place else 'on top'}"
    raise StartupError(
        f'{source} {problem}; it takes operator_keys = ["…"], metrics_keys = ["…"], and then '
        'tables [tenants.NAME] with keys = ["…"] and perhaps inherits = "…"'
    )


def _read_secret(flag: str, name: str) -> str:
    if not (re.search(r"[/\\.]", name) or os.path.lexists(user_path(name))):  # it may be a key
        raise StartupError(f"cannot read {flag}: there is no such file; a key goes in --api-key")
    return read_text(flag, name)


def _find_problem(key: str) -> str | None:
    if not _KEY.fullmatch(key):
        return _KEY_RULE
    return next((f"it {why}" for why, form in _NOT_KEYS.items() if re.fullmatch(form, key)), None)
