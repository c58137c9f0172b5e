"""What an agent's own code is given."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Unpack

from tailrace.budget import dollars
from tailrace.errors import ConfigError
from tailrace.scrubber import scrub
from tailrace_schemas.money import to_usd
from tailrace_schemas.standing import RunNamed, Standing

if TYPE_CHECKING:
    from tailrace.approvals import Waiting
    from tailrace.claim import Claim
    from tailrace.config import Settings
    from tailrace.egress import FetchOptions, Response
    from tailrace.memory.of_run import RunMemory
    from tailrace.proxy import ModelAccess

    type Proxying = AbstractAsyncContextManager[ModelAccess]
    from tailrace.recorder import Recorder
    from tailrace.rooms import InRoom


@dataclass(frozen=True, slots=True)
class Ask:
    """Returned by `authorize`: a person must decide."""

    why: str
    _: KW_ONLY
    scope: str | None = None
    """What that person must hold, in place of `approvals:decide`."""
    by_user: bool = False
    """The run's own user may decide too."""
    waiting: "Waiting | None" = None
    """In place of the agent's."""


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
    undone_key: str = field(default="", kw_only=True)
    """In an undo: the idempotency key of the call that it undoes."""
    room: "InRoom | None" = field(default=None, kw_only=True)
    """If the run is a turn in a room."""
    settings: "Settings | None" = field(default=None, repr=False, kw_only=True)
    claim: "Claim | None" = field(default=None, repr=False, kw_only=True)
    """This runner's hold on the run; None outside a run."""
    run_memory: "RunMemory | None" = field(default=None, repr=False, kw_only=True)
    recorder: "Recorder | None" = field(default=None, repr=False, kw_only=True)
    """For the kit's own tools."""
    ask_standing: Callable[[RunNamed], Awaitable[Standing]] | None = field(
        default=None, repr=False, kw_only=True
    )
    is_paid: bool = field(default=False, init=False, repr=False)
    reported_cost: str | None = field(default=None, init=False)
    open_proxy: "Callable[[Sequence[str]], Proxying] | None" = field(
        default=None, init=False, repr=False
    )

    @property
    def memory(self) -> "RunMemory":
        """The memory of the run's own scope."""
        if self.run_memory is None:
            raise ConfigError("ctx.memory needs an agent that declares memory=Memory(...).")
        return self.run_memory

    @property
    def parent_id(self) -> str | None:
        """The run that started this one as its child."""
        return self.recorder.state.accepted.parent if self.recorder else None

    @property
    def spent_usd(self) -> str:
        """What the run has cost so far, with the children that have ended."""
        return to_usd(self.recorder.state.spent if self.recorder else 0)

    async def standing_of(self, run: str) -> Standing | None:
        """Whether a run of this tenant is over. None in library mode. May raise Unavailable."""
        return await self.ask_standing(RunNamed(self.tenant, run)) if self.ask_standing else None

    def secret(self, name: str) -> str:
        """The tenant's own secret of this name, else the shared one."""
        from tailrace.secret_store import read_secret

        return read_secret(self._configured(), self.tenant, name)

    async def fetch(self, url: str, **options: "Unpack[FetchOptions]") -> "Response":
        """Make an HTTP request under the tenant's egress policy."""
        from tailrace.egress import EgressPolicy, fetch

        return await fetch(EgressPolicy.of(self._configured(), self.tenant), url, **options)

    def model_proxy(self, *aliases: str) -> "Proxying":
        """An address and a token with which any client calls these models, as part of this run."""
        if self.open_proxy is None:
            raise ConfigError("ctx.model_proxy works only in a tool's own function, in a run.")
        return self.open_proxy(aliases)

    def report_cost(self, usd: str | Decimal) -> None:
        """Charge this, not the tool's whole `cost`, for the call."""
        if not self.is_paid:
            raise ConfigError("report_cost needs a tool with cost=, the most that a call can cost.")
        self.reported_cost = dollars(usd)

    def without_secrets(self, text: str) -> str:
        return scrub(text, self.tenant)

    def _configured(self) -> "Settings":
        from tailrace.config import Settings

        return self.settings or Settings()
