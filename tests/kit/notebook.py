"""The least that stands for the memory service where no server runs: it gives back all it has.

It keeps scopes, and users' episodes, apart as the real one does, but neither ranks nor redacts.
tests/memory runs agents on the real one.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tailrace.memory.citations import cite
from tailrace_schemas.remembering import (
    Episode,
    Forgotten,
    Recollection,
    Recollections,
    Remembered,
    Terms,
    Values,
)
from tailrace_schemas.retrieval import Hit, Hits
from tailrace_schemas.retrieval_calls import Scope


@dataclass
class Notebook:
    memories: list = field(default_factory=list)
    writes: dict = field(default_factory=dict)
    profiles: dict = field(default_factory=lambda: defaultdict(dict))
    passages: dict = field(default_factory=dict)

    async def remember(self, asked):
        write, before = asked.write, len(self.memories)
        for each in asked.memories:
            name, kind = f"m_{len(self.writes)}", "episode" if isinstance(each, Episode) else "fact"
            about = None, None, None, write.caused_at, None, None, write.provenance
            self.memories.append(Recollection(name, kind, each.text, *about))
            self.writes[name] = write
        return Remembered([each.id for each in self.memories[before:]])

    def _in(self, scope):
        return [m for m in self.memories if self.writes[m.id].scope == scope]

    async def recall(self, asked):
        return Recollections(
            [
                m
                for m in self._in(asked.scope)
                if asked.recall.kind in (None, m.kind)
                and (m.kind == "fact" or asked.reader in (None, self.writes[m.id].person))
            ]
        )

    async def forget(self, asked):
        gone = [
            m
            for m in self._in(asked.write.scope)
            if (asked.ids is None or m.id in asked.ids)
            and (not asked.only_own or self.writes[m.id].person == asked.write.person)
        ]
        self.memories = [m for m in self.memories if m not in gone]
        return Forgotten(len(gone))

    async def profile(self, scope):
        return Values(self.profiles[scope])

    async def set_profile(self, asked):
        self.profiles[asked.write.scope] |= asked.fields
        return await self.profile(asked.write.scope)

    async def working(self, scope):
        return Values({})

    async def look_up(self, asked):
        return Terms([])

    async def search(self, asked):
        if asked.key.scope != Scope(asked.key.scope.tenant):  # The passages are a tenant's.
            return Hits([])
        return Hits(
            [
                Hit(name, text, 1, 0, len(text), cite(name, 0, len(text)), None, "", {})
                for name, text in self.passages.items()
            ]
        )
