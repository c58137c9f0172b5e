"""The boundaries of the engine. Library mode and a deployment differ only in what stands here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from tailrace.errors import ModelError, TailraceError
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.conversation import JsonSchema, Message, Reply, ToolSpec, Usage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases
from tailrace_schemas.spending import Charge, Grant, Hold

if TYPE_CHECKING:
    from tailrace.tools import Tool


@dataclass(frozen=True, slots=True)
class ModelRequest:
    tenant: str
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    output_schema: JsonSchema | None = None
    memo: dict[str, Any] = field(default_factory=dict)
    """The model's scratch space. While it is the same dict, `messages` only grows, and nothing
    else changes but `max_output_tokens`."""
    max_output_tokens: int | None = None
    """Lowers the model's cap, and so the bound, for this request."""
    phrases: Phrases = DEFAULT_PHRASES
    """For whatever has to be said in repairing the history."""
    task_at: int | None = None
    """Where the run's own task is among `messages`. None for a request of the kit's own."""


@dataclass(frozen=True, slots=True)
class Capabilities:
    tools: bool = True
    structured_output: bool = True
    """Whether the provider can hold an answer to a schema. It is validated either way."""
    vision: bool = False
    documents: bool = False
    """Whether it reads PDFs."""
    context_window: int | None = None
    """Tokens of input and output together; None if unknown."""
    max_output_tokens: int = 8192


@dataclass(frozen=True, slots=True)
class Completion:
    reply: Reply
    usage: Usage | None
    """None if the provider reported none; the call is then charged at its bound."""
    cost: int
    """Nanodollars."""


class CallFailed(ModelError):
    """One attempt at a model call failed. Only `model_unavailable` is tried again as it is.

    After `context_overflow` a shorter request may succeed.
    """

    def __init__(
        self,
        message: str,
        *,
        code: ErrorCode,
        maybe_billed: bool,
        retry_after: float = 0.0,
        outage: bool = False,
    ) -> None:
        super().__init__(message, code=code)
        self.maybe_billed = maybe_billed
        self.retry_after = retry_after
        self.outage = outage
        """The provider is unreachable, overloaded or limiting our rate. Nothing was billed."""


class ModelCall(Protocol):
    """A request that is ready to send."""

    @property
    def bound(self) -> int:
        """The most that it can cost, in nanodollars."""

    @property
    def likely_cost(self) -> int:
        """Nanodollars for `input_tokens` and the longest reply. It is for planning, not holding."""

    @property
    def input_tokens(self) -> int:
        """An estimate that errs high, for fitting a context window. It is no bound on cost."""

    @property
    def body(self) -> bytes:
        """Exactly what `send` sends, with no credentials. Streaming adds only the flags for it."""

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        """Make exactly one request, or raise CallFailed. The driver times it out and retries.

        With `on_text` the reply is streamed, and each piece of its text (never reasoning) is
        passed on as it arrives. The Completion is the same either way.
        """


class Model(Protocol):
    @property
    def name(self) -> str:
        """The provider's id of the model, as the ledger records it."""

    @property
    def timeout(self) -> float:
        """Seconds allowed for one call."""

    @property
    def provider(self) -> str:
        """Equal for models that share an endpoint, and so its limits and its outages."""

    @property
    def capabilities(self) -> Capabilities: ...

    def prepare(self, request: ModelRequest) -> ModelCall:
        """Raise CallFailed for media that the model cannot take, or whose cost has no bound.

        That is for a user's message that ends the request. Elsewhere a phrase stands for it.
        It does no I/O, but a new image or PDF takes CPU time. Any thread may call it.
        """

    async def aclose(self) -> None: ...


class ToolRegistry(Protocol):
    """An agent's allowlist: a call of any other name is denied."""

    def specs(self) -> Sequence[ToolSpec]: ...

    def get(self, name: str) -> "Tool[..., Any] | None": ...


@dataclass(frozen=True, slots=True)
class Versioned:
    value: bytes
    revision: int


class KeyValueStore(Protocol):
    """Keys are letters, digits, `-`, `_` and `.`. Either call may raise Unavailable."""

    async def get(self, key: str) -> Versioned | None: ...

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        """Write if the key is at `revision` (0: absent). Return the new revision, else None."""


@dataclass(frozen=True, slots=True)
class Entry:
    """Events that were appended together, and their position in the journal."""

    position: int
    events: Sequence[Event[Fact]]


class Fenced(TailraceError):
    """Someone else has written to the run since the position that this writer last saw."""

    code = ErrorCode.CONFLICT


class Journal(Protocol):
    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        """Store one run's events atomically if its journal is still at `after` (0: a new run).

        Return the new position, or raise Fenced. After Unavailable the events may or may not be
        stored, and repeating the same call settles it.
        """

    async def read(self, tenant: str, run: str, after: int = 0) -> list[Entry]:
        """The run's entries past `after`, oldest first."""


class BudgetPolicy(Protocol):
    async def reserve(self, hold: Hold) -> Grant:
        """Idempotent for one hold id. After Unavailable the run waits and asks again."""

    def settle(self, charge: Charge) -> None:
        """Told of each charge once it is journaled."""


class Guardrail(Protocol):
    async def check(self, check: Check) -> Verdict:
        """After Unavailable the run waits and asks again; any other exception blocks."""


class Authority(Protocol):
    async def rights(self, tenant: str, principal: str) -> tuple[str, ...] | None:
        """The scopes that a run's caller holds now; None if revoked. May raise Unavailable."""


class Tracer(Protocol):
    def record(self, event: Event[Fact]) -> None:
        """Told of each event once it is journaled. It must not block."""


class Clock(Protocol):
    def now(self) -> datetime: ...
