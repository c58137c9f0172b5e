"""One suite for the port: the service's own class, and the same over the bus with Redis.

The tests share one service, and keep apart by tenant.
"""

import asyncio
import secrets
import shutil
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from itertools import permutations
from types import SimpleNamespace
from unittest import mock

import asyncpg
import pytest
import pytest_asyncio
from redis.asyncio import Redis

from tailrace.bus import connect
from tailrace.config import Settings
from tailrace.errors import Conflict, GuardBlocked, InvalidInput, RequestError, Unavailable
from tailrace.memory import Episode, Fact, Term
from tailrace.memory.memory_ports import Held, Shelf
from tailrace.memory.memory_remote import RemoteMemories
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.process import Process
from tailrace_guardrail.server import running as guardrail
from tailrace_memory import catalogue, timeline
from tailrace_memory.server import running
from tailrace_memory.working_redis import RedisWorking
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.checks import Verdict
from tailrace_schemas.remembering import Page, Provenance, Recall, Walk, WorkingValue
from tailrace_schemas.retrieval_calls import Scope
from tests.memory.remembering import WordEmbedder, day, recalled, remember, write
from tests.support.servers import new_nats_server
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "AKIA" + "IOSFODNN7EXAMPLQ"


def start_redis(folder):
    if not shutil.which("redis-server"):
        pytest.skip("There is no redis-server.")
    port = free_port()
    command = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    process = Process("Redis", command, log=folder / "redis.log", cwd=folder)
    process.wait_for("Ready to accept connections")
    return process, f"redis://127.0.0.1:{port}"


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["class", "bus and Redis"])
async def service(request, tmp_path_factory, postgres_server):
    async with AsyncExitStack() as closing:
        name, config, redis = f"test_{secrets.token_hex(8)}", {}, None
        admin = await asyncpg.connect(postgres_server.url)
        await admin.execute(f"CREATE DATABASE {name}")
        await admin.close()
        if request.param != "class":
            process, config["redis_url"] = start_redis(tmp_path_factory.mktemp("redis"))
            closing.callback(process.stop)
            redis = await closing.enter_async_context(Redis.from_url(config["redis_url"]))
        nats = closing.enter_context(new_nats_server(tmp_path_factory.mktemp("nats")))
        url = postgres_server.database_url(name)
        settings = Settings(nats_url=nats.url, postgres_url=url, memory=config)
        bus = await closing.enter_async_context(connect(settings, "test"))
        await closing.enter_async_context(guardrail(settings, bus))
        with mock.patch("tailrace_memory.memory.LocalEmbedder", lambda _: WordEmbedder()):
            whole = await closing.enter_async_context(running(settings, bus))
        port = RemoteMemories(bus, patience=0) if redis else whole.memories
        yield SimpleNamespace(port=port, whole=whole, pool=whole._pool, redis=redis)


@pytest.fixture
def memory(service):
    return service.port


@pytest.fixture
def ann():
    return Scope(f"t{secrets.token_hex(4)}", "ann")


@pytest.fixture
def bob(ann):
    return Scope(ann.tenant, "bob")


@pytest.fixture
def team(ann):
    return Scope(ann.tenant, project="team")


def lives(city, since=None, until=None):
    return Fact(f"Ann lives in {city}.", "Ann", "lives in", city, False, since, until)


async def set_working(memory, scope, key, value, ttl=60, **options):
    given = WorkingValue(value, ttl)
    return await memory.set_working(calls.SetWorking(write(scope, **options), key, given))


async def set_profile(memory, scope, fields, **options):
    return await memory.set_profile(calls.SetProfile(write(scope, **options), fields))


async def walked(memory, scope, entity, depth=2, **options):
    graph = await memory.walk(calls.Explore(scope, Walk(entity, depth, **options)))
    return [(each.depth, each.subject, each.object) for each in graph.relations]


