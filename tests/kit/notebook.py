"""The least that stands for the memory service where no server runs: it gives back all it has.

It knows one scope, and neither ranks nor redacts. tests/memory runs agents on the real one.
"""

from dataclasses import dataclass, field

from tailrace.memory.citations import cite
from tailrace_schemas.memory import Hit, Hits
from tailrace_schemas.remembering import (
    Episode,
    Forgotten,
    Recollection,
    Recollections,
    Remembered,
    Terms,
    Values,
)


@dataclass
class Notebook:
    memories: list = field(default_factory=list)
    fields: dict = field(default_factory=dict)
    passages: dict = field(default_factory=dict)

    async def remember(self, asked):
        write, before = asked.write, len(self.memories)
        for each in asked.memories:
            kind = "episode" if isinstance(each, Episode) else "fact"
            about = None, None, None, write.caused_at, None, None, write.provenance
            self.memories.append(Recollection(f"m_{len(self.memories)}", kind, each.text, *about))
        return Remembered([each.id for each in self.memories[before:]])

    async def recall(self, asked):
        return Recollections([m for m in self.memories if asked.recall.kind in (None, m.kind)])

    async def forget(self, asked):
        before = len(self.memories)
        self.memories = [
            m for m in self.memories if asked.ids is not None and m.id not in asked.ids
        ]
        return Forgotten(before - len(self.memories))

    async def profile(self, scope):
        return Values(self.fields)

    async def set_profile(self, asked):
        self.fields |= asked.fields
        return Values(self.fields)

    async def working(self, scope):
        return Values({})

    async def look_up(self, asked):
        return Terms([])

    async def search(self, asked):
        return Hits(
            [
                Hit(name, text, 1, 0, len(text), cite(name, 0, len(text)), None, "", {})
                for name, text in self.passages.items()
            ]
        )
