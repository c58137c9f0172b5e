"""A run that a test writes fact by fact."""

from datetime import UTC, datetime, timedelta

from tailrace.engine.decide import decide
from tailrace.engine.endings import inheritance, loose_ends
from tailrace.engine.fold import fold, stamp
from tailrace.engine.state import RunState
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, ToolCall, ToolSpec, Usage
from tailrace_schemas.spending import Charge, Held

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(seconds=10)
EFFECTS = "read", "idempotent", "write", "irreversible"
TOOLS = tuple(ToolSpec(effect, "", {}, effect) for effect in EFFECTS)
"""Each is named for its effect."""
HELD = Held("hold", "0.05", "model", "model")
CHARGE = Charge("hold", "0.01", "model", "model", Usage(10, 5))


def setup(tools=TOOLS, instructions="Help.", max_steps=5, max_calls=4):
    limits = facts.Limits(max_steps, max_calls, 1, 3)
    return facts.RunStarted("smart", instructions, "Hello", tools, None, limits, "1.00")


class Run:
    def __init__(self, name="run", **accepted):
        self.state = RunState("acme", "", name, "agent", "")
        self.events = []
        self.add(facts.RunAccepted(task_id="t", task_source="s", pool="p", input="", **accepted))

    @classmethod
    def begun(cls, started=None, **accepted):
        return cls(**accepted).claim().add(started or setup())

    def add(self, *more, now=NOW):
        for fact in more:
            self.events.append(stamp(self.state, fact, "writer", now))
            fold(self.state, self.events[-1])
        return self

    def claim(self):
        self.add(facts.RunClaimed("runner", 1, self.state.claims + 1, "v1", 30.0))
        return self.add(*loose_ends(self.state, NOW))

    def ask(self):
        return self.add(facts.ModelRequested(self.state.steps + 1, HELD))

    def reply(self, reply):
        return self.ask().add(facts.ModelReplied(reply, 1, CHARGE))

    def calls(self, *tools):
        calls = (ToolCall(f"{self.state.steps}.{n}", tool, "{}") for n, tool in enumerate(tools))
        return self.reply(Reply("tool_calls", calls=tuple(calls)))

    def start(self, index, key=None, **more):
        tool = self.state.calls[index].call.name
        key = key or f"key{self.state.steps}.{index}"
        return self.add(facts.ToolStarted(index, tool, tool, key, LATER, **more))

    def finish(self, index, outcome="ok", trusted=True, **more):
        tool = self.state.calls[index].call.name
        return self.add(facts.ToolFinished(index, tool, outcome, outcome, trusted, **more))

    def continued(self, now=NOW):
        past = inheritance(event.data for event in self.events)
        return Run("next").add(*past, facts.RunMoved("me"), now=now)

    def next(self, now=NOW):
        return decide(self.state, now)

    @property
    def effects(self):
        return [effect.status for effect in self.state.effects.values()]
