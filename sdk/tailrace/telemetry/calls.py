"""Spans for what a run asks of the guardrail, the ledger and memory, which no journal holds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tailrace import telemetry
from tailrace.errors import TailraceError
from tailrace.telemetry import names, wire
from tailrace.telemetry.place import Ids, Place
from tailrace.telemetry.wire import attribute, common
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.money import NANOS_PER_USD
from tailrace_schemas.remembering import Recollections
from tailrace_schemas.remembering_calls import Question
from tailrace_schemas.retrieval import Hits
from tailrace_schemas.retrieval_calls import Find
from tailrace_schemas.spending import Grant, Hold
from tailrace_schemas.trace import callers_span


def record(
    service: str, method: str, ids: Ids, began: int, question: object, answer: object
) -> None:
    """`answer` may be an exception."""
    assert telemetry.tracing is not None
    parts = _described(service, method, question, answer)
    if isinstance(answer, BaseException):
        parts += _failure(answer)
    telemetry.tracing.add(service, wire.span(*ids, wire.SERVER, began, time.time_ns(), parts))


@contextmanager
def accepting(place: Place) -> Iterator[None]:
    """The gateway's span for taking a task in. A task that is refused has no run to be under."""
    assert telemetry.tracing is not None
    began, parent, parts = time.time_ns(), place.span, wire.name("accept task")
    place.span = os.urandom(8)
    try:
        yield
    except BaseException as error:
        parent = bytes.fromhex(callers_span(place.traceparent))
        parts += _failure(error)
        raise
    finally:
        parts += common(names.TENANT, place.tenant) + attribute(names.RUN, place.run)
        ids = bytes.fromhex(place.trace_id), place.span, parent
        telemetry.tracing.add("gateway", wire.span(*ids, wire.SERVER, began, time.time_ns(), parts))


def _failure(error: BaseException) -> bytes:
    if isinstance(error, TailraceError):
        return wire.failure(error.code, error.message)
    return wire.failure(type(error).__name__)


def _described(service: str, method: str, question: object, answer: object) -> bytes:
    if isinstance(question, Check):
        parts = [
            wire.name(f"guard {question.stage}"),
            common(names.STAGE, question.stage),
            common(names.TENANT, question.tenant),
            common(names.AGENT, question.agent),
        ]
        if isinstance(answer, Verdict):
            parts += (
                common(names.ACTION, answer.action),
                common(names.POLICY, answer.policy),
                common(names.RULE, answer.rule),
                common(names.FINDINGS, answer.findings),
            )
    elif isinstance(question, Hold):
        parts = [
            wire.name("reserve budget"),
            common(names.TENANT, question.tenant),
            common(names.AGENT, question.agent),
            attribute(names.HELD, question.amount / NANOS_PER_USD),
            common(names.DECISION, answer.decision if isinstance(answer, Grant) else None),
        ]
    elif isinstance(question, Question):
        parts = [
            wire.name(f"{service} {method}"),
            common(names.TENANT, question.scope.tenant),
            common(
                names.FOUND, len(answer.memories) if isinstance(answer, Recollections) else None
            ),
        ]
    elif isinstance(question, Find):
        parts = [
            wire.name(f"retrieval {question.key.name}"),
            common(names.OPERATION, "retrieval"),
            common(names.DATA_SOURCE, question.key.name),
            common(names.TENANT, question.key.scope.tenant),
            common(names.FOUND, len(answer.hits) if isinstance(answer, Hits) else None),
        ]
    else:
        parts = [wire.name(f"{service} {method}")]
    return b"".join(parts)
