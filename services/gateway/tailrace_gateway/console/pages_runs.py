"""The list of runs, a run's page, and what can be done with a run."""

import math
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import Any, cast, get_args

import msgspec
from starlette.responses import Response, StreamingResponse

from tailrace.bus.records import decode_event
from tailrace.errors import NotFound, Unavailable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.console.charts import timeline
from tailrace_gateway.console.signing_in import session_of
from tailrace_gateway.console.visit import Page, View, Visit, go_to, if_allowed, view
from tailrace_gateway.console.waterfall import Waterfall
from tailrace_gateway.listing import RUN_PREFIX
from tailrace_gateway.restating import load
from tailrace_schemas import facts, names
from tailrace_schemas.api import AgentList, Prompt, RunList, Submitted
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import TEXT_DELTA, Event, opened
from tailrace_schemas.facts import Fact
from tailrace_schemas.routes import RouteDecided

ROWS_ON_A_PAGE = 200

_FIRST_DIGITS = re.compile(RUN_PREFIX)
_EVENTS, _EXPORT = "GET /v1/runs/{id}/events", "GET /v1/runs/{id}/export"


async def agent_names(visit: Visit) -> list[str]:
    found = await if_allowed(visit.ask(AgentList, "GET /v1/agents"))
    return sorted(agent.name for agent in found.agents) if found else []


async def events_of(visit: Visit, run: str) -> list[Event[Fact]]:
    sent = await visit.respond(_EVENTS, id=run, follow="false")
    return [opened(event) for event in _events_in(bytes(sent.body))]


def _events_in(frames: bytes) -> Iterator[Event[msgspec.Raw]]:
    return (decode_event(line[6:]) for line in frames.split(b"\n") if line.startswith(b"data: "))


def latest[Kind](events: list[Event[Fact]], kind: type[Kind]) -> Kind | None:
    return next((each.data for each in reversed(events) if isinstance(each.data, kind)), None)


async def runs(visit: Visit) -> View | Response:
    filters = {name: visit.asked(name) for name in ("status", "agent", "user", "children")}
    if typed := (visit.asked("id") or "").strip().lower():
        filters["id"] = f"run_{typed.removeprefix('run_')}"
    sought = filters.get("id")
    if sought and names.RUN.fullmatch(sought):
        return go_to("runs", sought)
    if is_malformed := bool(sought and not _FIRST_DIGITS.fullmatch(sought)):
        found = RunList([], None)
    else:
        found = await visit.ask(RunList, "GET /v1/runs", **filters, after=visit.asked("after"))
    agents, statuses = await agent_names(visit), get_args(facts.Status.__value__)
    choices = {"agents": agents, "statuses": statuses}
    return view("runs", found=found, filters=filters, is_malformed=is_malformed, **choices)


async def run(visit: Visit) -> View:
    events = await events_of(visit, visit.path("id"))
    first, last, now = events[0], events[-1], SYSTEM_CLOCK.now()
    result = last.data if isinstance(last.data, facts.RunResult) else None
    state = await visit.ask(dict[str, Any], "GET /v1/runs/{id}", id=first.run) if not result else {}
    fall = Waterfall(events)
    pages = max(1, math.ceil(len(fall.rows) / ROWS_ON_A_PAGE))
    wanted = {str(number): number for number in range(1, pages + 1)}.get(visit.asked("page") or "")
    page = wanted or (1 if result else pages)
    rows = fall.rows[(page - 1) * ROWS_ON_A_PAGE : page * ROWS_ON_A_PAGE]
    decided = latest(events, RouteDecided)
    return view(
        "run",
        first=first,
        last=last,
        task=first.data,
        result=result,
        status=result.status if result else state["status"],
        reason=state.get("reason", ""),
        asking=last.data if isinstance(last.data, Approval) else None,
        started=latest(events, facts.RunStarted),
        switched=latest(events, facts.ModelSwitched),
        routing=decided and decided.routing,
        fall=fall,
        rows=list(zip(rows, timeline(rows, now), strict=True)),
        page=page,
        pages=pages,
        now=now,
    )


