"""An erased person's words, where another user's run has put them into memory."""

from dataclasses import dataclass
from typing import Any

import asyncpg
from msgspec import structs

from tailrace.memory.memory_ports import WorkingStore
from tailrace.postgres import Connection, Pool
from tailrace.quotes import Quotes
from tailrace_memory import profiles, timeline
from tailrace_memory.catalogue import Collection
from tailrace_memory.writes import shelf_of, tag_of
from tailrace_schemas.remembering import Episode, Provenance
from tailrace_schemas.remembering_calls import Unquote
from tailrace_schemas.retrieval_calls import Scope

_STATED = """
    SELECT id, body, subject, predicate, object FROM statements WHERE collection = $1 AND run = $2
"""
_EPISODES = f"{timeline.SELECT} AND kind = 'episode' AND run = $2"


def scopes_within(reach: Scope) -> list[Scope]:
    """All to which a run of this user, agent and project can write."""
    tenant, users = reach.tenant, dict.fromkeys([reach.user, ""])
    scopes = [Scope(tenant, reach.user)] if reach.user else []
    scopes += [Scope(tenant, user, agent=reach.agent) for user in users]
    return scopes + [Scope(tenant, user, project=reach.project) for user in users if reach.project]


@dataclass(slots=True)
class Quoting:
    """What one scope holds of them."""

    facts: list[str]
    episodes: list[tuple[asyncpg.Record, str]]
    fields: list[tuple[bool, dict[str, Any]]]
    keys: list[str]

    def __bool__(self) -> bool:
        return bool(self.facts or self.episodes or self.fields or self.keys)

    @classmethod
    async def find(
        cls,
        pool: Pool,
        working: WorkingStore,
        scope: Scope,
        collection: Collection | None,
        asked: Unquote,
    ) -> "Quoting":
        quotes, found = Quotes(set(asked.marks), asked.name), cls([], [], [], [])
        if collection is not None:
            for statement, *said in await pool.fetch(_STATED, collection.id, asked.run):
                found.facts += [statement] if quotes.value(said) != said else []
            for row in await pool.fetch(_EPISODES, collection.id, asked.run):
                if (clean := quotes.text(row["body"])) != row["body"]:
                    found.episodes.append((row, clean))
        shelf, person = shelf_of(scope), tag_of(scope.tenant, asked.reach.user)
        for name, held in (await profiles.read(pool, shelf)).items():
            if held.person == person and (value := quotes.value(held.value)) != held.value:
                found.fields.append((held.trusted, {name: value}))
        for key, held in (await working.read(shelf)).items():
            if held.person == person and quotes.value([key, held.value]) != [key, held.value]:
                found.keys.append(key)
        return found

    async def change_values(
        self, db: Connection, working: WorkingStore, scope: Scope, user: str
    ) -> None:
        shelf = shelf_of(scope)
        for trusted, fields in self.fields:
            await profiles.change(db, shelf, tag_of(scope.tenant, user), trusted, fields)
        await working.remove(shelf, self.keys)

    async def change_memories(self, adding: timeline.Adding) -> None:
        """An episode is kept without them. A fact is one claim, and so goes whole."""
        write, ids = adding.write, self.facts + [row["id"] for row, _ in self.episodes]
        gone = await timeline.remove(adding.db, adding.collection, ids, None)
        await adding.graph.remove(shelf_of(write.scope), gone)
        for row, text in self.episodes:
            if row["id"] in gone:  # Otherwise its user has just forgotten it.
                origin = Provenance(row["run"], row["source"], row["trusted"])
                adding.write = structs.replace(write, id=row["id"], provenance=origin)
                await adding.add([Episode(text, row["valid_from"])])
