"""Error codes. Each has one HTTP status, used when it is reported as a problem."""

from enum import StrEnum
from typing import Self

from msgspec import Struct


class ErrorCode(StrEnum):
    http_status: int
    meaning: str

    def __new__(cls, code: str, http_status: int = 500, meaning: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.http_status = http_status
        member.meaning = meaning
        return member

    INVALID_EVENT = "invalid_event", 400, "The message is not a valid CloudEvent."
    INVALID_TASK = "invalid_task", 422, "The event is valid, but is not a well-formed task."
    INVALID_INPUT = "invalid_input", 422, "The input does not fit the agent's schema."
    INVALID_REQUEST = "invalid_request", 400, "A parameter or the body of the request is wrong."
    UNKNOWN_AGENT = "unknown_agent", 404, "This tenant can use no agent of that name."
    TOO_LARGE = "too_large", 413, "A limit of size or nesting was passed."
    CONFLICT = "conflict", 409, "The request contradicts what is already recorded."
    NOT_FOUND = "not_found", 404, "This tenant has no such thing."
    UNAUTHENTICATED = "unauthenticated", 401, "The credential is missing or unknown."
    FORBIDDEN = "forbidden", 403, "The credential may not do this."
    RATE_LIMITED = "rate_limited", 429, "The tenant is over its rate or its queue limit."
    UNAVAILABLE = "unavailable", 503, "A service or store did not answer, or is full."

    BUDGET_EXCEEDED = "budget_exceeded", 402, "The next call could pass a budget."
    GUARD_BLOCKED = "guard_blocked", 422, "A guard blocked the input or the output."
    STEP_LIMIT = "step_limit", 500, "The run reached its cap on model calls."
    DEPTH_LIMIT = "depth_limit", 500, "A tree of runs reached its cap on depth."
    CHILD_FAILED = "child_failed", 502, "A child run that its parent cannot do without failed."
    INVALID_OUTPUT = "invalid_output", 502, "The answer did not fit the schema after repair."
    OUTPUT_TRUNCATED = "output_truncated", 502, "The model hit its output limit."
    MODEL_REFUSED = "model_refused", 502, "The model declined to answer."
    MODEL_REJECTED = "model_rejected", 502, "The provider rejected the request or the key."
    MODEL_QUOTA = "model_quota", 502, "The provider account is out of credit or quota."
    CONTEXT_OVERFLOW = "context_overflow", 502, "The prompt does not fit the model's window."
    MODEL_UNAVAILABLE = "model_unavailable", 503, "The provider failed on every attempt."
    OUTCOME_UNKNOWN = "outcome_unknown", 500, "A write may or may not have happened."
    DEADLINE_EXCEEDED = "deadline_exceeded", 504, "The run passed its deadline."
    RUNNER_CRASHED = "runner_crashed", 500, "The run kept killing its runner."
    AGENT_ERROR = "agent_error", 500, "The agent's own code raised outside a tool."
    CANCELLED = "cancelled", 409, "The run was cancelled."
    FAILED_BY_OPERATOR = "failed_by_operator", 409, "A person failed the run."
    MISCONFIGURED = "misconfigured", 500, "The configuration or an agent's definition is wrong."
    INTERNAL = "internal", 500, "A fault in Tailrace."


class ErrorInfo(Struct, frozen=True):
    code: ErrorCode
    message: str


class Problem(Struct, frozen=True):
    """An RFC 9457 problem, with the error code as an extension."""

    type: str
    title: str
    status: int
    detail: str
    code: ErrorCode


class Invalid(ValueError):
    """Raised by this package's parsers; the message names the cause."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.info = ErrorInfo(code, message)
