"""The API's scopes and roles, and its keys, tokens and audit log."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.scopes import ANY
from tailrace_schemas.task import Label, is_label

# One star, and only at the end: `a**` would cover `a*`, and so could be traded for it.
SCOPE = re.compile(r"[!-)+-~]{1,100}\*?|\*")
ROLE = names.AGENT
KEY_ID = re.compile(r"key_[0-9a-f]{16}")

_USER = (
    "agents:read",
    "runs:submit",
    "runs:read",
    "runs:cancel",
    "usage:read",
    "approvals:read",
    "approvals:answer",
    "rooms:read",
    "rooms:write",
)
_OBSERVER = (
    "agents:read",
    "runs:read",
    "usage:read",
    "budgets:read",
    "consumers:read",
    "deliveries:read",
    "policy:read",
    "rooms:read",
    "approvals:read",
    "schedules:read",
)
BUILT_IN_ROLES: Mapping[str, tuple[str, ...]] = {
    "user": (*_USER, "memory:read", "memory:write", "schedules:read"),
    "observer": _OBSERVER,
    "approver": (*_OBSERVER, "runs:resolve", "approvals:decide"),
    "product": (
        *_USER,
        "runs:continue",
        "runs:fork",
        "budgets:read",
        "consumers:*",
        "deliveries:*",
        "collections:*",
        "memory:*",
        "vocabulary:*",
        "schedules:*",
        "rooms:create",
        "users:erase",
        "guard:scan",
        "tokens:mint",
    ),
    "admin": (ANY,),
}

type Names = Annotated[tuple[str, ...], Meta(max_length=64)]


def granted(
    roles: Iterable[str], scopes: Iterable[str], known: Mapping[str, tuple[str, ...]]
) -> tuple[str, ...]:
    """The scopes, with those of the roles. A role that is not known grants nothing."""
    return tuple(dict.fromkeys([*(s for role in roles for s in known.get(role, ())), *scopes]))


def _require_shapes(scopes: Iterable[str], *labels: str | None) -> None:
    for scope in scopes:
        if not SCOPE.fullmatch(scope):
            raise Invalid(
                ErrorCode.INVALID_REQUEST,
                f"{scope[:120]!r} is not a scope: up to 100 ASCII characters with no space, "
                "and a * only at the end",
            )
    # In Python, the `$` of the type's pattern lets a final newline through.
    if not all(label is None or is_label(label) for label in labels):
        raise Invalid(ErrorCode.INVALID_REQUEST, "a name cannot end with a line break")


class NewKey(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Label
    roles: Names = ()
    scopes: Names = ()
    user: Annotated[Label | None, Meta(description="The key acts for this user alone.")] = None
    expires_in: Annotated[float, Meta(gt=0, le=1e9, description="Seconds.")] | None = None

    def __post_init__(self) -> None:
        _require_shapes(self.scopes, self.name, self.user)


class Key(Struct, frozen=True):
    id: str
    name: str
    roles: tuple[str, ...]
    scopes: tuple[str, ...]
    """All that it holds now, with its roles' scopes."""
    user: str | None
    created_at: datetime
    created_by: str
    expires_at: datetime | None
    revoked_at: datetime | None


class CreatedKey(Key, frozen=True):
    token: str
    """Shown this once. Only its hash is kept."""


class KeyList(Struct, frozen=True):
    keys: list[Key]
    next: str | None
    """Pass as `after` for the next page."""


class NewToken(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """With neither roles nor scopes, it gets as much of the role `user` as its maker holds."""

    user: Label
    roles: Names = ()
    scopes: Names = ()
    agents: Annotated[Names | None, Meta(description="It may start only these agents.")] = None
    expires_in: Annotated[float, Meta(ge=1, le=1e9, description="Seconds.")] | None = None

    def __post_init__(self) -> None:
        _require_shapes(self.scopes, self.user)


class Token(Struct, frozen=True):
    token: str
    user: str
    scopes: tuple[str, ...]
    agents: tuple[str, ...] | None
    expires_at: datetime


class Identity(Struct, frozen=True):
    """What the gateway makes of a credential."""

    tenant: str | None
    principal: str
    user: str | None
    scopes: tuple[str, ...]
    agents: tuple[str, ...] | None
    expires_at: datetime | None


class AuditEntry(Struct, frozen=True):
    id: str
    time: datetime
    tenant: str | None
    principal: str
    person: str | None
    """The credential's user, or else its issuer's subject."""
    act: str
    details: dict[str, Any]
    outcome: str = "unknown"
    """`ok`, an error's code, or `unknown` if the act began and its end was not recorded."""
    times: int = 1
    """Mints and refusals are counted, not listed one by one."""


class AuditLog(Struct, frozen=True):
    entries: list[AuditEntry]
    next: str | None
    """Pass as `after` for the next page."""


class RightsQuery(Struct, frozen=True):
    tenant: str
    principal: str


class Rights(Struct, frozen=True):
    scopes: tuple[str, ...] | None
    """None once the principal is revoked."""
