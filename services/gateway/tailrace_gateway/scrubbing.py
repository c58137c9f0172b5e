"""Taking one person's name and words out of the events of another's run. No I/O.

What the journal attributes to the person goes whole. Everywhere else, what repeats it goes. No
event is added or dropped, and no key, amount or status changes, so the run stands as it stood.
"""

from collections.abc import Callable, Container, Iterator, Sequence, Set
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from tailrace.engine.fold import replay
from tailrace.engine.rooms import attributed
from tailrace.engine.state import CallState, RunState
from tailrace.guards import restore
from tailrace.quotes import Quotes, marks_in, marks_of, strings_in
from tailrace_gateway.voices import speaker_of, voice_of
from tailrace_schemas import facts, names
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import Reply, ToolResult, ToolSpec, UserMessage
from tailrace_schemas.erasure import ERASED
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.phrases import Phrases

PROSE = frozenset(
    {
        *("input", "prompt", "instructions", "text", "shown", "native", "output", "summary"),
        *("arguments", "content", "preface", "detail", "business_key", "key", "added", "branch"),
        *("message", "feedback", "why", "note", "edited"),
    }
)
"""The fields, of any fact or part of one, in which a person or a model may have written."""


def _mapped(value: Any, change: Callable[[str, Any], Any]) -> Any:
    """With `change` applied to each field of prose, at any depth."""
    match value:
        case Phrases() | ToolSpec() | UserMessage(recap=False):  # The last is the user's own.
            return value
        case Struct():
            fields = structs.asdict(value).items()
            changed = {n: change(n, v) if n in PROSE else _mapped(v, change) for n, v in fields}
            return structs.replace(value, **changed)
        case tuple():
            return tuple(_mapped(each, change) for each in value)
        case dict() if any(isinstance(each, Struct) for each in value.values()):
            return {name: _mapped(each, change) for name, each in value.items()}
    return value


def _prose_in(fact: Fact) -> list[str]:
    found: list[str] = []
    _mapped(fact, lambda _, value: found.extend(strings_in(value)))
    return found


def _said_in_room(fact: Fact) -> tuple[str, str] | None:
    """The person, and the text, of a message that a run heard."""
    if isinstance(fact, facts.MessageAdded) and fact.seq:
        with suppress(ValueError, KeyError):
            return fact.by, msgspec.json.decode(fact.text, type=dict[str, str])["text"]
    return None


def _result_mark(call_id: str, content: str) -> int:
    """Finds a call's result in the session's later runs, however short it is."""
    return int(names.digest(call_id, content)[:15], 16)