async def fill(memory, scope, marker, **options):
    fact = Fact(f"The word is {marker}.", marker, "is", "the word")
    await remember(memory, scope, fact, Episode(f"We said {marker}."), **options)
    await set_profile(memory, scope, {marker: marker}, **options)
    await set_working(memory, scope, marker, marker, **options)


async def everything(memory, scope):
    listed = await memory.browse(calls.Browse(scope, Page()))
    parts = await memory.profile(scope), await memory.working(scope)
    return repr(
        [
            listed,
            *((each.values, each.untrusted) for each in parts),
            await walked(memory, scope, "the word"),
        ]
    )


async def stored(service):
    """All the text that a direct client of Postgres or Redis could read."""
    query = "SELECT tablename FROM pg_tables WHERE schemaname = 'memory'"
    tables = [row[0] for row in await service.pool.fetch(query)]
    rows = [await service.pool.fetch(f"SELECT t::text FROM {name} t") for name in tables]
    if redis := service.redis:
        rows += [(key, await redis.get(key)) async for key in redis.scan_iter(_type="string")]
        rows += [await redis.smembers(key) async for key in redis.scan_iter(_type="set")]
    return "\n".join(str(tuple(row)) for part in rows for row in (part or ()) if row)


async def test_no_scope_sees_another(memory, ann):
    others = [Scope(ann.tenant, agent="ann"), Scope(ann.tenant, project="ann")]
    scopes = [ann, *others, Scope(ann.tenant, "bob"), Scope(f"{ann.tenant}x", "ann")]
    for number, scope in enumerate(scopes):
        await fill(memory, scope, f"mark{number}", id="the same")
    for number, scope in enumerate(scopes):
        seen = await everything(memory, scope) + repr(await recalled(memory, scope, "word"))
        assert [n for n in range(len(scopes)) if f"mark{n}" in seen] == [number]


async def test_a_contradiction_supersedes_and_the_past_stays_answerable(memory, ann):
    [paris] = (await remember(memory, ann, lives("Paris", day(2019)))).ids
    moved = await remember(memory, ann, lives("Berlin", day(2024, 3)))
    await remember(memory, ann, lives("Rome", day(2021)))  # Learnt late.

    assert moved.superseded == [paris]
    assert await recalled(memory, ann, "Where does Ann live?") == ["Ann lives in Berlin."]
    for year, city in [(2020, "Paris"), (2022, "Rome"), (2025, "Berlin")]:
        assert await recalled(memory, ann, "lives", as_of=day(year)) == [f"Ann lives in {city}."]
        assert await walked(memory, ann, " ANN ", as_of=day(year)) == [(1, "Ann", city)]
        assert city in (await recalled(memory, ann, f"Where did Ann live in {year}?"))[0]
    assert await recalled(memory, ann, "lives", as_of=day(2018)) == []
    assert len(await recalled(memory, ann, "Where did Ann live before?")) == 3


async def history(memory, scope):
    listed = (await memory.browse(calls.Browse(scope, Page()))).memories
    return sorted(
        (m.valid_from.year, m.valid_until and m.valid_until.year, m.object) for m in listed
    )


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (
            [("Paris", 2019), ("Paris", 2023), ("Oslo", 2021)],
            [(2019, 2021, "Paris"), (2021, 2023, "Oslo"), (2023, None, "Paris")],
        ),
        ([("Paris", 2019), ("Paris", 2023)], [(2019, None, "Paris")]),
        (
            [("Paris", 2019), ("Oslo", 2021, 2022)],
            [(2019, 2021, "Paris"), (2021, 2022, "Oslo"), (2022, None, "Paris")],
        ),
    ],
)
async def test_the_order_of_arrival_leaves_no_mark(memory, ann, stated, expected):
    for number, order in enumerate(permutations(stated)):
        scope = Scope(ann.tenant, f"user{number}")
        for city, *years in order:
            await remember(memory, scope, lives(city, *map(day, years)))
        assert await history(memory, scope) == expected
        assert await recalled(memory, scope, "Where does Ann live?") == ["Ann lives in Paris."]
        for year, _, city in expected:
            assert await walked(memory, scope, "Ann", as_of=day(year, 6)) == [(1, "Ann", city)]


