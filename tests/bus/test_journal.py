"""What every Journal must do, and then what only JetStream's can meet."""

import asyncio
from contextlib import suppress

import pytest

from tailrace.bus import connect
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.objects import CHUNK_BYTES
from tailrace.config import Settings
from tailrace.errors import Unavailable
from tailrace.inprocess import MemoryJournal
from tailrace.ports import Entry, Fenced
from tailrace.tasks import until_available
from tests.bus.records import LARGE, events, lose_answer, new_run
from tests.support.cluster import settings_for

either_size = pytest.mark.parametrize("text", ["small", LARGE], ids=["inline", "by reference"])


@pytest.fixture
def journal(backend_bus):
    return MemoryJournal() if backend_bus is None else JetStreamJournal(backend_bus)


@pytest.fixture
def run():
    return new_run()


async def race(journal, batches, after):
    """The entries of the writers that were told they had won."""

    async def attempt(batch):
        with suppress(Fenced):
            return Entry(await until_available(lambda: journal.append(batch, after)), batch)

    return [entry for entry in await asyncio.gather(*map(attempt, batches)) if entry]


@either_size
async def test_appends_are_read_back_whole_and_in_order(journal, run, text):
    written = []
    for batch in events(run, "a"), events(run, text, "b"), events(run, "c"):
        await journal.append(events(new_run(), "Another run's."), 0)
        after = written[-1].position if written else 0
        written.append(Entry(await journal.append(batch, after), batch))

    assert await journal.read("acme", run) == written
    for count, entry in enumerate(written, 1):
        assert await journal.read("acme", run, entry.position) == written[count:]


async def test_a_run_belongs_to_one_tenant(journal, run):
    await journal.append(events(run, "ours"), 0)
    assert await journal.read("globex", run) == []
    theirs = events(run, "theirs", tenant="globex")
    position = await journal.append(theirs, 0)
    assert await journal.read("globex", run) == [Entry(position, theirs)]


@either_size
async def test_an_append_at_any_position_but_the_last_is_fenced(journal, run, text):
    first = await journal.append(events(run, "a"), 0)
    last = await journal.append(events(run, "b"), first)
    for after in (0, first, last + 1000):
        with pytest.raises(Fenced):
            await journal.append(events(run, text), after)
    assert [entry.position for entry in await journal.read("acme", run)] == [first, last]


async def test_a_run_that_is_not_there_cannot_be_continued(journal, run):
    with pytest.raises(Fenced):
        await journal.append(events(run, "a"), 1)
    assert await journal.read("acme", run) == []


async def test_of_racing_writers_exactly_one_wins_each_position(journal, run):
    winners = []
    for _ in range(40):
        batches = [events(run, "The same words.", writer=writer) for writer in "abcd"]
        [winner] = await race(journal, batches, winners[-1].position if winners else 0)
        winners.append(winner)
    assert await journal.read("acme", run) == winners


@either_size
async def test_a_repeated_append_finds_its_first_try_even_under_later_ones(journal, run, text):
    batch = events(run, text)
    position = await journal.append(batch, 0)
    assert await journal.append(batch, 0) == position
    await journal.append(events(run, "later", writer="other"), position)
    assert await journal.append(batch, 0) == position
    assert len(await journal.read("acme", run)) == 2


async def test_a_repeat_that_races_its_first_try_is_stored_once(journal, run):
    batch = events(run, "a")
    first, second = await race(journal, [batch, batch], 0)
    assert await journal.read("acme", run) == [first] == [second]


async def test_a_large_append_survives_the_loss_of_any_answer(bus, monkeypatch):
    journal = JetStreamJournal(bus)
    for lost in range(1, 8):  # Six chunks, and the record.
        run = new_run()
        batch = events(run, LARGE)
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            lose_answer(patch, bus, lost)
            await journal.append(batch, 0)
        position = await journal.append(batch, 0)
        with monkeypatch.context() as patch, suppress(Unavailable):
            lose_answer(patch, bus, lost)  # A repeat that breaks off must not harm what is stored.
            await journal.append(batch, 0)
        assert await journal.read("acme", run) == [Entry(position, batch)]
    assert (await bus.stream_state("OBJ_PAYLOADS"))["messages"] == 7 * 6


async def test_payloads_of_every_length_are_kept_listed_and_removed(bus):
    payloads = JetStreamJournal(bus).payloads
    sizes = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES]
    stored = {f"acme/run/{size}": (bytes(range(251)) * 5000)[:size] for size in sizes}
    for name, payload in stored.items():
        await payloads.put(name, payload)
    assert sorted(await payloads.names()) == sorted(stored)
    for name, payload in stored.items():
        assert await payloads.get(name) == payload
        await payloads.delete(name)
        with pytest.raises(Unavailable, match="is not in PAYLOADS"):
            await payloads.get(name)
    assert await payloads.names() == []


async def test_a_full_journal_refuses_the_append_and_drops_nothing(nats_server, run):
    settings = Settings(nats_url=nats_server.url, storage={"journal_bytes": 40_000})
    async with connect(settings, "test") as bus:
        journal, positions = JetStreamJournal(bus), [0]
        with pytest.raises(Unavailable, match="maximum bytes"):
            while len(positions) < 100:
                positions.append(await journal.append(events(run, "x" * 1000), positions[-1]))
        assert [entry.position for entry in await journal.read("acme", run)] == positions[1:]


async def test_the_fence_holds_while_leaders_are_killed(cluster, run):
    async with connect(settings_for(cluster), "test") as bus:
        journal, winners = JetStreamJournal(bus), []
        stream = journal.locate("acme", run)[0]

        async def rounds(count):
            for _ in range(count):
                batches = [events(run, str(len(winners)), writer=writer) for writer in "abc"]
                [winner] = await race(journal, batches, winners[-1].position if winners else 0)
                winners.append(winner)

        for _ in range(2):
            await rounds(5)
            info = await until_available(lambda: bus.api(f"STREAM.INFO.{stream}", timeout=1))
            leader = cluster[info["cluster"]["leader"]]
            asyncio.get_running_loop().call_soon(leader.process.kill)
            await rounds(10)
            leader.start()
        assert await until_available(lambda: journal.read("acme", run)) == winners
