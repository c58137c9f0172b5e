"""`ctx.memory`: the memory of the run's own scope. What is read from it marks the run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from datetime import datetime
from itertools import count, zip_longest
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET, structs

from tailrace.engine.state import RunState
from tailrace.errors import AccessDenied, InvalidInput, ModelError, NotFound, Unavailable
from tailrace.memory import wording
from tailrace.memory.memory_ports import Memories
from tailrace.recorder import Recorder
from tailrace.scrubber import scrub
from tailrace.tasks import until_available
from tailrace_schemas import names
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import MemoryForgotten, MemoryRecalled, Passage, Quote
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.remembering import (
    Episode,
    Fact,
    Kind,
    Provenance,
    Recall,
    Recollection,
    Remembered,
    Term,
    Values,
    WorkingValue,
)
from tailrace_schemas.retrieval import Hit, Search
from tailrace_schemas.retrieval_calls import CollectionKey, Find, Scope

if TYPE_CHECKING:
    from tailrace.memory.declaration import Memory

type _Change = calls.Remember | calls.SetProfile | calls.SetWorking | calls.Forget


def scope_of(declared: "Memory", state: RunState) -> Scope | None:
    """Where the run writes. None if it has no user, or no project, to keep the memory of.

    Each user has a part of their own in an agent's or a project's memory. Once their words are in
    another's run, its model can reword them, and no erasure can follow that. For the same reason a
    run in a room has none.
    """
    if state.accepted.room is not None:
        return None
    user = "" if declared.across_users else state.user
    match declared.scope:
        case "user" if state.user:
            return Scope(state.tenant, user=state.user)
        case "project" if state.accepted.project:
            return Scope(state.tenant, user, project=state.accepted.project)
        case "agent":
            return Scope(state.tenant, user, agent=state.agent)
    return None


def marking(
    memories: Iterable[Recollection] = (),
    hits: Iterable[Hit] = (),
    vouched: bool = True,
    quotes: Iterable[Quote] = (),
) -> MemoryRecalled:
    found = list(memories)
    passages = tuple(Passage(hit.document_id, hit.start, hit.end) for hit in hits)
    trusted = vouched and not passages and all(each.provenance.trusted for each in found)
    return MemoryRecalled(trusted, tuple(each.id for each in found), passages, "", tuple(quotes))


def quotes_of(memories: Iterable[Recollection]) -> list[Quote]:
    return [
        Quote(each.author, wording.stated(each), (each.text, each.object or ""))
        for each in memories
        if each.author
    ]


def quotes_among(read: Values, shown: Iterable[str]) -> list[Quote]:
    authors, values = read.authors or {}, read.values
    return [
        Quote(authors[n], wording.of_value(n, values[n]), tuple(wording.words_in(values[n])))
        for n in shown
        if n in authors
    ]


class RunMemory:
    """Each call waits out an outage."""

    def __init__(
        self, declared: "Memory", port: Memories, recorder: Recorder, phrases: Phrases
    ) -> None:
        self.declared = declared
        self.scope = scope_of(declared, recorder.state)
        self._port = port
        self._recorder = recorder
        self._state = recorder.state
        self._phrases = phrases
        self._source, self._key, self._writes = "tool", "", count()
        self._marks = True

    def for_step(self, source: str, key: str, *, marks: bool = True) -> "RunMemory":
        """A step that is tried again makes the same writes under the same ids."""
        step = copy(self)
        step._source, step._key, step._writes, step._marks = source, key, count(), marks
        return step

    @property
    def phrases(self) -> Phrases:
        return self._phrases if self._state.needs_setup else self._state.started.phrases

    @property
    def said_at(self) -> datetime:
        """When the task came, from which whatever is remembered was learnt."""
        return self._state.accepted.learns_from or self._state.accepted_at

    async def recall(
        self, query: str, k: int = 10, *, kind: Kind | None = None, as_of: datetime | None = None
    ) -> list[Recollection]:
        recall = Recall(query, k, kind, as_of, now=self._recorder.clock.now())
        questions = [calls.Question(scope, recall, self._state.user) for scope in self._readable()]
        answers = await together(*(self._ask(self._port.recall, each) for each in questions))
        if found := _in_turn(answer.memories for answer in answers)[:k]:
            self._mark(marking(found, quotes=quotes_of(found)))
        return found

    async def search(self, query: str, k: int = 5) -> list[Hit]:
        """The best of each declared collection, in turn."""
        if not query.strip():
            return []
        tenant, search = Scope(self._state.tenant), Search(query, k)
        finds = [Find(CollectionKey(tenant, name), search) for name in self.declared.collections]
        answers = await together(*(self._ask(self._port.search, find) for find in finds))
        if hits := _in_turn(answer.hits for answer in answers)[: max(k, len(finds))]:
            self._mark(marking(hits=hits))
        return hits

    async def look_up(self, text: str) -> list[Term]:
        asked = calls.FindTerms(self._state.tenant, text)
        if terms := (await self._ask(self._port.look_up, asked)).terms:
            self._mark(marking())
        return terms

    async def profile(self) -> Values:
        return await self._values(self._port.profile)

    async def working(self) -> Values:
        return await self._values(self._port.working)

    async def remember(self, *memories: str | Fact | Episode) -> Remembered:
        given = [Fact(each) if isinstance(each, str) else each for each in memories]
        return await self._change(self._port.remember, calls.Remember(self._write(), given))

    async def set_profile(self, fields: Mapping[str, Any]) -> None:
        await self._change(self._port.set_profile, calls.SetProfile(self._write(), dict(fields)))

    async def set_working(self, key: str, value: object, *, ttl: float = 3600) -> None:
        asked = calls.SetWorking(self._write(), key, WorkingValue(value, ttl))
        await self._change(self._port.set_working, asked)

    async def forget(self, *ids: str) -> int:
        """In a shared scope, this and `clear` remove only what the run's own user wrote."""
        return await self._forget(ids)

    async def clear(self) -> int:
        return await self._forget(None)

    async def _forget(self, ids: tuple[str, ...] | None) -> int:
        write = self._write()
        if not write.person:  # It would be what the product itself wrote.
            raise AccessDenied("A run with no user has nothing of its own to forget.")
        self._recorder.record(MemoryForgotten())
        asked = calls.Forget(write, ids, only_own=True)
        return (await self._change(self._port.forget, asked)).count

    def _own(self) -> Scope:
        if self.scope is None:
            raise NotFound(f"This run has no {self.declared.scope or 'scope'}, and so no memory.")
        return self.scope

    def _readable(self) -> list[Scope]:
        """A user's part of a shared scope comes with the part that is common to all."""
        own = self._own()
        is_a_part = own.user and (own.agent or own.project)
        return [own, structs.replace(own, user="")] if is_a_part else [own]

    def _write(self) -> calls.Write:
        state, task = self._state, self._state.accepted
        step = state.accepted_at.isoformat(), self._source, self._key, str(next(self._writes))
        run = task.parent if task.learns_from else state.run
        return calls.Write(
            self._own(),
            names.digest(state.run, *step),
            self.said_at,
            state.user,
            state.agent,
            Provenance(run, self._source, not state.has_read_outsiders),
        )

    async def _values(self, method: Callable[[Scope], Awaitable[Values]]) -> Values:
        """The user's own value hides a common one of the same name."""
        parts = await together(*(self._ask(method, scope) for scope in self._readable()))
        holders = {name: part for part in reversed(parts) for name in part.values}
        untrusted = tuple(name for name, part in holders.items() if name in part.untrusted)
        common = parts[-1].authors or {}
        authors = {name: common[name] for name in common if holders[name] is parts[-1]}
        values = {name: part.values[name] for name, part in holders.items()}
        read = Values(values, untrusted, authors or UNSET)
        if holders:
            self._mark(marking(vouched=not untrusted, quotes=quotes_among(read, values)))
        return read

    def _mark(self, fact: MemoryRecalled) -> None:
        if self._marks:
            self._recorder.record(fact)

    async def _change[Asked: _Change, Answer](
        self, method: Callable[[Asked], Awaitable[Answer]], asked: Asked
    ) -> Answer:
        """Through JSON, which checks its limits and takes out any secret that the code holds."""
        try:
            text = scrub(msgspec.json.encode(asked).decode(), self._state.tenant)
            asked = structs.replace(msgspec.json.decode(text, type=type(asked)), write=asked.write)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"That cannot be remembered: {error}") from None
        return await self._ask(method, asked)

    async def _ask[Asked, Answer](
        self, method: Callable[[Asked], Awaitable[Answer]], asked: Asked
    ) -> Answer:
        async def attempt() -> Answer:
            try:
                return await method(asked)
            except ModelError as error:  # From the provider of embeddings.
                if error.code is ErrorCode.MODEL_UNAVAILABLE:
                    raise Unavailable(error.message) from None
                raise

        return await until_available(attempt, self._recorder.rng)


def _in_turn[Item](rankings: Iterable[list[Item]]) -> list[Item]:
    """Scores mean nothing from one ranking to the next."""
    return [item for place in zip_longest(*rankings) for item in place if item is not None]


async def together(*reads: Awaitable[Any]) -> list[Any]:
    """If one fails the rest are stopped, since they could otherwise wait for ever."""
    running = [asyncio.ensure_future(read) for read in reads]
    try:
        return await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
