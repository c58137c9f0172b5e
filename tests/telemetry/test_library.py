"""Tracing in library mode. A process has one exporter for life, so each case has a process."""

import os
import subprocess
import sys

import pytest

from tailrace import ConfigError, telemetry
from tests.support.collector import Collector

AGENT = """
import sys
from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, call

@tool(effect="read")
def look() -> str:
    inside()
    return "found"

agent = Agent("clerk", model=ScriptedModel([call("look"), "Done."]), tools=[look])
"""
TRACED = """
from opentelemetry import trace
from tailrace import telemetry

telemetry.start()
tracer = trace.get_tracer("shop")
def inside():
    tracer.start_span("query", attributes={"to": "ada@example.com"}).end()
    Agent("inner", model=ScriptedModel(["Hi."])).run_sync("Go.")

with tracer.start_as_current_span("request"):
    agent.run_sync("Go.")
"""


def run(source, folder, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-c", AGENT + source]
    done = subprocess.run(command, cwd=folder, env=clean | env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_run_joins_its_callers_trace_and_is_sent_at_exit(tmp_path):
    standard = {
        "OTEL_SERVICE_NAME": "shop",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
    }
    with Collector() as collector:
        run(TRACED, tmp_path, **collector.env | standard)
    [trace] = {span.trace for span in collector.spans}
    assert collector.root_of(trace, "request").parent == ""
    pairs = {(collector.parent_of(s).name, s.name) for s in collector.spans if s.parent}
    assert pairs >= {
        ("request", "invoke_agent clerk"),
        ("accept task", "guard input"),
        ("invoke_agent clerk", "chat scripted"),
        ("invoke_agent clerk", "reserve budget"),
        ("execute_tool look", "guard tool_result"),
        ("execute_tool look", "query"),
        ("execute_tool look", "invoke_agent inner"),
    }
    assert collector.named("query")[0].attributes == {"to": "[REDACTED:email]"}
    assert {span.service for span in collector.spans} == {"shop"}
    assert {headers["x-team"] for headers, _ in collector.requests} == {"blue"}


def test_a_sampler_keeps_or_drops_whole_traces(tmp_path):
    source = "inside = int\nfor _ in range(40): agent.run_sync('Go.')"
    ratio = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    with Collector() as collector:
        run(source, tmp_path, **collector.env | ratio)
    traces = {span.trace for span in collector.spans}
    assert 0 < len(traces) < 40
    assert {collector.root_of(trace).name for trace in traces} == {"invoke_agent clerk"}


def test_with_no_exporter_nothing_is_imported(tmp_path):
    source = """
inside = int
agent.run_sync("Go.")
import tailrace_cli.serve, tailrace_gateway.server, tailrace_ledger.server, tailrace_runner.server
heavy = "opentelemetry", "prometheus_client", "tailrace.telemetry.wire"
print([name for name in sys.modules if name.startswith(heavy)])
"""
    assert run(source, tmp_path) == "[]\n"


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://collector"}, True),
        ({"TRACES_EXPORTER": "otlp"}, True),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "TRACES_EXPORTER": "none"}, False),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "SDK_DISABLED": "TRUE"}, False),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc"}, False),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "grpc"}, "only http/protobuf"),
        ({"TRACES_EXPORTER": "zipkin"}, "otlp or none"),
    ],
)
def test_the_standard_variables_decide(variables, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", {f"OTEL_{name}": it for name, it in variables.items()})
    if isinstance(wanted, str):
        with pytest.raises(ConfigError, match=wanted):
            telemetry.is_wanted()
    else:
        assert telemetry.is_wanted() is wanted
