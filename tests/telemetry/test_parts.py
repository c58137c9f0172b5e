"""The encoding, the limits, and what is said of health."""

import asyncio
import threading
import time

from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tailrace import telemetry
from tailrace.logs import redacted
from tailrace.telemetry import calls, metrics, names, outbox, wire
from tailrace.telemetry.health import Health, needing
from tailrace_schemas.retrieval import Hits, Search
from tailrace_schemas.retrieval_calls import CollectionKey, Find, Scope
from tests.support.collector import as_dict, spans_in

TEXT = st.text(min_size=1, max_size=300)
VALUES = st.one_of(
    TEXT,
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.lists(TEXT, min_size=1, max_size=3).map(tuple),
)


def decoded(span):
    [read] = spans_in(wire.resource_spans({"service.name": "test"}, [span]))
    return read


@given(VALUES, TEXT, st.integers(0, 2**63), st.sampled_from([b"", b"p" * 8]))
def test_protobufs_own_parser_reads_what_was_written(value, title, began, parent):
    parts = wire.name(title), wire.attribute("a", value), wire.event(began, "e", {"a": value})
    more = wire.link(b"T" * 16, b"S" * 8), wire.failure("kind", title)
    span = decoded(wire.span(b"t" * 16, b"s" * 8, parent, wire.CLIENT, began, 5, *parts, *more))
    if isinstance(value, str | tuple):
        value = redacted(value) if isinstance(value, str) else [*map(redacted, value)]
    raw = span.raw
    assert span.attributes == {"a": value, "error.type": "kind"}
    assert type(span.attributes["a"]) is type(value)
    assert (raw.trace_id, raw.span_id, raw.parent_span_id) == (b"t" * 16, b"s" * 8, parent)
    assert (raw.start_time_unix_nano, raw.end_time_unix_nano) == (began, max(began, 5))
    assert (raw.kind, raw.status.code) == (raw.SPAN_KIND_CLIENT, raw.status.STATUS_CODE_ERROR)
    assert raw.name == raw.status.message == redacted(title)
    assert (raw.events[0].time_unix_nano, raw.links[0].span_id) == (began, b"S" * 8)
    assert as_dict(raw.events[0].attributes) == {"a": value}


def test_the_gen_ai_names_are_those_of_the_conventions():
    ours = {name for name in vars(names).values() if str(name).startswith("gen_ai.")}
    assert ours and ours <= {str(name) for name in vars(gen_ai_attributes).values()}


def test_a_search_is_a_retrieval_span_without_its_query(monkeypatch):
    sent = []
    monkeypatch.setattr(telemetry, "tracing", type("T", (), {"add": lambda *a: sent.append(a)}))
    asked = Find(CollectionKey(Scope("acme"), "manuals"), Search("my rash"))
    calls.record("memory", "search", (b"t" * 16, b"s" * 8, b"p" * 8), 1, asked, Hits([]))
    [(service, span)] = sent
    assert (service, decoded(span).name) == ("memory", "retrieval manuals")
    assert decoded(span).attributes["gen_ai.data_source.id"] == "manuals"
    assert b"rash" not in span


def test_a_stuck_collector_costs_bounded_memory_and_blocks_nobody(monkeypatch):
    monkeypatch.setattr(outbox.SPANS, "series", {})
    answers, span = threading.Event(), bytes(1 << 20)
    box = outbox.Outbox(lambda _: answers.wait(), lambda _: {}, delay=600)
    for _ in range(50):
        box.add("runner", span)
    dropped = outbox.SPANS.series["dropped",]
    answers.set()
    box.flush()
    assert 16 <= dropped <= 17
    assert outbox.SPANS.series["sent",] == 50 - dropped


async def test_series_are_bounded_and_nothing_goes_uncounted(monkeypatch):
    monkeypatch.setattr(metrics, "ALL", [])
    kinds = metrics.Counter, metrics.Histogram, metrics.Gauge
    counter, histogram, gauge = (kind("m", "", "tenant") for kind in kinds)
    many = {(str(number),): 1 for number in range(3 * metrics.MOST_SERIES)}
    for labels in many:
        counter.add(labels)
        histogram.observe(labels, 1)
    with gauge.read_by(lambda: asyncio.sleep(0, many)):
        read = await gauge.read()
    for series in counter.series, read, {at: row[-1] for at, row in histogram.series.items()}:
        assert (len(series), sum(series.values())) == (metrics.MOST_SERIES + 1, len(many))


async def test_only_a_loop_that_stays_blocked_is_dead(monkeypatch):
    health, now = Health(frozen_after=120), time.monotonic()
    assert health.is_alive() and health.is_alive()
    with monkeypatch.context() as later:
        later.setattr(time, "monotonic", lambda: now + 200)
        assert not health.is_alive()
    await asyncio.sleep(0)
    assert health.is_alive()


async def test_readiness_names_what_is_missing():
    async def refused():
        raise ConnectionRefusedError

    health = Health(frozen_after=120)
    assert await health.problems() == ["starting"]
    health.phase = "serving"
    with needing("Postgres", refused):
        assert await health.problems() == ["Postgres is not answering"]
    assert await health.problems() == []