async def test_a_forgotten_fact_is_gone_for_good_and_revives_none(memory, ann):
    await remember(memory, ann, lives("Paris", day(2019)), lives("Oslo", day(2023)))
    [oslo] = (await remember(memory, ann, lives("Oslo", day(2021)))).ids
    await memory.forget(calls.Forget(write(ann), (oslo,)))
    await remember(memory, ann, lives("Rome", day(2010)))
    assert await history(memory, ann) == [(2010, 2019, "Rome"), (2019, 2021, "Paris")]


async def test_a_fact_replaced_for_a_time_holds_again(memory, ann):
    red = await remember(memory, ann, Fact("The car is red.", valid_from=day(2019)))
    hired = Fact("It is blue.", valid_from=day(2020), valid_until=day(2021), replaces=(*red.ids,))
    await remember(memory, ann, hired)
    assert await recalled(memory, ann, as_of=day(2020, 6)) == ["It is blue."]
    assert await recalled(memory, ann) == ["The car is red."]


@pytest.mark.parametrize(
    "query",
    [
        "Change the delivery to where Ann lives",
        "Where does Ann live? I need it before Friday",
        "Have it delivered to where Ann lives in June",
        "Where does Ann live today?",
        "Ann previously said that she lives in Paris or Rome",
    ],
)
async def test_the_current_fact_comes_first_unless_another_time_is_named(memory, ann, query):
    moves = [("Paris", 2019), ("Oslo", 2026), ("Rome", 2030)]
    await remember(memory, ann, *(lives(city, day(year)) for city, year in moves))
    now = day(2026, 2)
    assert await recalled(memory, ann, query, 1, now=now) == ["Ann lives in Oslo."]
    assert await recalled(memory, ann, now=now) == ["Ann lives in Oslo."]
    for city, year in moves:
        assert city in (await recalled(memory, ann, f"Ann lives where in {year}?", now=now))[0]


async def test_a_time_word_lifts_only_what_is_relevant(memory, ann):
    allergy = Fact("I must not eat peanuts.", valid_from=day(2025))
    await remember(memory, ann, allergy, Episode("The printer is jammed.", day(2026, 2)))
    for query in ("What should I not eat tonight?", "What did I not eat today?"):
        assert await recalled(memory, ann, query, 1, now=day(2026, 2)) == [allergy.text]


async def test_a_date_is_found_in_a_memorys_words(memory, ann):
    await remember(memory, ann, "My wedding was in 2015.", "What a day that was, as it happened.")
    assert await recalled(memory, ann, "What happened in 2015?", 1) == ["My wedding was in 2015."]


async def test_what_contradicts_nothing_supersedes_nothing(memory, ann):
    likes = [Fact(f"Ann likes {it}.", "Ann", "likes", it, many=True) for it in ("tea", "jazz")]
    first = await remember(memory, ann, *likes, lives("Paris"), "The car is red.")
    again = await remember(memory, ann, Fact("Home: Paris", "ann", "Lives_In", "paris"))
    assert (again.ids, again.superseded) == ([first.ids[2]], [])

    painted = await remember(memory, ann, Fact("The car is blue.", replaces=(first.ids[3],)))
    assert painted.superseded == [first.ids[3]]
    assert len(await recalled(memory, ann)) == 4


async def test_a_fact_keeps_its_provenance(memory, ann):
    origin = Provenance("run_1", "remember", trusted=True)
    await remember(memory, ann, "The car is red.", provenance=origin)
    [found] = (await memory.recall(calls.Question(ann, Recall("automobile")))).memories
    assert found.provenance == origin


