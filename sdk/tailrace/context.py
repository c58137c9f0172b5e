"""What an agent's own code is given."""

import os
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from tailrace.budget import dollars
from tailrace.errors import ConfigError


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
    _revealed: list[str] = field(default_factory=list, init=False, repr=False)

    def secret(self, name: str) -> str:
        """The tenant's own secret of this name, else the shared one."""
        suffix = name.upper().replace("-", "_")
        own, shared = (
            f"TAILRACE_SECRET_{self.tenant.upper()}__{suffix}",
            f"TAILRACE_SECRET_{suffix}",
        )
        # A double underscore in the name could spell another tenant's variable.
        value = None if "__" in suffix else os.environ.get(own) or os.environ.get(shared)
        if not value:
            raise ConfigError(f"The secret {name!r} is not set. Set {own} or {shared}.")
        self._revealed.append(value)
        return value

    def report_cost(self, usd: str | Decimal) -> None:
        """Charge this, not the tool's whole `cost`, for the call."""
        self.reported_cost = dollars(usd)

    def without_secrets(self, text: str) -> str:
        for value in self._revealed:
            text = text.replace(value, "[REDACTED:secret]")
        return text
