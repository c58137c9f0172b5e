"""What an agent's own code is given."""

import json
import os
import re
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any
from urllib.parse import quote, quote_plus

from tailrace.budget import dollars
from tailrace.errors import ConfigError

# No leading or doubled separator, which could spell another tenant's variable.
_SECRET_NAME = re.compile(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*")

_revealed: dict[str, set[str]] = {}
"""By tenant, for the life of the process: code may keep a secret, and leak it in a later call."""


@dataclass(frozen=True, slots=True)
class Ask:
    """Returned by `authorize`: a person must decide."""

    why: str


@dataclass(slots=True)
class ToolContext[Deps]:
    deps: Deps = field(repr=False)
    tenant: str
    user: str | None
    run_id: str
    deadline: datetime
    """When this call is given up. Pass it on: a receiver must not act on the call after it."""
    context: Any = None
    session: str | None = None
    project: str | None = None
    idempotency_key: str = ""
    """The same for every try of one call and, with `key=`, for every call of one operation."""
    reported_cost: str | None = field(default=None, init=False)

    def secret(self, name: str) -> str:
        """The tenant's own secret of this name, else the shared one."""
        if not _SECRET_NAME.fullmatch(name):
            raise ConfigError(
                f"No secret can be named {name!r}: use letters and digits, joined by one - or _."
            )
        suffix = name.upper().replace("-", "_")
        own, shared = (
            f"TAILRACE_SECRET_{self.tenant.upper()}__{suffix}",
            f"TAILRACE_SECRET_{suffix}",
        )
        value = os.environ.get(own) or os.environ.get(shared)
        if not value:
            raise ConfigError(f"The secret {name!r} is not set. Set {own} or {shared}.")
        _revealed.setdefault(self.tenant, set()).update(_spellings(value))
        return value

    def report_cost(self, usd: str | Decimal) -> None:
        """Charge this, not the tool's whole `cost`, for the call."""
        self.reported_cost = dollars(usd)

    def without_secrets(self, text: str) -> str:
        # Longest first, since one secret may hold another.
        for value in sorted(_revealed.get(self.tenant, ()), key=len, reverse=True):
            text = text.replace(value, "[REDACTED:secret]")
        return text


def _spellings(secret: str) -> set[str]:
    """As it is, and as it appears in JSON, in a `repr` and in a URL."""
    bare = secret.strip() or secret  # One that was read from a file often ends in a newline.
    quoted = json.dumps(bare), json.dumps(bare, ensure_ascii=False), repr(bare)
    in_url = quote(bare, safe="", errors="replace"), quote_plus(bare, errors="replace")
    return {bare, *in_url, *(text[1:-1] for text in quoted)}
