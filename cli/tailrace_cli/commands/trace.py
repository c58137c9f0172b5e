"""A run's events as lines for people to read."""

import json
import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tailrace_cli.commands.terminal import count, duration, one_line
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import ToolCall, Usage
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tailrace_schemas.routes import RouteDecided
from tailrace_schemas.spending import Charge

_EXCERPT = 160
_DOT = " · "
_QUEUED = "queued: it needs a free runner, and no stop switch on"

_OUTCOME_STYLES = {"ok": "green", "unknown": "bold red", "retryable": "yellow"}
_LEARNT = {
    "reconcile": "learnt by reconcile",
    "person": "said by a person",
    "earlier_call": "done by an earlier call, not repeated",
}
_WAITS = {
    "handover": "for another runner, as this one is shutting down",
    "timer": "for a timer",
    "stopped": "for the stop switch to be turned off",
    "stalled": "for another runner, as this one went silent",
    "incompatible": "for a runner whose agent fits this run",
    "outcome_unknown": "for a person, as a write may or may not have happened",
    "children": "for its child runs",
    "model_step": "to be advanced to its next model call",
    "tool_step": "to be advanced to its next tool call",
}


@dataclass(frozen=True, slots=True)
class _Step:
    label: str
    style: str
    lines: list[Text]