async def test_relevance_decays_but_age_buries_no_better_answer(memory, ann):
    old, new = Episode("Car broke on Elm.", day(2020)), Episode("Car broke on Oak.", day(2024))
    await remember(memory, ann, new, old)
    assert await recalled(memory, ann, "car broke", now=day(2024, 2)) == [new.text, old.text]
    assert await recalled(memory, ann, "car on Elm", now=day(2024, 2)) == [old.text, new.text]


async def test_episodes_are_found_by_their_time(memory, ann):
    lunches = [Episode(f"Lunch number {n}.", day(2024, 5, n)) for n in range(1, 29)]
    await remember(memory, ann, *lunches, "Lunch is at noon.")
    now = day(2024, 5, 29)

    assert await recalled(memory, ann, "lunch on May 3", 1, now=now) == ["Lunch number 3."]
    assert await recalled(memory, ann, "What did we say 9 days ago?", 1, now=now) == [
        "Lunch number 20."
    ]
    within = await recalled(memory, ann, since=day(2024, 5, 4), until=day(2024, 5, 6))
    assert within == ["Lunch number 5.", "Lunch number 4."]
    assert await recalled(memory, ann, "lunch", kind="fact") == ["Lunch is at noon."]


async def test_a_shared_scope_shows_a_reader_only_their_own_episodes(memory, team):
    await remember(memory, team, "We ship on Fridays.", Episode("Ann asked."), user="ann")
    assert await recalled(memory, team, reader="bob") == ["We ship on Fridays."]
    assert len(await recalled(memory, team, reader="ann")) == 2


async def test_the_sentences_of_a_few_long_memories_crowd_out_no_others(memory, ann):
    long = [f"The car needs oil, says note {n}. " * 15 for n in range(10)]
    await remember(memory, ann, *long, "The car is red.", "A doctor has a car.")
    assert len(await recalled(memory, ann, "an automobile that needs oil", 12)) == 12


async def test_a_walk_is_bounded_and_survives_cycles(memory, ann):
    ring = [Fact(f"{a} knows {b}.", a, "knows", b, many=True) for a, b in zip("ABCDEF", "BCDEFA")]  # noqa: B905
    await remember(memory, ann, *ring)
    assert sorted(await walked(memory, ann, "a", 1)) == [(1, "A", "B"), (1, "F", "A")]
    assert [depth for depth, *_ in await walked(memory, ann, "a", 5)] == [1, 1, 2, 2, 3, 3]
    cut = await memory.walk(calls.Explore(ann, Walk("a", 5, limit=3)))
    assert (len(cut.relations), cut.truncated) == (3, True)


async def test_a_listing_comes_in_pages(memory, ann):
    ids = (await remember(memory, ann, *(f"Note {n}." for n in range(5)))).ids
    first = await memory.browse(calls.Browse(ann, Page(3)))
    rest = await memory.browse(calls.Browse(ann, Page(3, first.next)))
    assert ([m.id for m in first.memories + rest.memories], rest.next) == (sorted(ids), None)


async def test_working_keys_expire_one_by_one(memory, ann):
    await set_working(memory, ann, "cart: *", {"items": [1, "\0"]})
    await set_working(memory, ann, "brief", 1, ttl=0.05)
    await set_working(memory, ann, "gone", 1)
    await set_working(memory, ann, "gone", None)

    async def only_the_cart():
        return (await memory.working(ann)).values == {"cart: *": {"items": [1, "\0"]}}

    await eventually(only_the_cart)


async def test_a_profile_changes_field_by_field(memory, ann):
    await set_profile(
        memory, ann, {"diet": "vegan", "age": 30}, provenance=Provenance(trusted=True)
    )
    changed = await set_profile(memory, ann, {"age": None, "tongue": "fr"})
    assert (changed.values, changed.untrusted) == ({"diet": "vegan", "tongue": "fr"}, ("tongue",))