async def live(visit: Visit) -> Response:
    """Says that the run has changed, and passes on its text as it is written."""
    after = visit.request.headers.get("last-event-id") or visit.asked("after") or "0"
    sent = await visit.respond(_EVENTS, None, {"last-event-id": after}, id=visit.path("id"))
    if not isinstance(sent, StreamingResponse):
        return Response(status_code=204)
    chunks = cast(AsyncGenerator[bytes], sent.body_iterator)

    async def news() -> AsyncIterator[bytes]:
        async with aclosing(chunks):
            with suppress(Unavailable):
                async for chunk in chunks:
                    # The route watches the credential, which outlives a session.
                    if await session_of(visit.gateway, visit.request) is None:
                        return
                    yield b"".join(map(_news_of, _events_in(chunk))) or b":\n\n"

    sent.body_iterator = news()
    return sent


def _news_of(event: Event[msgspec.Raw]) -> bytes:
    if event.type != TEXT_DELTA:
        return b"id: %d\nevent: change\ndata:\n\n" % event.ordinal
    piece = msgspec.json.decode(event.data, type=facts.TextDelta)
    said = {"request": event.ordinal, "offset": piece.offset, "text": piece.text}
    return b"event: text\ndata: %b\n\n" % msgspec.json.encode(said)


async def event(visit: Visit) -> View:
    for each in await events_of(visit, visit.path("id")):
        if str(each.ordinal) == visit.path("ordinal"):
            return view("event", event=each)
    raise NotFound("The run has no such event.")


async def prompt(visit: Visit) -> View:
    which = {name: visit.asked(name) for name in ("step", "request")}
    found = await visit.ask(Prompt, "GET /v1/runs/{id}/prompt", id=visit.path("id"), **which)
    if visit.asked("as") == "json":
        return view("prompt", prompt=found, messages=None)
    return view("prompt", prompt=found, messages=msgspec.to_builtins(found.messages))


async def export(visit: Visit) -> Response:
    sent = await visit.respond(_EXPORT, id=visit.path("id"))
    return _download(bytes(sent.body), f"{visit.path('id')}.jsonl")


async def case(visit: Visit) -> View | Response:
    sent = await visit.respond(_EXPORT, id=(run := visit.path("id")))
    await load("tailrace.evals")
    from tailrace.evals import case_from_run
    from tailrace.evals.cases import as_json
    from tailrace.replay.recording import Recording

    recorded = Recording.parse(bytes(sent.body)).runs.values()
    made = case_from_run([each for events in recorded for each in events])
    fields = {"id": made.name} | as_json(made)
    if visit.asked("download"):
        return _download(msgspec.json.encode(fields) + b"\n", f"case-{run}.jsonl")
    return view("case", run=run, case=fields, warning=made.metadata.get("warning"))


def _download(content: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type="application/jsonl")


async def cancel(visit: Visit) -> Response:
    await visit.respond("POST /v1/runs/{id}/cancel", id=visit.path("id"))
    return go_to("runs", visit.path("id"))


async def carry_on(visit: Visit) -> Response:
    made = await visit.ask(Submitted, "POST /v1/runs/{id}/continue", id=visit.path("id"))
    return go_to("runs", made.run_id, done="continued")


async def fork_form(visit: Visit) -> View:
    events = await events_of(visit, visit.path("id"))
    started, steps = latest(events, facts.RunStarted), Waterfall(events).steps
    return view("fork", first=events[0], started=started, steps=steps)


async def fork(visit: Visit) -> Response:
    wanted: dict[str, Any] = {n: visit.filled(n) for n in ("message", "model", "instructions")}
    step = visit.form.get("step", "")
    wanted["step"] = int(step) if step.isdecimal() and len(step) < 10 else step or None
    wanted["id"] = visit.repeat_id
    made = await visit.ask(Submitted, "POST /v1/runs/{id}/fork", wanted, id=visit.path("id"))
    return go_to("runs", made.run_id, done="forked")


PAGES = [
    Page("GET", "/runs", runs),
    Page("GET", "/runs/{id}", run),
    Page("GET", "/runs/{id}/live", live),
    Page("GET", "/runs/{id}/events/{ordinal}", event),
    Page("GET", "/runs/{id}/prompt", prompt),
    Page("GET", "/runs/{id}/export", export),
    Page("GET", "/runs/{id}/case", case),
    Page("GET", "/runs/{id}/fork", fork_form),
    Page("POST", "/runs/{id}/fork", fork, fork_form),
    Page("POST", "/runs/{id}/cancel", cancel, run),
    Page("POST", "/runs/{id}/continue", carry_on, run),
]