class Trace:
    """Takes a run's events in order, and remembers what later ones refer to."""

    def __init__(self, *, full: bool = False) -> None:
        self._limit = sys.maxsize if full else _EXCERPT
        self._began: datetime | None = None
        self._calls: tuple[ToolCall, ...] = ()
        self._claimed = False
        self.waiting_for: facts.ReleaseReason | Literal["approval"] | None = None
        """Why the run was last let go, until it makes progress again."""
        self.model_calls = 0
        self.seconds = 0.0
        self.activity = _QUEUED
        """What the run is doing after the latest event."""

    def add(self, event: Event[Fact]) -> RenderableType | None:
        self._began = self._began or event.time
        self.seconds = max(self.seconds, (event.time - self._began).total_seconds())
        self.activity = "running"
        if not isinstance(event.data, facts.RunClaimed | facts.RunReleased | facts.ChildFinished):
            self.waiting_for = None
        step = self._step(event)
        if step is None:
            return None
        if redacted := getattr(event.data, "redacted", ()):
            step.lines.append(one_line(f"redacted: {', '.join(redacted)}", "magenta"))
        row = Table.grid(padding=(0, 2, 0, 0))
        row.add_column(width=7, justify="right", style="dim")
        row.add_column(width=8, style=step.style)
        row.add_column(overflow="fold")
        clock = f"{self.seconds:.2f}s" if self.seconds < 1000 else duration(self.seconds)
        row.add_row(clock, step.label, Text("\n").join(step.lines))
        return row

    def _step(self, event: Event[Fact]) -> _Step | None:
        match fact := event.data:
            case facts.RunAccepted():
                self.activity = "waiting for its turn" if fact.joins_session else _QUEUED
                about = _facts(
                    event.agent,
                    f"tenant {event.tenant}",
                    event.user and f"user {event.user}",
                    fact.session and f"session {fact.session}",
                    fact.parent and f"child of {fact.parent}",
                    fact.origin and f"takes up {fact.origin}",
                )
                return _Step("task", "bold", [about, self._excerpt(fact.input)])
            case facts.RunClaimed():
                return self._claim(event, fact)
            case facts.RunStarted():
                about = _facts(
                    f"version {event.agentversion}",
                    f"model {fact.model}",
                    f"ceiling ${fact.ceiling_usd}",
                )
                return _Step("start", "bold", [about])
            case facts.ModelRequested():
                self.activity = f"waiting for {fact.held.item}"
            case facts.ModelReplied():
                return self._reply(fact)
            case facts.ModelFailed(lost=True):
                about = _facts(fact.charge.item, "interrupted", _cost(fact.charge))
                return _Step("model", "yellow", [about])
            case facts.ModelFailed():
                retry = _retry(event, fact.retry_at)
                about = _facts(fact.charge.item, fact.error.code, _cost(fact.charge), retry)
                label = "retry" if fact.retry_at else "model"
                return _Step(label, "yellow", [about, one_line(fact.error.message, "dim")])
            case ProxyAnswered(charge, reply=reply, error=error):
                self.model_calls += 1
                code = error.code if error else None
                lines = [_facts(charge.item, "for a tool", code, _cost(charge))]
                if words := error.message if error else reply and reply.text:
                    lines.append(self._excerpt(words))
                return _Step("proxy", "yellow" if error else "cyan", lines)
            case ProxyRequested():
                self.activity = f"waiting for {fact.held.item}, in a tool"
            case facts.OutputRejected():
                about = Text("the answer did not fit the schema")
                return _Step("repair", "yellow", [about, self._excerpt(fact.feedback)])
            case facts.ToolStarted():
                self.activity = f"running {fact.tool}"
            case facts.ToolFinished():
                return self._tool(event, fact)
            case facts.ToolResolved():
                verdict = "happened" if fact.happened else "did not happen"
                return _Step(
                    "resolved", "bold", [one_line(f"{fact.tool} {verdict}, says {fact.by}")]
                )
            case facts.RunReleased():
                self._claimed = False
                self.activity = f"waiting {_WAITS[fact.reason]}"
                again, self.waiting_for = (
                    self.waiting_for == fact.reason and fact.reason in ("incompatible", "children"),
                    fact.reason,
                )
                if again:
                    return None
                why = [one_line(fact.message, "dim")] if fact.message else []
                return _Step("wait", "yellow", [Text(_WAITS[fact.reason]), *why])
            case Approval():
                return self._approval(fact)
            case facts.RunUndoing():
                self._claimed, self.activity = False, "undoing its effects"
                return _Step("undo", "yellow", [one_line(fact.error.message)])
            case facts.RunForked():
                return _Step("fork", "bold", [one_line(f"at step {fact.step}, by {fact.by}")])
            case facts.MessageAdded():
                return _Step("message", "bold", [one_line(fact.by), self._excerpt(fact.text)])
            case facts.RunMoved():
                return _Step("moved", "bold", [one_line(f"to the current agent, by {fact.by}")])
            case facts.SessionJoined():
                self.activity = _QUEUED
                after = f"{count(len(fact.messages), 'message')} so far"
                return _Step(
                    "session", "bold", [_facts(after, fact.previous and f"after {fact.previous}")]
                )
            case facts.ChildrenRequested():
                asked = [_facts(child.run, child.agent, child.model) for child in fact.children]
                return _Step("children", "bold", asked)
            case facts.ChildFinished(result):
                error = result.error
                about = _facts(result.run_id, result.status, f"${result.cost_usd}")
                said = self._excerpt(error.message if error else result.output)
                return _Step("child", "red" if error else "green", [about, said])
            case _:
                return _aside(fact)
        return None

    def _approval(self, approval: Approval) -> _Step:
        self._claimed = False
        if approval.status != "pending":
            by = f" by {approval.decided_by}" if approval.decided_by else ""
            said = [self._excerpt(each) for each in (approval.edited, approval.note) if each]
            return _Step("person", "bold", [one_line(f"{approval.status}{by}"), *said])
        self.activity = "waiting for a person"
        if approval.notices:
            return _Step("ask", "yellow", [Text(approval.notices[-1])])
        self.waiting_for = "approval"
        lines = [_facts(approval.id, approval.tool), self._excerpt(approval.arguments)]
        return _Step("ask", "yellow", [*lines, one_line(approval.why, "dim")])

    def _claim(self, event: Event[Fact], fact: facts.RunClaimed) -> _Step | None:
        held_by_another, self._claimed = self._claimed, True
        if held_by_another:
            about = one_line(f"by runner {fact.runner}, as the last one went away")
            return _Step("takeover", "yellow", [about])
        # A run that fits no runner is offered again and again, which is one wait, not many.
        if event.claim > 1 and self.waiting_for != "incompatible":
            return _Step("resumed", "bold", [one_line(f"by runner {fact.runner}")])
        return None

    def _reply(self, fact: facts.ModelReplied) -> _Step:
        if not fact.aside:
            self._calls = fact.reply.calls
        charge = fact.charge
        self.model_calls += charge is not None
        about = _facts(
            charge.item if charge else "from the earlier run",
            "outside the conversation" if fact.aside else None,
            tokens(charge.usage) if charge and charge.usage else None,
            duration(fact.latency_ms / 1000),
            _cost(charge),
            None if fact.reply.stop in ("end", "tool_calls") else fact.reply.stop,
        )
        said = [self._excerpt(fact.reply.text)] if fact.reply.text and self._calls else []
        return _Step("model", "cyan", [about, *said])

    def _tool(self, event: Event[Fact], fact: facts.ToolFinished) -> _Step:
        arguments = self._calls[fact.call].arguments if fact.call < len(self._calls) else ""
        head = Text.assemble(
            one_line(fact.tool, "bold", limit=_EXCERPT),
            " ",
            one_line(arguments, limit=self._limit),
            _DOT,
            (fact.outcome, _OUTCOME_STYLES.get(fact.outcome, "red")),
            _DOT,
            _facts(
                _learnt(fact) or duration(fact.latency_ms / 1000),
                _cost(fact.charge),
                _retry(event, fact.retry_at),
            ),
        )
        said = [self._excerpt(text) for text in (fact.content, fact.detail) if text]
        return _Step("tool", "blue", [head, *said])

    def _excerpt(self, value: object) -> Text:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return one_line(text, "dim", limit=self._limit)


