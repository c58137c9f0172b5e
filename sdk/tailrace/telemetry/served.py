"""Counting and tracing the calls that a service answers on the bus."""

import re
import time
from collections.abc import Sequence

from tailrace import telemetry
from tailrace.errors import TailraceError
from tailrace.telemetry.metrics import Counter, Histogram
from tailrace.telemetry.place import here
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


def parent_here() -> str:
    place = here.get()
    return place.parent.hex() if place is not None and place.span else "-"


def headers_for(parents: list[str]) -> dict[str, str] | None:
    return {_HEADER: ",".join(parents[:_MOST_PARENTS])} if parents else None


def answered(
    service: str,
    method: str,
    headers: dict[str, str] | None,
    began: int,
    questions: Sequence[object],
    answers: Sequence[object],
) -> None:
    CALLS.observe((service, method), (time.time_ns() - began) / 1e9, len(questions))
    for question, answer in zip(questions, answers, strict=True):
        if isinstance(answer, Verdict) and isinstance(question, Check):
            VERDICTS.add((question.tenant, question.stage, answer.action))
        elif isinstance(answer, Grant) and isinstance(question, Hold):
            HOLDS.add((question.tenant, answer.decision))
        elif isinstance(answer, TailraceError):
            ERRORS.add((service, method, answer.code))
    if headers and telemetry.tracing is not None:
        from tailrace.telemetry.calls import record

        parents = headers.get(_HEADER, "").split(",")
        for parent, question, answer in zip(parents, questions, answers, strict=False):
            if _PARENT.fullmatch(parent):
                record(service, method, bytes.fromhex(parent), began, question, answer)