async def test_limits_are_refused_whole(memory, ann, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_MEMORIES", 2)
    monkeypatch.setattr("tailrace_memory.memories.MAX_WORKING_KEYS", 1)
    await set_working(memory, ann, "one", 1)
    for refused in (
        remember(memory, ann, "One.", "Two.", "Three."),
        set_working(memory, ann, "two", 2),
        set_working(memory, ann, "one", "x " * 40_000),
        set_profile(memory, ann, {"long": "x " * 40_000}),
    ):
        with pytest.raises(RequestError, match=r"at most|limit"):
            await refused
    await remember(memory, ann, *(Episode(f"Day {n}.", day(2024, 1, n)) for n in (1, 2, 3)))
    assert await recalled(memory, ann) == ["Day 3.", "Day 2."]


async def test_terms_are_found_by_name_or_synonym(memory, ann):
    tenant = Scope(ann.tenant)
    terms = [
        Term("Credit note", "A refund on account.", ("store credit",)),
        Term("C++"),
        Term("账单"),
    ]
    await memory.define(calls.Define(write(tenant), terms))

    async def found(text, tenant=ann.tenant):
        return [each.term for each in (await memory.look_up(calls.FindTerms(tenant, text))).terms]

    assert await found("我的账单, and two STORE-CREDITS in c++") == ["账单", "Credit note", "C++"]
    assert await found("A credit in C, in store") == await found("store credit", "other") == []
    assert (await memory.define(calls.Define(write(tenant), [], ("credit NOTE",)))).count == 1
    assert (await memory.vocabulary(calls.ListTerms(ann.tenant, Page(1)))).next == "C++"


async def test_no_secret_or_identifier_is_stored(service, memory, ann):
    said = f"Mail ann.secret@example.com, key {KEY}."
    mail = Fact(said, "Ann", "mail", "ann.secret@example.com")
    assert "email" in str((await remember(memory, ann, mail, Episode(said))).redacted).lower()
    await set_profile(memory, ann, {"about": [said]})
    await set_working(memory, ann, "note", {"text": said})
    await memory.define(calls.Define(write(Scope(ann.tenant)), [Term("contact", said)]))
    with pytest.raises(InvalidInput, match="may not keep"):
        await set_working(memory, ann, "ann.secret@example.com", 1)

    kept = await stored(service)
    assert "Mail " in kept and KEY not in kept and "ann.secret" not in kept


async def test_facts_about_redacted_subjects_do_not_contradict_each_other(memory, ann):
    roles = {"a@example.com": "boss", "b@example.com": "intern"}
    facts = [Fact(f"{who} is the {role}.", who, "role", role) for who, role in roles.items()]
    assert (await remember(memory, ann, *facts)).superseded == []


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"side_effect": Unavailable("Away.")}, Unavailable),
        ({"side_effect": RuntimeError}, GuardBlocked),
        ({"return_value": Verdict("block")}, GuardBlocked),
    ],
)
async def test_without_the_guardrails_leave_nothing_is_written(service, memory, ann, answer, error):
    with mock.patch.object(service.whole._guardrail, "check", **answer):
        for refused in (
            remember(memory, ann, "unchecked"),
            set_profile(memory, ann, {"a": "unchecked"}),
            set_working(memory, ann, "a", "unchecked"),
            memory.define(calls.Define(write(Scope(ann.tenant)), [Term("unchecked")])),
        ):
            with pytest.raises(error):
                await refused
    assert "unchecked" not in await stored(service)


async def test_a_redelivered_write_changes_nothing(memory, ann):
    once = await asyncio.gather(*(remember(memory, ann, Episode("Hi."), id="a") for _ in range(4)))
    assert len({each.ids[0] for each in once}) == 1
    await memory.forget(calls.Forget(write(ann), tuple(once[0].ids)))
    await remember(memory, ann, Episode("Hi."), id="a")
    assert await recalled(memory, ann) == []

    for name, value in [("first", 1), ("second", 2), ("first", 1)]:
        profile = await set_profile(memory, ann, {"n": value}, id=name)
        working = await set_working(memory, ann, "n", value, id=name)
    assert profile.values == working.values == {"n": 2}

    clearing = calls.Forget(write(ann), None)
    await memory.forget(clearing)
    await remember(memory, ann, "Later.")
    await memory.forget(clearing)
    assert await recalled(memory, ann) == ["Later."]


