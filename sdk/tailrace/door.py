"""What every task passes before its first append, in a deployment and in library mode alike."""

from datetime import datetime, timedelta
from typing import Any

import msgspec

from tailrace.errors import GuardBlocked, Unavailable
from tailrace.guards import restore
from tailrace.ports import Guardrail
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.checks import Check, Stage, Verdict
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import GuardRuled, RunAccepted
from tailrace_schemas.task import Task

_ALLOW = Verdict("allow")


async def verdict_on(guardrail: Guardrail, check: Check) -> Verdict:
    """A guard that raises has not allowed anything."""
    try:
        return await guardrail.check(check)
    except Unavailable:
        raise
    except Exception as error:
        return Verdict("block", reason=f"The guard failed with {type(error).__name__}.")


def blocked(stage: Stage, verdict: Verdict) -> GuardBlocked:
    return GuardBlocked(f"The {stage} was blocked. {verdict.reason}", code=ErrorCode(verdict.code))


def ruling(stage: Stage, verdict: Verdict) -> GuardRuled:
    return GuardRuled(
        stage,
        verdict.action,
        verdict.policy,
        verdict.rule,
        verdict.findings,
        verdict.dry_run,
        verdict.placeholders,
    )


async def screen(
    guardrail: Guardrail, tenant: str, agent: str, stage: Stage, value: Any
) -> tuple[Any, Verdict]:
    """A JSON value as it may be stored, and the verdict. Raises GuardBlocked or Unavailable."""
    if value is None:
        return None, _ALLOW
    is_json = not isinstance(value, str)
    text = msgspec.json.encode(value).decode() if is_json else value
    verdict = await verdict_on(guardrail, Check(tenant, agent, stage, text, is_json))
    if verdict.action in ("block", "ask"):
        raise blocked(stage, verdict)
    if verdict.action == "redact":
        text = restore(verdict.text, verdict.placeholders, is_json)
        value = msgspec.json.decode(text) if is_json else text
    return value, verdict


async def acceptance(
    guardrail: Guardrail,
    tenant: str,
    task: Task,
    agent: AgentSpec,
    *,
    task_id: str,
    task_source: str,
    pool: str,
    now: datetime,
) -> RunAccepted:
    """With no principal or scopes yet."""
    given, on_input = await screen(guardrail, tenant, agent.name, "input", task.input)
    context, on_context = await screen(guardrail, tenant, agent.name, "context", task.context)
    return RunAccepted(
        task_id=task_id,
        task_source=task_source,
        pool=pool,
        input=given,
        trusted=not task.untrusted,
        context=context,
        session=task.session,
        project=task.project,
        budget_usd=task.budget.usd if task.budget else None,
        deadline=deadline_after(now, task.timeout, agent.timeout),
        redacted=tuple(dict.fromkeys(on_input.findings + on_context.findings)),
        masked=bool(on_input.placeholders),
        dry_run=on_input.dry_run + on_context.dry_run,
        stream=task.stream,
        stepped=task.stepped,
        models=task.models,
    )


def deadline_after(now: datetime, *timeouts: float | None) -> datetime | None:
    soonest = min(filter(None, timeouts), default=None)
    return None if soonest is None else now + timedelta(seconds=soonest)
