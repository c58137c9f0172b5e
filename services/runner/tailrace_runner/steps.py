"""Metrics of the steps that this runner's runs take."""

from collections.abc import Mapping

from tailrace.driver import Hosted
from tailrace.telemetry.metrics import Counter, Gauge, Histogram
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, ModelFailed, ModelReplied, ToolFinished

SLOTS = Gauge("tailrace_runner_slots", "Room for runs.", "pool", "state")
MODELS = Histogram("tailrace_model_seconds", "Model calls that were answered.", "model")
MODEL_ERRORS = Counter("tailrace_model_errors", "Model calls that failed.", "model", "code")
TOOLS = Histogram("tailrace_tool_seconds", "Tries of tool calls.", "agent", "tool", "outcome")


class StepMetrics:
    """A Tracer."""

    def __init__(self, agents: Mapping[str, Hosted]) -> None:
        self._tools = {
            name: {tool.name for tool in hosted.agent.spec.tools} for name, hosted in agents.items()
        }

    def record(self, event: Event[Fact]) -> None:
        fact = event.data
        if isinstance(fact, ModelReplied) and fact.charge is not None:
            MODELS.observe((fact.charge.item,), fact.latency_ms / 1000)
        elif isinstance(fact, ToolFinished):
            # A name that the agent lacks is a model's invention, and could be any text.
            tool = fact.tool if fact.tool in self._tools.get(event.agent, ()) else "_unknown"
            TOOLS.observe((event.agent, tool, fact.outcome), fact.latency_ms / 1000)
        elif isinstance(fact, ModelFailed):
            MODEL_ERRORS.add((fact.charge.item, "runner_lost" if fact.lost else fact.error.code))