async def test_clearing_takes_one_persons_and_refuses_their_late_writes(memory, ann, bob, team):
    before = datetime.now(UTC)
    for scope, user in [(ann, "ann"), (bob, "bob"), (team, "ann"), (team, "bob")]:
        await fill(memory, scope, f"{user}mark", user=user)
    assert (await memory.forget(calls.Forget(write(ann), None))).count == 4
    await memory.forget(calls.Forget(write(team, user="ann"), None, only_own=True))

    for scope in (ann, team):
        with pytest.raises(Conflict):
            await remember(memory, scope, "annmark", at=before, user="ann")
        assert "annmark" not in await everything(memory, scope)
    await remember(memory, team, "Late.", at=before, user="bob")
    for scope in (bob, team):
        assert (await everything(memory, scope)).count("bobmark") == 10


async def test_erasure_reaches_every_scope_and_nothing_comes_back(service, memory, ann, bob, team):
    ann, before = Scope(ann.tenant, "erased-person"), datetime.now(UTC)
    await fill(memory, ann, "erasedmark", id="first")
    await fill(memory, team, "erasedmark", user=ann.user)
    for scope in (bob, team):
        await fill(memory, scope, "keptmark", user="bob")
    await recalled(memory, team, "erasedmark")
    shared = await catalogue.find(service.pool, timeline.key_of(team))
    own = await catalogue.find(service.pool, timeline.key_of(ann))

    erased = await memory.erase(calls.Erase(ann.tenant, ann.user))

    assert (erased.memories, erased.profile_fields, erased.working_keys) == (4, 2, 2)
    for scope in (ann, team):
        for late in (
            remember(memory, scope, "erasedmark", at=before, user=ann.user),
            set_profile(memory, scope, {"a": "erasedmark"}, at=before, user=ann.user),
            set_working(memory, scope, "a", "erasedmark", at=before, user=ann.user),
        ):
            with pytest.raises(Conflict):
                await late
    await fill(memory, ann, "erasedmark", id="first")  # Sent again, and so with a new time.
    assert "erased" not in await stored(service)
    vectors, model = await service.whole._store.get(), service.whole._model.id
    assert [len(await vectors.ids(each.place(model))) for each in (own, shared)] == [0, 2]
    assert not (await service.whole._mirror.view(shared)).queries
    for scope in (bob, team):
        assert (await everything(memory, scope)).count("keptmark") == 10
    await remember(memory, ann, "A fresh start.")
    assert await recalled(memory, ann) == ["A fresh start."]
    await memory.erase(calls.Erase(ann.tenant))


async def test_writes_that_race_an_erasure_are_removed_or_refused(service, memory, ann, team):
    await memory.define(calls.Define(write(Scope(ann.tenant)), [Term("racedmark")]))
    before = datetime.now(UTC)
    writes = [
        asyncio.create_task(fill(memory, scope, f"racedmark{n}", at=before, user="ann"))
        for n in range(4)
        for scope in (ann, team)
    ]
    await eventually(lambda: recalled(memory, team), interval=0.001)
    await memory.erase(calls.Erase(ann.tenant))
    endings = await asyncio.gather(*writes, return_exceptions=True)
    assert {type(each) for each in endings} <= {Conflict, type(None)}
    assert "racedmark" not in await stored(service)


async def test_a_redis_that_is_away_is_an_outage(tmp_path):
    process, url = start_redis(tmp_path)
    store, shelf = RedisWorking(url, "test"), Shelf("acme", "scope")
    await store.put(shelf, "key", Held(1, "", True), 60)
    process.stop()
    with pytest.raises(Unavailable):
        await store.read(shelf)
    await store.aclose()
