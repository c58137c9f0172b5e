"""Every error that Tailrace raises, grouped by what the caller does next.

TailraceError
├── ConfigError             fix the configuration or the agent's definition
├── RequestError            fix the request; sending it again will not help
│   ├── InvalidInput
│   ├── NotFound
│   ├── Conflict
│   └── AccessDenied
├── Unavailable             try again later
│   ├── RateLimited
│   └── StillRunning
├── RunError                the run ended without an answer; `effects` says what it did
│   ├── BudgetExceeded
│   ├── GuardBlocked
│   ├── InvalidOutput
│   ├── LimitReached
│   ├── ModelError
│   ├── OutcomeUnknown
│   └── RunCancelled
└── ToolError               raised by a tool, to assert that nothing happened
    ├── ToolFailed
    └── ToolRetry
"""

from typing import TYPE_CHECKING

from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import RunResult, SideEffect

if TYPE_CHECKING:
    from tailrace_schemas.api import RunPending


class TailraceError(Exception):
    code = ErrorCode.INTERNAL

    def __init__(self, message: str, *, code: ErrorCode | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(self.code, self.message)


class ConfigError(TailraceError):
    code = ErrorCode.MISCONFIGURED


class RequestError(TailraceError):
    code = ErrorCode.INVALID_REQUEST


class InvalidInput(RequestError):
    code = ErrorCode.INVALID_INPUT


class NotFound(RequestError):
    code = ErrorCode.NOT_FOUND


class Conflict(RequestError):
    code = ErrorCode.CONFLICT


class AccessDenied(RequestError):
    code = ErrorCode.FORBIDDEN


class Unavailable(TailraceError):
    code = ErrorCode.UNAVAILABLE
    retry_after: float = 1.0
    """Seconds."""


class RateLimited(Unavailable):
    code = ErrorCode.RATE_LIMITED


class StillRunning(Unavailable):
    """The wait for a result timed out. The run goes on, and can be awaited again."""

    def __init__(self, pending: "RunPending") -> None:
        super().__init__(
            f"Run {pending.run_id} is still {pending.status}. {pending.reason}".strip()
        )
        self.pending = pending


class RunError(TailraceError):
    code = ErrorCode.AGENT_ERROR
    result: RunResult | None = None
    """None if the run never began."""

    @property
    def effects(self) -> tuple[SideEffect, ...]:
        """The writes that the run made, or may have made, before it ended."""
        return self.result.effects if self.result else ()


class BudgetExceeded(RunError):
    code = ErrorCode.BUDGET_EXCEEDED


class GuardBlocked(RunError):
    code = ErrorCode.GUARD_BLOCKED


class InvalidOutput(RunError):
    code = ErrorCode.INVALID_OUTPUT


class LimitReached(RunError):
    code = ErrorCode.STEP_LIMIT


class ModelError(RunError):
    code = ErrorCode.MODEL_UNAVAILABLE


class OutcomeUnknown(RunError):
    code = ErrorCode.OUTCOME_UNKNOWN


class RunCancelled(RunError):
    code = ErrorCode.CANCELLED


class ToolError(TailraceError):
    code = ErrorCode.AGENT_ERROR


class ToolFailed(ToolError):
    """Nothing happened, and the model is told why."""


class ToolRetry(ToolError):
    """Nothing happened, and the call is worth trying again, no sooner than `after` seconds."""

    def __init__(self, message: str = "", *, after: float = 0.0) -> None:
        super().__init__(message)
        self.after = after


_CLASSES: dict[ErrorCode, type[TailraceError]] = {
    ErrorCode.INVALID_EVENT: RequestError,
    ErrorCode.INVALID_TASK: RequestError,
    ErrorCode.INVALID_REQUEST: RequestError,
    ErrorCode.TOO_LARGE: RequestError,
    ErrorCode.INVALID_INPUT: InvalidInput,
    ErrorCode.UNKNOWN_AGENT: NotFound,
    ErrorCode.NOT_FOUND: NotFound,
    ErrorCode.CONFLICT: Conflict,
    ErrorCode.UNAUTHENTICATED: AccessDenied,
    ErrorCode.FORBIDDEN: AccessDenied,
    ErrorCode.RATE_LIMITED: RateLimited,
    ErrorCode.UNAVAILABLE: Unavailable,
    ErrorCode.BUDGET_EXCEEDED: BudgetExceeded,
    ErrorCode.GUARD_BLOCKED: GuardBlocked,
    ErrorCode.STEP_LIMIT: LimitReached,
    ErrorCode.DEPTH_LIMIT: LimitReached,
    ErrorCode.CHILD_FAILED: RunError,
    ErrorCode.DEADLINE_EXCEEDED: LimitReached,
    ErrorCode.INVALID_OUTPUT: InvalidOutput,
    ErrorCode.OUTPUT_TRUNCATED: InvalidOutput,
    ErrorCode.MODEL_REFUSED: ModelError,
    ErrorCode.MODEL_REJECTED: ModelError,
    ErrorCode.MODEL_QUOTA: ModelError,
    ErrorCode.CONTEXT_OVERFLOW: ModelError,
    ErrorCode.MODEL_UNAVAILABLE: ModelError,
    ErrorCode.OUTCOME_UNKNOWN: OutcomeUnknown,
    ErrorCode.CANCELLED: RunCancelled,
    ErrorCode.RUNNER_CRASHED: RunError,
    ErrorCode.AGENT_ERROR: RunError,
    ErrorCode.FAILED_BY_OPERATOR: RunError,
    ErrorCode.MISCONFIGURED: ConfigError,
    ErrorCode.INTERNAL: TailraceError,
}


def error_from(info: ErrorInfo, result: RunResult | None = None) -> TailraceError:
    """The exception for an error that came over the wire, or in a run's result."""
    kind = _CLASSES[info.code]
    if result is not None and not issubclass(kind, RunError | InvalidInput):
        kind = RunError  # The run may have had effects, which only a RunError carries.
    error = kind(info.message, code=info.code)
    if isinstance(error, RunError):
        error.result = result
    return error
