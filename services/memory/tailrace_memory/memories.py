"""The four kinds of memory as one plain class. Any number of them may share one database."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import timedelta

import msgspec
from msgspec import UNSET, structs

from tailrace.errors import InvalidInput, NotFound, RequestError
from tailrace.memory.memory_ports import GraphStore, Held, WorkingStore
from tailrace.memory.memory_remote import ERASE
from tailrace.ports import Guardrail
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_memory import catalogue, profiles, timeline, vocabulary, working_postgres, writes
from tailrace_memory.backfill import Backfill
from tailrace_memory.catalogue import Collection
from tailrace_memory.graph import PostgresGraph
from tailrace_memory.mirror import Mirror
from tailrace_memory.recalling import Recaller
from tailrace_memory.searching import Searcher
from tailrace_memory.unquoting import Quoting, scopes_within
from tailrace_memory.writes import once, person_of, redacted, shelf_of, storable
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.remembering import (
    MAX_VALUE_BYTES,
    MAX_WORKING_KEYS,
    Episode,
    Fact,
    Forgotten,
    Graph,
    Recollections,
    Remembered,
    Terms,
    Values,
)
from tailrace_schemas.retrieval import Hits, Removed
from tailrace_schemas.retrieval_calls import Find, Scope

type Within[Store] = Callable[[Connection | Pool], Store]
"""A store, given the transaction that it is to join if it can."""

_EMBEDDING_SECONDS = 10
_RECENT = timedelta(minutes=1)
# The planner's statistics count the rows that have gone, and quote their ids.
_ANALYZE = """
    ANALYZE (SKIP_LOCKED) collections, documents, chunks, memories, statements, endings, relations,
        profile_fields, working, vocabulary
