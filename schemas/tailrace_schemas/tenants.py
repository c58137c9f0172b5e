"""Tenants, as the operator manages them."""

from typing import Literal

from msgspec import Struct

type Source = Literal["file", "api"]
type TenantState = Literal["active", "disabled", "removed"]


class TenantRecord(Struct, frozen=True):
    """What the API has made of a tenant. It overrides the configuration, and is never shown."""

    name: str
    source: Source
    state: TenantState = "active"
    nats_password: str = ""
    """Empty while a configured tenant has the one that it began with."""


class Tenant(Struct, frozen=True):
    name: str
    state: TenantState
    source: Source


class TenantList(Struct, frozen=True):
    tenants: list[Tenant]


class NewTenant(Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class TenantAccess(Struct, frozen=True, omit_defaults=True):
    """Shown this once."""

    name: str
    nats_url: str
    nats_ready: bool
    """Whether the gateway could itself connect with `nats_url`, and was answered."""
    token: str | None = None
    """A new tenant's first API key, which holds every scope."""
