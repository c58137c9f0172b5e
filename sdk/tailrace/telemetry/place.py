"""Which run the current task works for, and the ids of that run's spans.

An id is worked out from the run's, so a runner can hang a span under one that a gateway will make
later from the journal, and a successor needs nothing from a runner that died.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from tailrace import telemetry
from tailrace_schemas.trace import run_span_id

type Ids = tuple[bytes, bytes, bytes]
"""Of a trace, a span in it, and that span's parent."""

_ODD = 0x9E3779B97F4A7C15
_LOW_64 = (1 << 64) - 1
_UNTRACED = nullcontext()


@dataclass(slots=True)
class Place:
    tenant: str
    run: str
    traceparent: str
    span: bytes = b""
    """The parent of spans that are made here. Empty unless the run is being traced."""

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]


here: ContextVar[Place | None] = ContextVar("tailrace.place", default=None)


def traceparent_here() -> str | None:
    """For work that is to hang under the current span, if there is one."""
    place = here.get()
    return f"00-{place.trace_id}-{place.span.hex()}-01" if place and place.span else None


def run_span(run: str) -> bytes:
    return bytes.fromhex(run_span_id(run))


def event_span(of_run: bytes, ordinal: int) -> bytes:
    """Of what the event with this ordinal began. No two numbers give one id, as _ODD is odd."""
    return ((int.from_bytes(of_run) + ordinal * _ODD) & _LOW_64).to_bytes(8)


def call_span(of_run: bytes, step: int, index: int) -> bytes:
    """Of a tool call. A read has no event before it runs, so its place in the reply names it."""
    return event_span(of_run, step << 32 | index)


def undo_span(of_run: bytes, key: str) -> bytes:
    """Of the undo of the effect with this key. Its place is often that of an earlier call."""
    return run_span(f"{of_run.hex()}.{key}")


@contextmanager
def in_run(tenant: str, run: str, traceparent: str) -> Iterator[Place]:
    place, tracing = Place(tenant, run, traceparent), telemetry.tracing
    token = here.set(place)
    try:
        if tracing is None:
            yield place
            return
        span = run_span(run)
        if tracing.samples(traceparent):
            place.span = span
        with tracing.current(place, span):
            yield place
    finally:
        here.reset(token)


@contextmanager
def at_the_door(tenant: str, run: str, traceparent: str) -> Iterator[None]:
    """While a task is being accepted."""
    with in_run(tenant, run, traceparent) as place:
        if not place.span:
            yield
            return
        from tailrace.telemetry.calls import accepting

        with accepting(place):
            yield


def in_call(step: int, index: int, undoes: str | None = None) -> AbstractContextManager[None]:
    outer = here.get()
    if outer is None or not outer.span:
        return _UNTRACED
    span = undo_span(outer.span, undoes) if undoes else call_span(outer.span, step, index)
    return _in_span(Place(outer.tenant, outer.run, outer.traceparent, span))


@contextmanager
def _in_span(place: Place) -> Iterator[None]:
    assert telemetry.tracing is not None
    token = here.set(place)
    try:
        with telemetry.tracing.current(place, place.span):
            yield
    finally:
        here.reset(token)