def _aside(fact: Fact) -> _Step | None:
    """What the kit did between the run's steps."""
    match fact:
        case facts.GuardRuled(action=action, dry_run=dry_run) if dry_run or fact.rule:
            tried = (f"dry run: {each.rule} would {each.action}" for each in dry_run)
            return _Step("guard", "magenta", [_facts(fact.stage, action, fact.rule, *tried)])
        case facts.MemoryRecalled():
            ids, passages = " ".join(fact.memories), count(len(fact.passages), "passage")
            origin = None if fact.trusted else "of untrusted origin"
            return _Step("memory", "bold", [_facts("read", ids, passages, origin)])
        case RouteDecided(routing):
            route = routing.route
            where = [route.harness, route.model] if route else [routing.action]
            limit = f"up to {duration(routing.timeout)}"
            about = _facts(routing.profile, *where, routing.permissions, limit, routing.reason)
            others = ", ".join(f"{each.harness} ({each.reason})" for each in routing.rejected)
            return _Step(
                "route", "bold" if route else "red", [about, one_line(f"not {others}", "dim")]
            )
        case facts.ModelSwitched():
            return _Step("fallback", "yellow", [_facts(f"to {fact.model}", fact.reason.code)])
        case facts.ResultsStored():
            cut = f"{count(len(fact.results), 'long result')} cut short, to be read in pages"
            return _Step("history", "bold", [Text(cut)])
        case facts.HistoryCompacted():
            return _Step("history", "bold", [Text(f"{count(fact.messages, 'message')} summarised")])
        case facts.ValuesExtracted(ok=ok):
            found = "values read" if ok else "no values could be read"
            return _Step("extract", "blue", [Text(f"{found} from a quarantined result")])
    return None


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{count(usage.input_tokens, 'token')} in{cached}, {usage.output_tokens:,} out"


def _learnt(fact: facts.ToolFinished) -> str | None:
    if fact.by == "earlier_call" and fact.outcome != "ok":
        return "begun by an earlier call, not repeated"
    return _LEARNT.get(fact.by)


def _facts(*parts: str | None) -> Text:
    return one_line(_DOT.join(filter(None, parts)))


def _cost(charge: Charge | None) -> str | None:
    return f"${charge.usd}{' (estimated)' if charge.estimated else ''}" if charge else None


def _retry(event: Event[Fact], at: datetime | None) -> str | None:
    return f"again in {duration(max(0.0, (at - event.time).total_seconds()))}" if at else None
