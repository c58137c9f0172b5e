"""Where a replay left its record, in words: what was recorded, what happens now, what to do."""

from msgspec import Struct, json

from tailrace.engine.state import RunState
from tailrace.replay.comparing import Change, where_they_differ
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import type_of
from tailrace_schemas.facts import Fact

_SHOWN_CHARS = 1000
_IF_INTENDED = "If that is intended, record the run again; if not, undo the change."


class Divergence(Struct, frozen=True):
    run_id: str
    agent: str
    agent_version: str
    """The one that made the record."""
    step: int
    """Which of the model's turns, from 1."""
    event: int
    """The ordinal of the recorded event."""
    changed: str | None
    """The part of the run's setup that differs; None if the run itself took another course."""
    recorded: str
    now: str
    advice: str

    def lines(self) -> list[str]:
        what = f": its {self.changed} changed" if self.changed else ""
        return [
            f"Run {self.run_id} of {self.agent} diverged at step {self.step} "
            f"(event {self.event}){what}.",
            f"  Recorded:   {self.recorded}",
            f"  Now:        {self.now}",
            f"  What to do: {self.advice}",
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def of_setup(state: RunState, change: Change) -> Divergence:
    advice = (
        "The recorded replies were given to the old setup, so they say nothing of the new one. "
        "Measure it with `tailrace eval`, or pass over this with --ignore-setup."
    )
    return _at(state, state.steps + 1, change.what, change.recorded, change.now, advice)


def of_stranding(state: RunState, recorded: Fact, problem: str) -> Divergence:
    advice = (
        f"Keep a runner of version {state.agent_version} until such runs have ended, or move each "
        "with `tailrace runs move`. `tailrace check` lists them."
    )
    now = f"cannot go on: {problem}"
    return _at(state, _step(state, recorded), None, described(state, recorded), now, advice)


def of_course(state: RunState, recorded: Fact, instead: Fact | str) -> Divergence:
    was = described(state, recorded)
    now = instead if isinstance(instead, str) else described(state, instead)
    if was == now:  # The difference is in a field that the words leave out.
        was, now = json.encode(recorded).decode(), json.encode(instead).decode()
    if max(len(was), len(now)) > _SHOWN_CHARS:
        was, now = where_they_differ(was, now)
    return _at(state, _step(state, recorded), None, was, now, _advice(recorded, instead))


def _at(
    state: RunState, step: int, changed: str | None, recorded: str, now: str, advice: str
) -> Divergence:
    shown = (text[:_SHOWN_CHARS] + "…" * (len(text) > _SHOWN_CHARS) for text in (recorded, now))
    place = state.run, state.agent, state.agent_version, step, state.ordinal + 1
    return Divergence(*place, changed, next(shown), next(shown), advice)


def _step(state: RunState, recorded: Fact) -> int:
    return max(1, state.steps + isinstance(recorded, facts.ModelRequested | facts.RunStarted))


def described(state: RunState, fact: Fact) -> str:
    match fact:
        case facts.RunStarted():
            return "accepts the input and starts"
        case facts.ModelRequested(aside=None):
            return "asks the model"
        case facts.ToolStarted(business_key=key):
            return f"runs {_call(state, fact.call)}" + (f" under the key {key!r}" if key else "")
        case facts.ToolFinished(outcome="denied" | "invalid"):
            why = fact.detail.partition("\n")[0] or fact.content
            return f"refuses {_call(state, fact.call)}: {why}"
        case facts.ToolFinished():
            return f"{_call(state, fact.call)} ends {fact.outcome}: {fact.detail or fact.content}"
        case Approval(call=call, why=why):
            return f"asks a person about {_call(state, call)}: {why}"
        case facts.ChildrenRequested(children=children):
            return f"delegates to {', '.join(child.agent for child in children)}"
        case facts.OutputRejected(feedback=feedback):
            return f"rejects the answer: {feedback}"
        case facts.RunReleased(message=message):
            return f"waits: {message}"
        case facts.RunResult(error=None):
            return f"completes with {json.encode(fact.output).decode()}"
        case facts.RunResult(error=error) if error is not None:
            return f"fails with {error.code}: {error.message}"
    name = type_of(fact).removeprefix("tailrace.").removesuffix(".v1")
    return f"{name} {json.encode(fact).decode()}"


def _call(state: RunState, index: int) -> str:
    call = state.calls[index].call
    return f"{call.name}({call.arguments})"


def _is_a_refusal(fact: Fact | str) -> bool:
    return isinstance(fact, Approval) or getattr(fact, "outcome", None) == "denied"


def _advice(recorded: Fact, instead: Fact | str) -> str:
    if any(map(_is_a_refusal, (recorded, instead))):
        return (
            f"The tool's authorize rule or scopes have changed. {_IF_INTENDED} If the rule reads "
            "the time or a global, replay with --no-hooks."
        )
    match recorded, instead:
        case facts.ToolStarted(), facts.ToolStarted() if recorded.undoable != instead.undoable:
            cause = "The tool's undo"
        case facts.ToolStarted(), facts.ToolStarted():
            return (
                "The tool's key has changed, so an operation that was done under the old key "
                "could be done again. Keep the old key for as long as such a task can come back."
            )
        case facts.RunStarted(), _:
            cause = "The input type, or a function of the instructions,"
        case (_, facts.ToolFinished(outcome="invalid")) | (
            facts.ToolFinished(outcome="invalid"),
            _,
        ):
            cause = "A validator of the tool's arguments"
        case (
            facts.OutputRejected() | facts.RunResult(),
            facts.OutputRejected() | facts.RunResult(),
        ):
            cause = "The output type, or one of its validators,"
        case _:
            cause = "The agent, or Tailrace,"
    return f"{cause} has changed. {_IF_INTENDED}"
