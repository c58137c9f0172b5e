"""The dashboard and the alerts ask only for metrics, labels and values that the services have."""

import re
from importlib import import_module
from typing import get_args

import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailrace.bus.remote import CHECK, RESERVE
from tailrace.telemetry.exposition import exposition
from tailrace.telemetry.metrics import ALL, Counter, Histogram
from tailrace_cli.services import WITH_SCHEMAS, Service
from tailrace_schemas.facts import Status
from tests.deploy.promql import ALERTS, QUERIES, TARGETS, nodes, selectors

SCRAPED = {"job", "component"}
VALUES = {
    ("tailrace_runs_total", "status"): get_args(Status.__value__),
    ("tailrace_open_runs", "status"): get_args(Status.__value__),
    ("tailrace_call_seconds_bucket", "method"): [
        method.subject.rpartition(".")[2] for method in (CHECK, RESERVE)
    ],
    ("up", "component"): WITH_SCHEMAS,
}


@pytest.fixture(scope="module")
def emitted():
    """Each series' labels, as /metrics writes them once there is something to count."""
    for service in get_args(Service):
        import_module(f"tailrace_{service}.server")
    import_module("tailrace.telemetry.outbox")
    ours = [metric for metric in ALL if metric.name.startswith("tailrace_")]
    with pytest.MonkeyPatch.context() as patch:
        for metric in ours:
            if isinstance(metric, Counter | Histogram):
                patch.setattr(metric, "series", {})
                (metric.add if isinstance(metric, Counter) else metric.observe)(metric.labels, 1)
        text = exposition({metric: {metric.labels: 1} for metric in ours}).decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {"up": SCRAPED} | {sample.name: {*sample.labels, *SCRAPED} for sample in samples}


def test_every_query_fits_what_is_emitted(emitted):
    for query in QUERIES:
        assert selectors(query), query
        for name, matchers in selectors(query):
            assert {matcher.name for matcher in matchers} <= emitted[name], query
            for matcher in matchers:
                if known := VALUES.get((name, matcher.name)):
                    assert set(matcher.value.split("|")) <= set(known), query
        for sum_ in nodes(query, promql_parser.AggregateExpr):
            [(name, _), *_] = selectors(sum_.expr.prettify())
            assert set(sum_.modifier.labels if sum_.modifier else ()) <= emitted[name], query


def test_every_label_in_a_text_is_one_that_its_query_keeps():
    texts = [(each["expr"], each["annotations"]["summary"]) for each in ALERTS]
    for query, text in texts + [(each["expr"], each["legendFormat"]) for each in TARGETS]:
        kept = ", ".join(re.findall(r"by \((.*?)\)", query)).split(", ")
        assert set(re.findall(r"{{ ?(?:\$labels\.)?(\w+)", text)) <= set(kept), query
