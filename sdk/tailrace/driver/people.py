"""Putting a call to a person, and acting on what the person said."""

from datetime import datetime, timedelta
from typing import Any

import msgspec

from tailrace.context import Ask
from tailrace.driver.attempt import Attempt
from tailrace_schemas.approvals import DECIDE, Approval, approval_id


def is_approved(attempt: Attempt, ask: Ask) -> bool:
    """An approval covers these very arguments, and only a request for the same kind of person."""
    given = attempt.call.approval
    if given is None or given.status != "approved":
        return False
    approved = given.arguments if given.edited is None else given.edited
    same_person = given.scope == (ask.scope or DECIDE) and (ask.by_user or not given.by_user)
    return same_person and _canonical(approved) == _canonical(_arguments(attempt))


def request(attempt: Attempt, ask: Ask, detail: str) -> None:
    """This parks the run."""
    shift, state = attempt.shift, attempt.shift.state
    waiting, now = ask.waiting or shift.agent.waiting, shift.now()

    def after(seconds: float | None) -> datetime | None:
        return None if seconds is None else now + timedelta(seconds=seconds)

    shift.recorder.record(
        Approval(
            id=approval_id(state.run, state.ordinal + 1),
            run_id=state.run,
            root=state.accepted.root or state.run,
            agent=state.agent,
            user=state.user or None,
            kind="question" if attempt.tool.is_question else "approval",
            call=attempt.call.index,
            tool=attempt.tool.name,
            arguments=_arguments(attempt),
            why=ask.why,
            untrusted_source=state.tainted_by,
            scope=ask.scope or DECIDE,
            by_user=ask.by_user,
            escalate_to=waiting.escalate_to,
            requested_at=now,
            remind_at=after(waiting.remind),
            escalate_at=after(waiting.escalate),
            expires_at=now + timedelta(seconds=waiting.close),
            detail=detail,
        )
    )


async def is_settled_by_person(attempt: Attempt) -> bool:
    """Report an answer, a denial or silence. False if the call is still to be made."""
    shift, said = attempt.shift, attempt.call.approval
    if said is None or said.status == "approved":
        return False
    if said.status == "answered":
        await attempt.succeeded(said.note, shift.context(0), by="person")
    elif said.status == "denied":
        reason = said.note and await attempt.guarded(said.note, shift.context(0))
        told = shift.phrases.denied_by_person.format(reason=reason).rstrip()
        attempt.report("denied", told, detail=f"Denied by {said.decided_by}.")
    else:
        attempt.report("denied", shift.phrases.nobody_answered, detail=f"{said.id} expired.")
    return True


def _arguments(attempt: Attempt) -> dict[str, Any]:
    return msgspec.json.decode(attempt.text.strip() or "{}", type=dict[str, Any])


def _canonical(arguments: dict[str, Any]) -> bytes:
    return msgspec.json.encode(arguments, order="sorted")