"""


class MemoryKeeper:
    """A Memories. `open_memory` makes one, as `.memories`."""

    def __init__(
        self,
        pool: Pool,
        guardrail: Guardrail,
        model: int,
        mirror: Mirror,
        backfill: Backfill,
        searcher: Searcher,
        erase_collections: Callable[[str, str | None], Awaitable[Removed]],
        half_life: timedelta,
    ) -> None:
        self.working_store: Within[WorkingStore] = working_postgres.PostgresWorking
        self.graph_store: Within[GraphStore] = PostgresGraph
        self._pool = pool
        self._guardrail = guardrail
        self._model = model
        self._mirror = mirror
        self._backfill = backfill
        self._searcher = searcher
        self._erase_collections = erase_collections
        self._recaller = Recaller(pool, searcher, half_life)
        self._tidied_at = SYSTEM_CLOCK.now()

    async def remember(self, asked: calls.Remember) -> Remembered:
        write, key = asked.write, timeline.key_of(asked.write.scope)
        await writes.require_harmless(self._guardrail, write, [write.provenance.source])
        cleaned = await asyncio.gather(*(self._cleaned(write, each) for each in asked.memories))

        async def create(db: Connection) -> int:
            return (await catalogue.find_or_create(db, key)).id

        if await self._collection(write.scope) is None:
            await once(self._pool, write, int, create)
        # After Postgres is restored, this clears the store of ids that are about to be reused.
        await self._bring_up_to_date(write.scope)

        async def remember(db: Connection) -> Remembered:
            collection, now = await catalogue.find_or_create(db, key), SYSTEM_CLOCK.now()
            adding = timeline.Adding(db, self.graph_store(db), collection, self._model, write, now)
            ids = await adding.add([memory for memory, _ in cleaned])
            kinds = {kind for _, found in cleaned for kind in found}
            return Remembered(ids, adding.superseded, tuple(sorted(kinds)))

        remembered = await once(self._pool, write, Remembered, remember)
        if collection := await self._collection(write.scope):
            # Whatever holds up the vectors, the memories are stored, and keywords find them.
            await asyncio.wait([self._backfill.start(collection)], timeout=_EMBEDDING_SECONDS)
        return remembered

    async def recall(self, asked: calls.Question) -> Recollections:
        with suppress(NotFound), reachable():
            collection = await catalogue.find(self._pool, timeline.key_of(asked.scope))
            return Recollections(await self._recaller.recall(collection, asked, SYSTEM_CLOCK.now()))
        return Recollections([])

    async def browse(self, asked: calls.Browse) -> Recollections:
        if (collection := await self._collection(asked.scope)) is None:
            return Recollections([])
        with reachable():
            return await timeline.page(self._pool, collection, asked.page)

    async def walk(self, asked: calls.Explore) -> Graph:
        walk, graph = asked.walk, self.graph_store(self._pool)
        as_of = walk.as_of or SYSTEM_CLOCK.now()
        with reachable():
            return await graph.walk(
                shelf_of(asked.scope), walk.entity, walk.depth, as_of, walk.limit
            )

    async def forget(self, asked: calls.Forget) -> Forgotten:
        write, shelf = asked.write, shelf_of(asked.write.scope)
        person = person_of(write) if asked.only_own else None

        async def forget(db: Connection) -> Forgotten:
            gone: list[str] = []
            with suppress(NotFound):
                collection = await catalogue.find(db, timeline.key_of(write.scope))
                gone = await timeline.remove(db, collection, asked.ids, person)
                await self.graph_store(db).remove(shelf, gone)
            if asked.ids is not None:
                return Forgotten(len(gone))
            if person != "":  # That tombstone would stand for everyone.
                await writes.mark_cleared(db, write, person or "")
            held = await self.working_store(db).read(shelf)
            keys = [key for key in held if person in (None, held[key].person)]
            await self.working_store(db).remove(shelf, keys)
            return Forgotten(len(gone) + len(keys) + await profiles.clear(db, shelf, person))

        forgotten = await once(self._pool, write, Forgotten, forget, only_removes=True)
        await self._bring_up_to_date(write.scope)
        return forgotten

    async def profile(self, scope: Scope) -> Values:
        with reachable():
            return _values(await profiles.read(self._pool, shelf_of(scope)), scope)

    async def set_profile(self, asked: calls.SetProfile) -> Values:
        write, shelf = asked.write, shelf_of(asked.write.scope)
        await writes.require_harmless(self._guardrail, write, list(asked.fields))
        fields, _ = await redacted(self._guardrail, write, asked.fields)

        async def set_profile(db: Connection) -> bool:
            await profiles.change(db, shelf, person_of(write), write.provenance.trusted, fields)
            return True

        await once(self._pool, write, bool, set_profile)
        return await self.profile(write.scope)

    async def working(self, scope: Scope) -> Values:
        with reachable():
            return _values(await self.working_store(self._pool).read(shelf_of(scope)), scope)

    async def set_working(self, asked: calls.SetWorking) -> Values:
        write, shelf, key = asked.write, shelf_of(asked.write.scope), asked.key
        if len(msgspec.json.encode(asked.given.value)) > MAX_VALUE_BYTES:
            raise _too_large(f"The value is over the limit of {MAX_VALUE_BYTES >> 10} KiB.")
        await writes.require_harmless(self._guardrail, write, [key])
        # With its key, which can be what shows a value to be a secret.
        clean, _ = await redacted(self._guardrail, write, {key: asked.given.value})
        held = Held(clean[key], person_of(write), write.provenance.trusted)

        async def set_working(db: Connection) -> bool:
            store = self.working_store(db)
            if held.value is None:
                await store.remove(shelf, [key])
            elif len((await store.read(shelf)).keys() - {key}) >= MAX_WORKING_KEYS:
                raise _too_large(f"A scope holds at most {MAX_WORKING_KEYS} working keys.")
            else:
                await store.put(shelf, key, held, asked.given.ttl)
            return True

        await once(self._pool, write, bool, set_working, only_removes=held.value is None)
        with reachable():
            now_held = await self.working_store(self._pool).read(shelf)
        return _values({name: each for name, each in now_held.items() if name == key}, write.scope)

    async def define(self, asked: calls.Define) -> Forgotten:
        write, given = asked.write, asked.terms
        forms = [form for term in given for form in (term.term, *term.synonyms)]
        await writes.require_harmless(self._guardrail, write, forms)
        clean, _ = await redacted(self._guardrail, write, [storable(t.definition) for t in given])
        terms = [structs.replace(t, definition=d) for t, d in zip(given, clean, strict=True)]

        async def define(db: Connection) -> Forgotten:
            return Forgotten(await vocabulary.change(db, write.scope.tenant, terms, asked.remove))

        return await once(self._pool, write, Forgotten, define)

    async def look_up(self, asked: calls.FindTerms) -> Terms:
        with reachable():
            return await vocabulary.mentioned(self._pool, asked.tenant, asked.text)

    async def vocabulary(self, asked: calls.ListTerms) -> Terms:
        with reachable():
            return await vocabulary.page(self._pool, asked.tenant, asked.page)

    async def search(self, asked: Find) -> Hits:
        with reachable():
            return Hits(await self._searcher.search(asked.key, asked.search))

    async def erase(self, asked: calls.Erase) -> calls.Erased:
        tenant, user, pool = asked.tenant, asked.user, self._pool
        if user == "":
            raise InvalidInput("An empty name is no user's.")
        person, now, memories = user and writes.tag_of(tenant, user), SYSTEM_CLOCK.now(), 0
        with reachable():
            await writes.mark_erased(pool, tenant, person or "", now)
            for collection in await timeline.written_in(pool, tenant, person):
                with suppress(NotFound):
                    async with pool.acquire() as db, db.transaction():
                        memories += len(await timeline.remove(db, collection, None, person))  # type: ignore[arg-type]
            # Not only those of this call: an earlier one may have been cut short just here.
            for collection in await timeline.shared_with_removals(pool, tenant) if user else ():
                await self._mirror.view(collection)
            await self.graph_store(pool).erase(tenant, person)
            fields = await profiles.erase(pool, tenant, person)
            keys = await self.working_store(pool).erase(tenant, person)
            terms = 0 if user else await vocabulary.erase(pool, tenant)
            removed = await self._erase_collections(tenant, user)
            self._mirror.forget_queries({tenant})
            await pool.execute(_ANALYZE, timeout=ERASE.timeout)
        return calls.Erased(memories, fields, keys, terms, removed.documents, now)

    async def unquote(self, asked: calls.Unquote) -> list[Scope]:
        """The scopes that held something of the person's."""
        with reachable():
            return [each for each in scopes_within(asked.reach) if await self._unquote(each, asked)]

    async def _unquote(self, scope: Scope, asked: calls.Unquote) -> bool:
        collection, now = await self._collection(scope), SYSTEM_CLOCK.now()
        working = self.working_store(self._pool)
        found = await Quoting.find(self._pool, working, scope, collection, asked)
        write = calls.Write(scope, secrets.token_hex(16), now, asked.reach.user)

        async def unquote(db: Connection) -> bool:
            await found.change_values(db, self.working_store(db), scope, write.user)
            if collection is not None:
                adding = timeline.Adding(
                    db, self.graph_store(db), collection, self._model, write, now
                )
                await found.change_memories(adding)
            return True

        if not asked.only_looks:
            if found:
                await once(self._pool, write, bool, unquote)
            await self._bring_up_to_date(scope)
            if found and (changed := await self._collection(scope)):
                self._backfill.start(changed)
        return bool(found)

    async def tidy(self) -> None:
        """Drop what has expired, and the cached queries of anyone whom another replica erased."""
        now = SYSTEM_CLOCK.now()
        with reachable():
            erased = await writes.erased_since(self._pool, self._tidied_at - _RECENT)
            self._mirror.forget_queries(erased)
            self._tidied_at = now
            await working_postgres.drop_expired(self._pool)
            await writes.drop_old_receipts(self._pool)

    async def _collection(self, scope: Scope) -> Collection | None:
        with suppress(NotFound), reachable():
            return await catalogue.find(self._pool, timeline.key_of(scope))
        return None

    async def _bring_up_to_date(self, scope: Scope) -> None:
        """The vector store and this replica's index, with no cached query left."""
        if collection := await self._collection(scope):
            with reachable():
                (await self._mirror.view(collection)).queries.clear()

    async def _cleaned(
        self, write: calls.Write, memory: Fact | Episode
    ) -> tuple[Fact | Episode, tuple[str, ...]]:
        text, found = await redacted(self._guardrail, write, storable(memory.text))
        if isinstance(memory, Episode) or not (memory.predicate and memory.object):
            return structs.replace(memory, text=text), found
        # The predicate is a key here, as it can be what shows the object to be a secret.
        given = [memory.subject, {memory.predicate: memory.object}]
        clean, more = await redacted(self._guardrail, write, given)
        if clean == given:
            return structs.replace(memory, text=text), found
        # A marker names nothing in particular, so it can join no entities and contradict nothing.
        [hidden] = clean[1].values()
        text = text.replace(memory.object, hidden)
        bare = structs.replace(memory, text=text, subject=None, predicate=None, object=None)
        return bare, found + more


def _values(held: Mapping[str, Held], scope: Scope) -> Values:
    names = sorted(held)
    untrusted = tuple(name for name in names if not held[name].trusted)
    authors = {name: held[name].person for name in names if held[name].person and not scope.user}
    return Values({name: held[name].value for name in names}, untrusted, authors or UNSET)


def _too_large(message: str) -> RequestError:
    return RequestError(message, code=ErrorCode.TOO_LARGE)
