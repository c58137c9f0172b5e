"""Counting and tracing the calls that a service answers on the bus."""

import os
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar

from tailrace import telemetry
from tailrace.errors import TailraceError
from tailrace.telemetry.metrics import Counter, Histogram
from tailrace.telemetry.place import Ids, Place, here
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.spending import Grant, Hold

_HEADER = "Tailrace-Parents"
"""For each question of a message, the ids of a trace and of a span in it, or a dash."""
_PARENT = re.compile(r"[0-9a-f]{48}")
_MOST_PARENTS = 1000
"""A message's headers must fit in what its payload leaves."""

CALLS = Histogram("tailrace_call_seconds", "Answering another service.", "service", "method")
ERRORS = Counter("tailrace_call_errors", "Calls that failed.", "service", "method", "code")
VERDICTS = Counter("tailrace_guard_verdicts", "Checks.", "tenant", "stage", "action")
HOLDS = Counter("tailrace_holds", "Requests to hold money.", "tenant", "decision")

_spans: ContextVar[dict[int, Ids]] = ContextVar("tailrace.spans")
"""Of the message in hand: the span of each traced question, by the question's identity."""


def parent_here() -> str:
    place = here.get()
    return place.trace_id + place.span.hex() if place is not None and place.span else "-"


def headers_for(parents: list[str]) -> dict[str, str] | None:
    return {_HEADER: ",".join(parents[:_MOST_PARENTS])} if parents else None


def asked(headers: dict[str, str] | None, questions: Sequence[object]) -> None:
    """Choose the spans' ids, so that what is done to answer can hang under them."""
    if telemetry.tracing is None:
        return
    spans: dict[int, Ids] = {}
    parents, fresh = (headers or {}).get(_HEADER, "").split(","), os.urandom(8 * len(questions))
    for at, (parent, question) in enumerate(zip(parents, questions, strict=False)):
        if _PARENT.fullmatch(parent):
            ids = bytes.fromhex(parent)
            spans[id(question)] = ids[:16], fresh[8 * at : 8 * at + 8], ids[16:]
    _spans.set(spans)


def answering(question: object) -> None:
    """For a task that answers this question and no other."""
    if telemetry.tracing is not None and (ids := _spans.get({}).get(id(question))):
        here.set(Place("", "", f"00-{ids[0].hex()}-{ids[2].hex()}-01", ids[1]))


def answered_here(service: str, began: int, check: Check, verdict: Verdict) -> None:
    """A check that its caller judged itself is counted and traced like any other."""
    VERDICTS.add((check.tenant, check.stage, verdict.action))
    if telemetry.tracing is not None and (place := here.get()) is not None and place.span:
        from tailrace.telemetry.calls import record

        ids = bytes.fromhex(place.trace_id), os.urandom(8), place.span
        record(service, "check", ids, began, check, verdict)


def answered(
    service: str, method: str, began: int, questions: Sequence[object], answers: Sequence[object]
) -> None:
    CALLS.observe((service, method), (time.time_ns() - began) / 1e9, len(questions))
    for question, answer in zip(questions, answers, strict=True):
        if isinstance(answer, Verdict) and isinstance(question, Check):
            VERDICTS.add((question.tenant, question.stage, answer.action))
        elif isinstance(answer, Grant) and isinstance(question, Hold):
            HOLDS.add((question.tenant, answer.decision))
        elif isinstance(answer, TailraceError):
            ERRORS.add((service, method, answer.code))
    if spans := _spans.get(None):
        from tailrace.telemetry.calls import record

        for question, answer in zip(questions, answers, strict=True):
            # Popped, since equal questions such as small numbers may be one object.
            if ids := spans.pop(id(question), None):
                record(service, method, ids, began, question, answer)