class Scrubbing:
    """Of one run. `erased_entries` are the places in its room that now hold nothing."""

    def __init__(
        self, events: Sequence[Event[Fact]], user: str, erased_entries: Container[int] = ()
    ) -> None:
        self.state = replay(events)
        self._events = events
        self._user = user
        self._voice = voice_of(self.state.tenant, user)
        self._erased_entries = erased_entries
        task = self.state.accepted
        self._is_own_task = task.parent is None and not (task.room and task.room.handed_by)
        self._said: dict[int, int] = {}
        """Each mark of the person's words, and the place of the event that first has it."""
        self._place = 0
        self._settled: dict[int, str] = {}
        self._reply = Reply("end")
        self._facts: list[Fact] = []
        for self._place, event in enumerate(events):
            self._facts.append(self._without_their_part(event.data))
        self._setup = next((f for f in self._facts if isinstance(f, facts.RunStarted)), None)
        looking = Quotes((), user)
        looking.value(list(self._own_words()))
        self.name_is_a_word = looking.found_name
        """The run's user or its agent's author wrote it too, as they would "the" or "admin"."""

    def marks(self) -> set[int]:
        """Of what the person brought into the run, and did not just repeat."""
        marks, unnamed = set(self._said), self.quotes(frozenset()).text
        for place, fact in enumerate(self._facts[: max(self._said.values(), default=0)]):
            earlier = map(unnamed, _prose_in(fact))
            marks -= {m for m in marks_in(earlier, marks) if self._said[m] > place}
        return marks

    def _own_words(self) -> Iterator[str]:
        """The user's and the agent's author's, which stay even if the person said the same."""
        state = self.state
        if self._is_own_task:
            yield from strings_in(state.accepted.input)
        if state.joined is not None:
            told = (m for m in state.joined.messages if isinstance(m, UserMessage))
            yield from (message.text for message in told if not message.recap)
        if setup := self._setup:
            if self._is_own_task:  # Otherwise they may have been made from the person's words.
                yield setup.instructions
            yield msgspec.json.encode([setup.tools, setup.output_schema]).decode()

    def quotes(self, marks: Set[int]) -> Quotes:
        spared = marks_in(self._own_words(), marks)
        return Quotes(marks, self._user, spared, name_is_a_word=self.name_is_a_word)

    def scrubbed(self, quotes: Quotes, marks: Set[int]) -> list[Event[Fact]] | None:
        """None if there is nothing to take out."""
        clean = [self._without_quotes(fact, quotes, marks) for fact in self._facts]
        if clean == [event.data for event in self._events]:
            return None
        # A provider's signed reasoning binds the words that have gone, and may hold them encrypted.
        clean = [_mapped(fact, lambda n, v: None if n == "native" else v) for fact in clean]
        events = [structs.replace(e, data=f) for e, f in zip(self._events, clean, strict=True)]
        return _with_spoilt_calls_barred(self.state, events)

    def _note(self, said: str, *, however_short: bool = False) -> None:
        real = (value for name, value in self.state.placeholders.items() if name in said)
        for mark in marks_of(said, however_short=however_short).union(*map(marks_of, real)):
            self._said.setdefault(mark, self._place)

    def _gone(self, said: str | None) -> str | None:
        self._note(said or "")
        return said and ERASED

    def _without_their_part(self, fact: Fact) -> Fact:
        match fact:
            case facts.ModelReplied(aside=False):
                self._reply = fact.reply
            case facts.MemoryRecalled():
                return self._recalled(fact)
            case facts.ToolFinished() if fact.call in self._settled:
                return self._told(fact, self._settled.pop(fact.call))
            case facts.MessageAdded() if fact.seq:
                return self._heard(fact)
        if speaker_of(fact) != self._user:
            return fact
        changes: dict[str, Any] = {}
        match fact:
            case Approval():
                changes = {"note": self._gone(fact.note), "edited": self._edits(fact)}
                if fact.status != "approved" and fact.note:
                    self._settled[fact.call] = fact.note
            case facts.ToolResolved():
                changes = {"content": self._gone(fact.content)}
                if fact.happened:
                    self._settled[fact.call] = fact.content
            case facts.RunForked():
                changes = {n: self._gone(getattr(fact, n)) for n in ("message", "instructions")}
            case facts.MessageAdded():
                changes = {"text": self._gone(fact.text)}
        for field in {"by", "decided_by"}.intersection(fact.__struct_fields__):
            changes[field] = ERASED + getattr(fact, field).removeprefix(self._user)
        return structs.replace(fact, **changes)

    def _edits(self, approval: Approval) -> dict[str, Any] | None:
        if approval.edited is None:
            return None
        theirs = {n: v for n, v in approval.edited.items() if approval.arguments.get(n) != v}
        for name, value in theirs.items():
            for said in strings_in(value):
                self._note(said)
            if not all(map(marks_of, strings_in(value))):  # Too short to be known but by its name.
                self._note(msgspec.json.encode({name: value}).decode(), however_short=True)
        return approval.edited | dict.fromkeys(theirs, ERASED)

    def _told(self, fact: facts.ToolFinished, said: str) -> Fact:
        """The result in which the model got the person's answer, or their reason for a denial."""
        if fact.call < len(self._reply.calls):
            whole = _result_mark(self._reply.calls[fact.call].id, fact.preface + fact.content)
            self._said.setdefault(whole, self._place)
        before, found, after = fact.content.rpartition(said) if said else ("", "", "")
        is_denial = found and fact.outcome == "denied"
        return structs.replace(fact, content=before + ERASED + after if is_denial else ERASED)

    def _heard(self, fact: facts.MessageAdded) -> Fact:
        heard = _said_in_room(fact)
        if fact.by == self._user and not fact.text.startswith('{"agent"'):
            self._note(heard[1] if heard else "")
        elif fact.seq not in self._erased_entries or fact.by == ERASED:
            return fact
        elif fact.text.startswith('{"agent"'):  # An answer to the person.
            return structs.replace(fact, text=attributed("agent", fact.by, ERASED))
        return structs.replace(fact, by=ERASED, text=attributed("person", ERASED, ERASED))

    def _recalled(self, fact: facts.MemoryRecalled) -> Fact:
        theirs = [quote for quote in fact.quotes if quote.author == self._voice]
        if not theirs:
            return fact
        for quote in theirs:
            for said in (quote.line, *quote.parts):
                self._note(said)
        lines = set[int]().union(*(marks_of(quote.line, however_short=True) for quote in theirs))
        others = tuple(quote for quote in fact.quotes if quote.author != self._voice)
        return structs.replace(fact, message=Quotes(lines).text(fact.message), quotes=others)

    def _without_quotes(self, fact: Fact, quotes: Quotes, marks: Set[int]) -> Fact:
        kept: tuple[str, ...] = ()
        match fact:
            case facts.RunAccepted() if self._is_own_task:
                kept = ("input",)
            case facts.RunStarted() if self._is_own_task:
                kept = ("prompt", "instructions") if fact is self._setup else ("prompt",)
            case facts.MessageAdded() if fact.seq and fact.text.startswith('{"person"'):
                kept = ("text",)  # People's own messages stay, as they do in the room.
            case facts.SessionJoined():
                fact = structs.replace(fact, messages=tuple(_unanswered(fact, marks)))
            case facts.MemoryRecalled():
                cleaned = (
                    facts.Quote(each.author, quotes.text(each.line), quotes.value(each.parts))
                    for each in fact.quotes
                )
                fact = structs.replace(fact, quotes=tuple(cleaned))
        if isinstance(fact, facts.SessionJoined | facts.GuardRuled):
            real = {name: quotes.text(value) for name, value in fact.placeholders.items()}
            fact = structs.replace(fact, placeholders=real)

        def change(name: str, value: Any) -> Any:
            return value if name in kept or isinstance(value, int) else quotes.value(value)

        clean: Fact = _mapped(fact, change)
        return clean


def _unanswered(joined: facts.SessionJoined, marks: Set[int]) -> Iterator[Any]:
    for each in joined.messages:
        is_theirs = (
            isinstance(each, ToolResult) and _result_mark(each.call_id, each.content) in marks
        )
        yield structs.replace(each, content=ERASED) if is_theirs else each


def _with_spoilt_calls_barred(before: RunState, events: list[Event[Fact]]) -> list[Event[Fact]]:
    """A call that is yet to be made must not be made with what is left of its arguments."""
    after = replay(events)

    def real(state: RunState, call: CallState) -> str:
        return restore(call.call.arguments, state.placeholders, True)

    spoilt = {
        old.index
        for old, new in zip(before.calls, after.calls, strict=True)
        if old.phase != "done" and old.undoes is None and real(before, old) != real(after, new)
    }
    for place in reversed(range(len(events) if spoilt else 0)):
        if isinstance(fact := events[place].data, facts.ModelReplied) and not fact.aside:
            calls = tuple(
                structs.replace(call, erased=True) if index in spoilt else call
                for index, call in enumerate(fact.reply.calls)
            )
            barred = structs.replace(fact, reply=structs.replace(fact.reply, calls=calls))
            events[place] = structs.replace(events[place], data=barred)
            break
    return events
