"""One run's events, told as spans. It keeps what is still open, and nothing that was said."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tailrace.config import ModelConfig
from tailrace.telemetry import measures, names, wire
from tailrace.telemetry.place import call_span, event_span, run_span, undo_span
from tailrace.telemetry.wire import attribute, common
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.events import RUN_ACCEPTED, Event
from tailrace_schemas.names import digest
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tailrace_schemas.spending import Charge
from tailrace_schemas.trace import callers_span

type Emit = Callable[[str, bytes], None]
"""Takes the name of a service, and a span of it."""

_MOST_EVENTS = 128
_LOST = wire.failure("runner_lost", "The runner went away, and another took the run over.")
_QUOTES_THE_SENDER = ErrorCode.INVALID_EVENT, ErrorCode.INVALID_TASK, ErrorCode.INVALID_INPUT
"""In scraps, which may be cut in the middle of what a pattern would find."""


@dataclass(slots=True)
class _Open:
    id: bytes
    began: int
    parts: bytes
    service: str = "runner"


@dataclass(slots=True)
class _Call:
    """All the tries of one call are one span, so what a try that crashed made has a parent."""

    id: bytes
    tool: str
    effect: str | None
    parts: bytes = b""
    began: int = 0
    ended: int = 0
    outcome: str = "unfinished"
    problem: str = ""
    latency_ms: int = 0
    cost: float = 0
    tries: int = 0


class Story:
    def __init__(self, first: Event[Any], models: Mapping[str, ModelConfig], emit: Emit) -> None:
        self.emit = emit
        self._models = models
        self._trace = bytes.fromhex(first.traceparent[3:35])
        self._id = run_span(first.run)
        self._run = _Open(self._id, 0, wire.name(f"invoke_agent {first.agent}"))
        self._parent = bytes.fromhex(callers_span(first.traceparent))
        self._above = self._id if first.type == RUN_ACCEPTED else self._parent
        """A paid embedding call has a journal but is no run, so its span is its caller's child."""
        self.is_over = False
        self._whose = (
            common(names.TENANT, first.tenant)
            + common(names.AGENT, first.agent)
            + attribute(names.RUN, first.run)
            + attribute(names.USER, first.user)
        )
        self._version = self._prompt = self._alias = b""
        self._effects: dict[str, str] = {}
        self._stretch: _Open | None = None
        """The claim or the wait that the run is in."""
        self._is_claimed = False
        self._asking = self._undoing = ""
        """The id of the approval that it waits for, and the key of the effect that it undoes."""
        self._request: _Open | None = None
        self._proxied: dict[str, tuple[bytes, _Open]] = {}
        self._calls: dict[int, _Call] = {}
        self._steps = self._notes = self._free_since = 0

    def hear(self, event: Event[Any]) -> None:
        """Any fact that has no span of its own is an event of the run's, with no data."""
        self._version = common(names.AGENT_VERSION, event.agentversion)
        at = int(event.time.timestamp() * 1e6) * 1000
        if (tell := _TELLERS.get(type(event.data))) is not None:
            tell(self, event, event.data, at)
        else:
            self._note(event, at)

    def _note(self, event: Event[Any], at: int) -> None:
        if event.claim and self._notes < _MOST_EVENTS:
            self._notes += 1
            self._run.parts += wire.event(at, event.type, {})

    def _close(
        self, span: _Open, at: int, *parts: bytes, kind: int = wire.INTERNAL, parent: bytes = b""
    ) -> None:
        parent = parent or (self._parent if span is self._run else self._above)
        said = span.parts, self._whose, self._version, *parts
        self.emit(
            span.service, wire.span(self._trace, span.id, parent, kind, span.began, at, *said)
        )

    def _enter(self, event: Event[Any], at: int, parts: bytes, *, claimed: bool) -> None:
        if self._stretch is not None:
            self._close(self._stretch, at, _LOST if claimed and self._is_claimed else b"")
        service = "runner" if claimed else "gateway"
        self._stretch = _Open(event_span(self._id, event.ordinal), at, parts, service)
        self._is_claimed = claimed

    def _accepted(self, event: Event[Any], fact: facts.RunAccepted, at: int) -> None:
        self._whose += attribute(names.CONVERSATION, fact.session)
        self._run.began = at
        self._run.parts += attribute(names.TASK, fact.task_id) + common(names.POOL, fact.pool)
        if above := fact.parent or fact.origin:
            self._parent = run_span(above)
        if fact.origin is not None:
            self._run.parts += attribute(names.ORIGIN, fact.origin)
            self._run.parts += wire.link(self._trace, run_span(fact.origin))
        if fact.room is not None:
            self._whose += attribute(names.ROOM, fact.room.id)
        self._enter(event, at, wire.name("wait queue"), claimed=False)

    def _claimed(self, event: Event[Any], fact: facts.RunClaimed, at: int) -> None:
        title = wire.name("claim" if event.claim == 1 else "resume")
        parts = title + common(names.RUNNER, fact.runner) + common(names.CLAIM, event.claim)
        self._enter(event, at, parts, claimed=True)
        self._free_since = self._free_since or at

    def _released(self, event: Event[Any], fact: facts.RunReleased, at: int) -> None:
        self._enter(event, at, wire.name(f"wait {fact.reason}"), claimed=False)

    def _asked(self, event: Event[Any], fact: Approval, at: int) -> None:
        """Its arguments, reason and answer are real values, and none of them is told."""
        if fact.status == "pending" and fact.id != self._asking:
            self._asking = fact.id
            about = attribute(names.APPROVAL, fact.id) + common(names.TOOL, fact.tool)
            self._enter(event, at, wire.name(f"wait {fact.kind}") + about, claimed=False)
        elif fact.status != "pending" and fact.id == self._asking and self._stretch is not None:
            self._stretch.parts += common(names.APPROVAL_STATUS, fact.status)
            self._enter(event, at, wire.name("wait queue"), claimed=False)
        else:
            self._note(event, at)

    def _forked(self, _: Event[Any], fact: facts.RunForked, __: int) -> None:
        self._run.parts += common(names.FORK_STEP, fact.step)

    def _started(self, _: Event[Any], fact: facts.RunStarted, __: int) -> None:
        fragments = tuple(f"{name}@{version}" for name, version in fact.fragments.items())
        self._prompt = common(names.PROMPT_VERSION, digest(fact.instructions)[:12])
        self._prompt += common(names.FRAGMENTS, fragments)
        self._effects = {tool.name: tool.effect for tool in fact.tools}
        self._alias = self._aliased(fact.model)

    def _switched(self, _: Event[Any], fact: facts.ModelSwitched, __: int) -> None:
        self._alias = self._aliased(fact.model)

    def _aliased(self, alias: str) -> bytes:
        model = self._models.get(alias)
        provider = names.provider_of(model) if model else "custom"
        return common(names.ALIAS, alias) + common(names.PROVIDER, provider)

    def _requested(self, event: Event[Any], fact: facts.ModelRequested, at: int) -> None:
        if fact.aside is None:
            self._end_turn(at)
        span = event_span(self._id, event.ordinal)
        if fact.held.kind == "embedding":
            parts = measures.of_model("embeddings", fact.held.item) + common(
                names.PROVIDER, "openai"
            )
            self._request = _Open(span, at, parts, "memory")
            return
        why = common(names.PURPOSE, fact.aside.purpose) if fact.aside else self._prompt
        parts = measures.of_model("chat", fact.held.item) + common(names.STEP, fact.step)
        self._request = _Open(span, at, parts + why + self._alias)

    def _replied(self, _: Event[Any], fact: facts.ModelReplied, at: int) -> None:
        reply = fact.reply
        self._end_request(at, fact.charge, measures.answered(reply, fact.latency_ms))
        if not fact.aside:
            self._end_turn(at)
            self._steps += 1
            self._free_since = at
            for index, call in enumerate(reply.calls if reply.stop == "tool_calls" else ()):
                span, effect = call_span(self._id, self._steps, index), self._effects.get(call.name)
                self._calls[index] = _Call(
                    span, call.name, effect, attribute(names.TOOL_CALL, call.id)
                )

    def _model_failed(self, _: Event[Any], fact: facts.ModelFailed, at: int) -> None:
        problem = _LOST if fact.lost else wire.failure(fact.error.code, fact.error.message)
        self._end_request(at, fact.charge, problem)

    def _end_request(self, at: int, charge: Charge | None, parts: bytes) -> None:
        if self._request is None or charge is None:
            return  # A past that was copied from another run, whose spans tell it.
        self._close(self._request, at, parts, measures.charged(charge), kind=wire.CLIENT)
        self._request = None
        self.is_over = self._above != self._id

    def _proxy_requested(self, event: Event[Any], fact: ProxyRequested, at: int) -> None:
        parts = measures.of_model("chat", fact.held.item) + self._aliased(fact.alias)
        span = _Open(event_span(self._id, event.ordinal), at, parts)
        self._proxied[fact.held.id] = self._call_span(fact.call), span

    def _proxy_answered(self, _: Event[Any], fact: ProxyAnswered, at: int) -> None:
        if (opened := self._proxied.pop(fact.charge.hold, None)) is not None:
            tool, span = opened
            problem = wire.failure(fact.error.code, fact.error.message) if fact.error else b""
            told = (
                measures.answered(fact.reply, fact.latency_ms),
                measures.charged(fact.charge),
                problem,
            )
            self._close(span, at, *told, kind=wire.CLIENT, parent=tool)

    def _undo_begun(self, _: Event[Any], fact: facts.UndoBegun, at: int) -> None:
        self._end_turn(at)
        self._undoing, self._free_since = fact.idempotency_key, at

    def _call_span(self, index: int) -> bytes:
        if self._undoing:
            return undo_span(self._id, self._undoing)
        return call_span(self._id, self._steps, index)

    def _call(self, index: int, tool: str) -> _Call:
        if (call := self._calls.get(index)) is None:
            call = self._calls[index] = _Call(self._call_span(index), tool, self._effects.get(tool))
        call.began = call.began or self._free_since
        return call

    def _tool_started(self, _: Event[Any], fact: facts.ToolStarted, __: int) -> None:
        self._call(fact.call, fact.tool).effect = fact.effect

    def _tool_finished(self, event: Event[Any], fact: facts.ToolFinished, at: int) -> None:
        if not event.claim:
            self._calls.pop(fact.call, None)
            return
        call = self._call(fact.call, fact.tool)
        call.ended, call.outcome, call.problem = at, fact.outcome, fact.detail
        call.latency_ms += fact.latency_ms
        call.cost += float(fact.charge.usd) if fact.charge else 0
        call.tries += 1
        if (call.tries > 1 or fact.outcome != "ok") and call.tries <= _MOST_EVENTS:
            told: dict[str, wire.Value] = {names.OUTCOME: fact.outcome, names.LEARNT_BY: fact.by}
            title = "interrupted" if fact.lost else "attempt"
            call.parts += wire.event(at, title, told | {"exception.message": fact.detail})
        if call.effect not in ("read", None):  # The next call had to wait for it.
            self._free_since = at

    def _end_turn(self, at: int) -> None:
        for call in self._calls.values():
            self._close(
                _Open(call.id, call.began or self._free_since, call.parts),
                call.ended or at,
                measures.of_tool(call.tool, call.effect, call.outcome),
                common(names.STEP, self._steps),
                common(names.LATENCY, call.latency_ms),
                measures.cost(call.cost) if call.cost else b"",
                b"" if call.outcome == "ok" else wire.failure(call.outcome, call.problem),
            )
        self._calls.clear()

    def _ended(self, _: Event[Any], fact: facts.RunResult, at: int) -> None:
        self.is_over = True
        self._end_turn(at)
        if self._stretch is not None:
            self._close(self._stretch, at)
        self._close(
            self._run,
            at,
            common(names.OPERATION, "invoke_agent"),
            common(names.STATUS, fact.status),
            self._alias,
            self._prompt,
            measures.tokens(fact.usage),
            measures.cost(float(fact.cost_usd)),
            _failure(fact.error) if fact.error else b"",
        )


def _failure(error: ErrorInfo) -> bytes:
    return wire.failure(error.code, "" if error.code in _QUOTES_THE_SENDER else error.message)


_TELLERS: dict[type, Callable[[Story, Event[Any], Any, int], None]] = {
    facts.RunAccepted: Story._accepted,
    facts.RunClaimed: Story._claimed,
    facts.RunReleased: Story._released,
    Approval: Story._asked,
    facts.RunForked: Story._forked,
    facts.UndoBegun: Story._undo_begun,
    facts.RunStarted: Story._started,
    facts.ModelSwitched: Story._switched,
    facts.ModelRequested: Story._requested,
    facts.ModelReplied: Story._replied,
    facts.ModelFailed: Story._model_failed,
    ProxyRequested: Story._proxy_requested,
    ProxyAnswered: Story._proxy_answered,
    facts.ToolStarted: Story._tool_started,
    facts.ToolFinished: Story._tool_finished,
    facts.RunResult: Story._ended,
}
