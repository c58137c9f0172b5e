"""What waits for a person: approvals, questions, and writes whose outcome is unknown."""

from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

from tailrace.engine.fold import replay
from tailrace.errors import Conflict
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.approvals import may_decide
from tailrace_gateway.console.pages_runs import events_of
from tailrace_gateway.console.visit import Page, View, Visit, go_to, if_allowed, json_in, view
from tailrace_schemas import facts
from tailrace_schemas.api import RunList
from tailrace_schemas.approvals import Approval, ApprovalList
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact

_COUNTED = 9
_LISTED = 30


async def _waiting(visit: Visit, limit: int, *, paged: bool = True) -> dict[str, Any]:
    after, before = (visit.asked(name) if paged else None for name in ("after", "before"))
    asked = await if_allowed(visit.ask(ApprovalList, "GET /v1/approvals", limit=limit, after=after))
    parked = visit.ask(RunList, "GET /v1/runs", status="outcome_unknown", limit=limit, after=before)
    return {
        "asked": asked or ApprovalList([], None),
        "parked": await if_allowed(parked) or RunList([], None),
    }


async def badge(visit: Visit) -> str:
    asked, parked = (await _waiting(visit, _COUNTED, paged=False)).values()
    number = len(asked.approvals) + len(parked.runs)
    return f"{_COUNTED}+" if number > _COUNTED or asked.next or parked.next else str(number or "")


async def inbox(visit: Visit) -> View | Response:
    """An item always has its own address, so that no refresh puts another under the pointer."""
    ids = [a.id for a in (await visit.ask(ApprovalList, "GET /v1/approvals", limit=1)).approvals]
    ids = ids or [each.run_id for each in (await _waiting(visit, 1))["parked"].runs]
    return go_to("inbox", ids[0]) if ids else view("inbox_empty")


async def item(visit: Visit) -> View:
    which, waiting = visit.path("id"), await _waiting(visit, _LISTED)
    if which.startswith("run_"):
        return view("unknown", id=which, **waiting, **_unknown_in(await events_of(visit, which)))
    asked = await visit.ask(Approval, "GET /v1/approvals/{id}", id=which)
    events = await if_allowed(events_of(visit, asked.run_id)) or []
    before = events[: int(which.rpartition("_")[2])]
    task = before[0].data if before else None
    # A seat in a room may allow it too, which only the route can tell.
    is_seated = visit.caller.user is not None and getattr(task, "room", True)
    return view(
        "approval",
        id=which,
        approval=asked,
        task=task,
        untrusted=list(_untrusted_in(before)),
        can_decide=may_decide(visit.caller, asked, SYSTEM_CLOCK.now()) or is_seated,
        **waiting,
    )


def _unknown_in(events: list[Event[Fact]]) -> dict[str, Any]:
    state = replay(events)
    is_parked = state.released is not None and state.released.reason == "outcome_unknown"
    call = state.unknown_call() if is_parked and state.result is None else None
    return {"state": state, "call": call, "untrusted": list(_untrusted_in(events))}


def _untrusted_in(events: list[Event[Fact]]) -> Iterator[tuple[str, object, int]]:
    """What an outsider may have written: where it came from, the text, and its event."""
    for event in events:
        match fact := event.data:
            case facts.RunAccepted(trusted=False):
                yield "The task's input", fact.input, event.ordinal
            case facts.ToolFinished(trusted=False, quarantined=False):
                yield f"The result of {fact.tool}", fact.content, event.ordinal
            case facts.MemoryRecalled(trusted=False) if fact.message:
                yield "Memory", fact.message, event.ordinal
            case facts.MessageAdded(trusted=False):
                yield f"A message from {fact.by}", fact.text, event.ordinal
            case facts.ChildFinished(facts.RunResult(tainted=True) as result):
                yield "A child run's answer", result.output, event.ordinal


async def decide(visit: Visit) -> Response:
    decision: dict[str, Any] = {
        "decision": visit.filled("decision"),
        "answer": visit.filled("answer"),
        "reason": visit.form.get("reason", ""),
    }
    if "arguments" in visit.form:
        decision["arguments"] = json_in(visit.form["arguments"], "the text of the arguments")
    await visit.respond("POST /v1/approvals/{id}", decision, id=visit.path("id"))
    return go_to("inbox", visit.path("id"))


async def resolve(visit: Visit) -> Response:
    run = visit.path("id")
    call = _unknown_in(await events_of(visit, run))["call"]
    if call is None or call.intent.idempotency_key != visit.filled("key"):
        raise Conflict("That call has been resolved since this page was loaded.")
    answer = {"outcome": visit.filled("outcome"), "result": visit.filled("result")}
    await visit.respond("POST /v1/runs/{id}/resolve", answer, id=run)
    return go_to("runs", run, done="resolved")


PAGES = [
    Page("GET", "/inbox", inbox),
    Page("GET", "/inbox/{id}", item),
    Page("POST", "/inbox/{id}/decide", decide, item),
    Page("POST", "/inbox/{id}/resolve", resolve, item),
]
