"""Whose shares a sequence, a page or a block counts against."""

from typing import NamedTuple


class Owner(NamedTuple):
    """Tenants divide a resource, and a tenant's users divide its part."""

    tenant: str = ""
    user: str = ""
