"""A stand-in for the memory service, so that an agent that declares memory runs in a test."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tailrace.memory.citations import cite
from tailrace_schemas import names
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.remembering import (
    Fact,
    Forgotten,
    Kind,
    Provenance,
    Recollection,
    Recollections,
    Remembered,
    Terms,
    Values,
)
from tailrace_schemas.retrieval import Hit, Hits
from tailrace_schemas.retrieval_calls import Find, Scope


class _Fields:
    """A profile, or working memory."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[Any, Provenance]] = {}

    def change(self, fields: Mapping[str, Any], provenance: Provenance) -> Values:
        merged = self._held | {name: (value, provenance) for name, value in fields.items()}
        self._held = {name: held for name, held in merged.items() if held[0] is not None}
        return self.read()

    def read(self) -> Values:
        values = {name: value for name, (value, _) in self._held.items()}
        return Values(values, tuple(n for n, (_, by) in self._held.items() if not by.trusted))


class _Shelf:
    def __init__(self) -> None:
        self.memories: dict[str, Recollection] = {}
        self.profile, self.working = _Fields(), _Fields()


class FakeMemory:
    """Keeps what runs write, by scope. It ignores the query, and recalls the latest first.

    `documents` are texts by id. Every search of any collection finds them, whole.
    """

    def __init__(self, *, documents: Mapping[str, str] | None = None) -> None:
        self._documents = dict(documents or {})
        self._shelves = defaultdict[Scope, _Shelf](_Shelf)

    @property
    def facts(self) -> list[str]:
        """The text of each fact that is kept, in any scope."""
        kept = (each for shelf in self._shelves.values() for each in shelf.memories.values())
        return [each.text for each in kept if each.kind == "fact"]

    async def remember(self, asked: calls.Remember) -> Remembered:
        write, ids = asked.write, list[str]()
        for place, given in enumerate(asked.memories):
            ids.append(name := f"m_{names.digest(write.id, str(place))[:12]}")
            kind: Kind = "fact" if isinstance(given, Fact) else "episode"
            fact = given if isinstance(given, Fact) else Fact(given.text, valid_from=given.at)
            self._shelves[write.scope].memories[name] = Recollection(
                id=name,
                kind=kind,
                text=fact.text,
                subject=fact.subject,
                predicate=fact.predicate,
                object=fact.object,
                valid_from=fact.valid_from or write.caused_at,
                valid_until=fact.valid_until,
                superseded_by=None,
                provenance=write.provenance,
            )
        return Remembered(ids)

    async def recall(self, asked: calls.Question) -> Recollections:
        latest = reversed(self._shelves[asked.scope].memories.values())
        found = [each for each in latest if asked.recall.kind in (None, each.kind)]
        return Recollections(found[: asked.recall.k])

    async def forget(self, asked: calls.Forget) -> Forgotten:
        memories = self._shelves[asked.write.scope].memories
        if asked.ids is None:
            del self._shelves[asked.write.scope]
            return Forgotten(len(memories))
        return Forgotten(sum(memories.pop(each, None) is not None for each in asked.ids))

    async def profile(self, scope: Scope) -> Values:
        return self._shelves[scope].profile.read()

    async def set_profile(self, asked: calls.SetProfile) -> Values:
        write = asked.write
        return self._shelves[write.scope].profile.change(asked.fields, write.provenance)

    async def working(self, scope: Scope) -> Values:
        return self._shelves[scope].working.read()

    async def set_working(self, asked: calls.SetWorking) -> Values:
        write, change = asked.write, {asked.key: asked.given.value}
        return self._shelves[write.scope].working.change(change, write.provenance)

    async def look_up(self, asked: calls.FindTerms) -> Terms:
        return Terms([])

    async def search(self, asked: Find) -> Hits:
        hits = [
            Hit(name, text, 1.0, 0, len(text), cite(name, 0, len(text)), None, "", {})
            for name, text in self._documents.items()
        ]
        return Hits(hits[: asked.search.k])
