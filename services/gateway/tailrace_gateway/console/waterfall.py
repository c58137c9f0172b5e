"""A run's events as rows, each with when it began and ended and what it cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from tailrace_gateway.console.wording import counted, in_utc, span, url, words
from tailrace_schemas import facts, proxied
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import Reply, ToolCall
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.routes import RouteDecided
from tailrace_schemas.spending import Charge, Held

type Kind = Literal["model", "tool", "child", "guard", "wait", "crash", "route", "note"]

_WAITS: dict[facts.ReleaseReason, str] = {
    "handover": "Handed over",
    "timer": "Timer",
    "stopped": "Stop switch",
    "stalled": "Runner went silent",
    "incompatible": "No runner fits",
    "outcome_unknown": "Outcome unknown",
    "model_step": "Paused",
    "tool_step": "Paused",
}
_PROXIED = "through the proxy"
_DAY_MS = 86_400_000
_CLOCK_SLACK = timedelta(milliseconds=50)


@dataclass(slots=True)
class Row:
    ordinal: int
    kind: Kind
    title: str
    began: datetime
    ended: datetime | None
    """None while it goes on."""
    note: str = ""
    failed: bool = False
    usd: Decimal | None = None
    money: Literal["spent", "estimated", "held"] = "spent"
    copied: bool = False
    step: int | None = None
    request: int = 1
    link: str | None = None
    details: list[tuple[str, object, int]] = field(default_factory=list)
    """Each with its label, and the ordinal of the event that holds the whole of it."""


class Waterfall:
    def __init__(self, events: Sequence[Event[Fact]]) -> None:
        self.rows: list[Row] = []
        self.steps = 0
        self._open: dict[tuple[str, object], Row] = {}
        self._calls: tuple[ToolCall, ...] = ()
        self._requests: Counter[int] = Counter()
        self._runner: str | None = None
        self._is_copy = False
        self._now = events[0].time
        for self._event in events:
            self._before, self._now = self._now, max(self._now, in_utc(self._event.time))
            self._add(self._event.data)

    @property
    def writing(self) -> int:
        """The ordinal of the request whose reply is awaited, or 0."""
        return row.ordinal if (row := self._open.get(("model", None))) else 0

    def total(self, *money: str) -> Decimal:
        return sum((r.usd for r in self.rows if r.usd and r.money in money), Decimal())

    def _add(self, fact: Fact) -> None:
        match fact:
            case facts.RunAccepted():
                self._is_copy = fact.origin is not None
                if fact.redacted and not self._is_copy:
                    self._mark("guard", "redact", f"input · {', '.join(fact.redacted)}")
                if not self._is_copy:
                    self._wait("Queued")
            case facts.RunClaimed():
                self._claimed(fact)
            case facts.ModelRequested():
                self.steps = max(self.steps, fact.step)
                self._requests[fact.step] += 1
                row = self._begin(("model", None), "model", fact.held.item, fact.held)
                row.step, row.request = fact.step, self._requests[fact.step]
                row.note = fact.aside.purpose if fact.aside else ""
            case facts.ModelReplied():
                self._calls = self._calls if fact.aside else fact.reply.calls
                self._replied(self._end(("model", None), "model", fact.charge), fact.reply)
            case facts.ModelFailed():
                row = self._end(("model", None), "model", fact.charge)
                row.failed, row.note = True, "interrupted" if fact.lost else words(fact.error.code)
                self._tell(row, Error=fact.error.message)
            case proxied.ProxyRequested():
                row = self._begin(("proxy", fact.held.id), "model", fact.held.item, fact.held)
                row.note = _PROXIED
            case proxied.ProxyAnswered():
                row = self._end(("proxy", fact.charge.hold), "model", fact.charge)
                row.failed = fact.error is not None
                self._tell(row, Error=fact.error and fact.error.message)
                if fact.reply:
                    self._replied(row, fact.reply)
            case facts.ToolStarted():
                row = self._begin(("tool", fact.call), "tool", fact.tool, fact.held)
                self._tell(row, Arguments=self._arguments(fact.call, fact.tool), Effect=fact.effect)
            case facts.ToolFinished():
                self._tool_finished(fact)
            case facts.ChildrenRequested():
                for child in fact.children:
                    row = self._begin(("child", child.run), "child", child.agent)
                    row.link = url("runs", child.run)
                    self._tell(row, Input=child.input)
            case facts.ChildFinished(result):
                row = self._end(("child", result.run_id), "child")
                row.usd, row.note = Decimal(result.cost_usd), result.status
                row.failed = result.error is not None
                self._tell(row, Output=result.output, Error=result.error and result.error.message)
            case facts.RunReleased():
                self._runner = None
                if fact.reason in _WAITS:
                    row = self._wait(_WAITS[fact.reason], fact.message)
                    row.failed = fact.reason in ("stalled", "outcome_unknown")
            case Approval():
                self._approval(fact)
            case facts.RunResult():
                for row in self._open.values():
                    row.ended = self._now
                self._open.clear()
            case _:
                self._aside(fact)

    def _aside(self, fact: Fact) -> None:
        match fact:
            case facts.GuardRuled():
                note = " · ".join(filter(None, [words(fact.stage), ", ".join(fact.findings)]))
                row = self._mark("guard", fact.action, note)
                row.failed = fact.action == "block"
                tried = [f"{each.rule} would {each.action}" for each in fact.dry_run]
                self._tell(row, Policy=fact.policy, Rule=fact.rule, Dry_run="\n".join(tried))
            case RouteDecided(routing):
                title = routing.route.harness if routing.route else "No route"
                self._mark("route", title, words(routing.reason)).failed = not routing.route
            case facts.ModelSwitched():
                row = self._mark("note", f"Fallback to {fact.model}", words(fact.reason.code))
                self._tell(row, Reason=fact.reason.message)
            case facts.OutputRejected():
                self._tell(self._mark("guard", "repair", "output schema"), Feedback=fact.feedback)
            case facts.MemoryRecalled():
                row = self._mark("note", "Read from memory", "" if fact.trusted else "untrusted")
                cited = [f"[{each.document}#{each.start}-{each.end}]" for each in fact.passages]
                self._tell(row, Told=fact.message, Sources="\n".join([*fact.memories, *cited]))
            case facts.HistoryCompacted():
                row = self._mark("note", "Summarised", counted(fact.messages, "message"))
                self._tell(row, Summary=fact.summary)
            case facts.ValuesExtracted():
                self._tell(self._mark("guard", "extract", "from quarantine"), Values=fact.content)
            case facts.MessageAdded():
                self._tell(self._mark("note", "Message", fact.by), Text=fact.text)
            case facts.ToolResolved():
                said = "happened" if fact.happened else "did not happen"
                self._tell(self._mark("note", f"{fact.tool} {said}", fact.by), Result=fact.content)
            case facts.RunUndoing():
                self._runner = None
                self._tell(self._mark("note", "Undoing its effects"), Because=fact.error.message)
            case facts.RunForked():
                self._taken_up()
                row = self._mark("note", f"Forked at step {fact.step}", fact.by)
                self._tell(row, Message=fact.message, Instructions=fact.instructions)
            case facts.RunMoved() if self._is_copy:
                self._taken_up()
                self._mark("note", "Continued", fact.by)
            case facts.RunMoved():
                self._runner = None
                self._mark("note", "Moved to the current agent", fact.by)

    def _claimed(self, fact: facts.RunClaimed) -> None:
        if self._runner is not None:
            row = self._mark("crash", "Runner lost", f"{fact.runner} took over")
            row.began, row.failed = self._before, True
            self._tell(row, Lost=self._runner)
        self._runner, self._is_copy = fact.runner, False
        if waited := self._open.pop(("wait", None), None):
            waited.ended = self._now
            self._tell(waited, Runner=fact.runner)

    def _approval(self, asked: Approval) -> None:
        self._runner = None
        title = "Question" if asked.kind == "question" else f"Approval of {asked.tool}"
        if asked.status == "pending" and not asked.notices:
            row = self._wait(title)
            row.link = url("inbox", asked.id)
            self._tell(row, Why=asked.why, Arguments=asked.arguments)
        elif asked.status != "pending":
            row = self._end(("wait", None), "wait")
            row.title = title
            row.note = asked.status + (f" by {asked.decided_by}" if asked.decided_by else "")
            self._tell(row, Approved_instead=asked.edited, Note=asked.note)

    def _replied(self, row: Row, reply: Reply) -> None:
        calls = "\n".join(f"{call.name} {call.arguments}" for call in reply.calls)
        self._tell(row, Text=reply.text, Calls=calls)
        if reply.stop not in ("end", "tool_calls"):
            row.note = reply.stop

    def _tool_finished(self, fact: facts.ToolFinished) -> None:
        has_intent = ("tool", fact.call) in self._open
        row = self._end(("tool", fact.call), "tool", fact.charge)
        if not has_intent:
            took = timedelta(milliseconds=min(max(0, fact.latency_ms), _DAY_MS))
            row.title, row.began = fact.tool, max(self.rows[0].began, self._now - took)
            self._tell(row, Arguments=self._arguments(fact.call, fact.tool))
            self._put_before_its_own(row)
        row.failed = fact.outcome != "ok"
        notes = (
            row.failed and fact.outcome,
            fact.by != "call" and f"by {words(fact.by)}",
            fact.quarantined and "quarantined",
            not fact.trusted and "untrusted",
            fact.retry_at and self._again(in_utc(fact.retry_at)),
        )
        row.note = " · ".join(note for note in notes if note)
        self._tell(row, Result=fact.content, Detail=fact.detail)

    def _put_before_its_own(self, read: Row) -> None:
        """A read is on the record only once it has ended: after the model calls that it made, and
        the verdict on its result."""
        place = len(self.rows) - 1
        while place and self.rows[place - 1].note.startswith((_PROXIED, "tool result")):
            if self.rows[place - 1].began < read.began - _CLOCK_SLACK:
                break
            place -= 1
        self.rows.insert(place, self.rows.pop())

    def _again(self, when: datetime) -> str:
        seconds = (when - self._now).total_seconds()
        return f"again in {span(seconds)}" if seconds > 0 else "tried again"

    def _arguments(self, place: int, tool: str) -> str | None:
        return next((c.arguments for c in self._calls[place : place + 1] if c.name == tool), None)

    def _taken_up(self) -> None:
        self._runner = None
        for row in self.rows:
            row.copied, row.usd, row.ended = True, None, row.ended or self._now
        self._open.clear()

    def _mark(self, kind: Kind, title: str, note: str = "") -> Row:
        self.rows.append(Row(self._event.ordinal, kind, title, self._now, self._now, note))
        return self.rows[-1]

    def _wait(self, title: str, note: str = "") -> Row:
        row = self._begin(("wait", None), "wait", title)
        self._tell(row, Why=note)
        return row

    def _begin(
        self, key: tuple[str, object], kind: Kind, title: str, held: Held | None = None
    ) -> Row:
        if earlier := self._open.get(key):
            earlier.ended = self._now
        row = self._open[key] = self._mark(kind, title)
        row.ended = None
        if held:
            row.usd, row.money = Decimal(held.usd), "held"
        return row

    def _end(self, key: tuple[str, object], kind: Kind, charge: Charge | None = None) -> Row:
        row = self._open.pop(key, None) or self._mark(kind, charge.item if charge else kind)
        row.ended, row.usd = self._now, Decimal(charge.usd) if charge else None
        row.money = "estimated" if charge and charge.estimated else "spent"
        if (usage := charge and charge.usage) and (usage.input_tokens or usage.output_tokens):
            cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
            tokens = f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"
            row.note = " · ".join(filter(None, [row.note, tokens]))
        return row

    def _tell(self, row: Row, **details: object) -> None:
        given = ((words(label), v) for label, v in details.items() if v not in (None, ""))
        row.details += [(label, value, self._event.ordinal) for label, value in given]
