"""Calling a tool for an agent that is not ours: a run's checks and words, with no journal."""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict

import pydantic_core

from tailrace.config import Settings
from tailrace.context import Ask, ToolContext
from tailrace.delegates import AgentRef, Delegate
from tailrace.driver.attempt import text_of
from tailrace.driver.containment import contained
from tailrace.errors import ConfigError, OutcomeUnknown, ToolFailed, ToolRetry
from tailrace.library import DEFAULT_TENANT, settings_here
from tailrace.logs import redacted
from tailrace.media import Attachment
from tailrace.portable.contracts import FailureCode, as_tool
from tailrace.residents import residents_here
from tailrace.secret_store import hide_configured
from tailrace.shapes import Misfit
from tailrace.text import encodable
from tailrace.tools import Tool
from tailrace_schemas import names, scopes
from tailrace_schemas.phrases import DEFAULT_PHRASES as PHRASES

log = logging.getLogger("tailrace.tools")


class BorrowerOptions(TypedDict, total=False):
    deps: Any
    tenant: str
    user: str | None
    scopes: Sequence[str]
    settings: Settings


@dataclass(frozen=True, slots=True)
class Borrower:
    """On whose behalf a call is made. It becomes the tool's `ctx`."""

    deps: Any = None
    tenant: str = DEFAULT_TENANT
    user: str | None = None
    scopes: Sequence[str] = (scopes.ANY,)
    run_id: str = ""
    idempotency_key: str = ""
    deadline: datetime | None = None
    settings: Settings | None = None


@dataclass(frozen=True, slots=True)
class Returned:
    text: str
    """As a run's model would read it."""
    value: Any
    """The same as JSON, or else as text."""
    attachments: tuple[Attachment, ...]


class Failure(Exception):
    def __init__(self, code: FailureCode, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.retry_after = code, message, retry_after

    def in_doubt(self, tool: Tool[..., Any]) -> OutcomeUnknown:
        return OutcomeUnknown(f"{tool.name} may or may not have happened. {self.message}")


def lendable(given: Callable[..., Any]) -> Tool[..., Any]:
    if isinstance(given, AgentRef | Delegate):
        raise ConfigError(f"{given.name} is an agent, which only a run can start.")
    tool = as_tool(given)
    if tool.is_question:
        raise ConfigError(f"{tool.name} waits for a person, which only a run can do.")
    if tool.extract is not None:
        raise ConfigError(f"{tool.name} quarantines its results, which only a run can do.")
    if tool.opinions_of:
        raise ConfigError(f"{tool.name} starts child runs, which only a run can do.")
    return tool


async def call_for(borrower: Borrower, tool: Tool[..., Any], given: Mapping[str, Any]) -> Returned:
    """One try, or raise Failure. Whether to try again is the borrower's decision."""
    context = _context(borrower, tool)
    try:
        arguments = tool.parse_arguments(pydantic_core.to_json(given).decode())
        if tool.key is not None:
            if (key := tool.key.call_now(context, arguments)) in (None, ""):
                raise ValueError("the key function returned nothing")
            context.idempotency_key = names.digest(context.tenant, tool.name, str(key))
    except Misfit as misfit:
        raise Failure("invalid", PHRASES.invalid_arguments.format(problems=misfit)) from None
    except Exception as error:
        raise Failure("failed", _raised(tool, error)) from error
    await _require_permission(borrower, tool, context, arguments)

    async with residents_here().gates.limit_of(tool) or nullcontext():
        if (seconds := (context.deadline - datetime.now(UTC)).total_seconds()) <= 0:
            raise Failure("retryable", PHRASES.too_late, 0)
        ended = await contained(tool.body.call(context, arguments), seconds)
    problem, is_read = ended.error, tool.effect == "read"
    if problem is None:
        return _returned(ended.value, context)
    if ended.timed_out:
        message = PHRASES.timed_out.format(seconds=f"{tool.timeout:g}")
        raise Failure("retryable", message, 0) if is_read else Failure("unknown", message)
    if not isinstance(problem, ToolFailed | ToolRetry):
        raise Failure("failed" if is_read else "unknown", _raised(tool, problem)) from problem
    said = context.without_secrets(encodable(str(problem))) or PHRASES.did_not_happen
    if isinstance(problem, ToolRetry):
        raise Failure("retryable", said, problem.after)
    raise Failure("failed", said)


def _context(borrower: Borrower, tool: Tool[..., Any]) -> ToolContext[Any]:
    settings = borrower.settings or settings_here()
    hide_configured(settings)
    deadline = datetime.now(UTC) + timedelta(seconds=tool.timeout)
    context = ToolContext(
        borrower.deps,
        borrower.tenant,
        borrower.user,
        borrower.run_id,
        min(deadline, borrower.deadline or deadline),
        idempotency_key=borrower.idempotency_key or uuid.uuid4().hex,
        settings=settings,
    )
    context.is_paid = tool.cost > 0
    return context


async def _require_permission(
    borrower: Borrower, tool: Tool[..., Any], context: ToolContext[Any], arguments: dict[str, Any]
) -> None:
    if scopes.missing(borrower.scopes, tool.scopes):
        raise Failure("denied", PHRASES.not_authorized)
    decision: object = Ask(PHRASES.irreversible) if tool.effect == "irreversible" else True
    if tool.authorizer is not None:
        ended = await contained(tool.authorizer.call(context, arguments), tool.timeout)
        if ended.error is not None:
            _raised(tool, ended.error)
        decision = ended.value
    if isinstance(decision, Ask):
        why = context.without_secrets(encodable(decision.why))
        raise Failure("denied", PHRASES.needs_approval.format(why=why))
    if decision is not True:
        raise Failure("denied", PHRASES.not_authorized)


def _raised(tool: Tool[..., Any], error: BaseException) -> str:
    """The caller learns only the exception's type."""
    kind = type(error).__name__
    log.warning("%s raised %s: %s", tool.name, kind, redacted(encodable(str(error))[:2000]))
    return PHRASES.tool_raised.format(error=kind)


def _returned(value: object, context: ToolContext[Any]) -> Returned:
    attachments: list[Attachment] = []

    def attach(attachment: Attachment) -> str:
        attachments.append(attachment)
        return PHRASES.attachment.format(number=len(attachments))

    text = plain = context.without_secrets(text_of(value, attach))
    if not isinstance(value, str | Attachment):
        with suppress(ValueError):
            plain = pydantic_core.from_json(text)
    return Returned(text, plain, tuple(attachments))
