"""Long journals are read in pages, and runs are spread over the journal's partitions."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from tailrace.bus import pages
from tailrace.bus.connection import INLINE_BYTES
from tailrace.bus.feed import JournalFeed
from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import Unavailable
from tailrace.ports import Entry
from tailrace_schemas import names, subjects
from tests.bus.records import LARGE, events, new_run

RECORDS = 200


async def write(journal, run, texts):
    written = []
    for text in texts:
        batch, after = events(run, text), written[-1].position if written else 0
        written.append(Entry(await journal.append(batch, after), batch))
    return written


async def test_a_long_run_takes_few_trips_and_nothing_of_its_neighbour(bus, monkeypatch):
    journal, run, trips = JetStreamJournal(bus), new_run(), Counter()
    await write(journal, new_run()[:-4] + run[-4:], ["In the same partition."] * 3)
    written = await write(journal, run, [f"{n} " * 4000 for n in range(RECORDS)])
    request = bus.request

    def counting(subject, *rest, **options):
        trips[subject.split(".")[2]] += 1
        return request(subject, *rest, **options)

    monkeypatch.setattr(bus, "request", counting)
    assert await journal.read("acme", run) == written
    assert trips["STREAM"] == 64
    assert 1 < trips["CONSUMER"] < 8
    assert await journal.read("acme", run, written[9].position) == written[10:]

    late = [replace(event, id=f"{run}.600", ordinal=600) for event in events(run, "Late.")]
    written.append(Entry(await journal.append(late, written[-1].position), late))
    trips.clear()
    assert await journal.read("acme", run) == written
    assert trips["STREAM"] == 1, "its newest record says that it is long"


@pytest.mark.parametrize("text", ["x" * (INLINE_BYTES - 500), LARGE], ids=["inline", "payload"])
async def test_a_record_that_fits_no_page_is_still_read(bus, text):
    journal, run = JetStreamJournal(bus), new_run()
    written = await write(journal, run, ["a", text, *["b"] * 70])
    assert await journal.read("acme", run) == written


async def test_a_page_that_is_exactly_full_is_not_waited_for(bus, monkeypatch):
    journal, run = JetStreamJournal(bus), new_run()
    await write(journal, run, "ab")
    stream, subject = journal.locate("acme", run)
    (_, first), _ = await pages.read_page(bus, stream, subject, 1)
    lengths = set()
    for envelope in range(len(subject), len(subject) + 150):
        monkeypatch.setattr(pages, "INLINE_BYTES", len(first) + envelope)
        lengths.add(len(await pages.read_page(bus, stream, subject, 1)))
    assert lengths == {0, 1}, "so one of the limits was the record's size"


@pytest.mark.parametrize("fault", ["fails", "lags", "loses some"])
async def test_what_pages_lack_is_asked_of_the_leader(bus, monkeypatch, fault):
    journal, run, read_page = JetStreamJournal(bus), new_run(), pages.read_page
    written = await write(journal, run, map(str, range(80)))

    async def faulty(*arguments):
        if fault == "fails":
            raise Unavailable("No consumer can be placed.")
        return [] if fault == "lags" else (await read_page(*arguments))[::3]

    monkeypatch.setattr(pages, "read_page", faulty)
    assert await journal.read("acme", run) == written


async def test_each_run_is_whole_in_one_partition_and_all_are_followed(bus):
    journal = JetStreamJournal(bus)
    runs = [names.run_id("acme", "/tests", str(n)) for n in range(64)]
    written = {run: await write(journal, run, "abc") for run in runs}
    partitions = bus.settings.storage.partitions
    for partition in range(partitions):
        stream = subjects.journal_stream(partition)
        state = (await bus.api(f"STREAM.INFO.{stream}", {"subjects_filter": ">"}))["state"]
        own = [run for run in runs if subjects.partition_of(run, partitions) == partition]
        assert state["subjects"] == {journal.locate("acme", run)[1]: 3 for run in own} != {}

    followed = {run: [] for run in runs}
    async with JournalFeed(bus, {}).following() as feed:
        while sum(map(len, followed.values())) < 3 * len(runs):
            for appended in await feed.take(5):
                followed[appended.events[0].run].append(appended.position)
    assert followed == {run: [entry.position for entry in written[run]] for run in runs}


async def test_each_partition_has_its_own_bound_on_appends_in_flight(bus, monkeypatch):
    monkeypatch.setattr("tailrace.bus.journal._APPENDS_IN_FLIGHT", 3)
    journal, store, in_flight, most = JetStreamJournal(bus), bus.store, Counter(), Counter()

    async def counting(subject, *rest):
        partition = subject.split(".")[1]
        in_flight[partition] += 1
        most[partition] = max(most[partition], in_flight[partition])
        try:
            return await store(subject, *rest)
        finally:
            in_flight[partition] -= 1

    monkeypatch.setattr(bus, "store", counting)
    runs = [names.run_id("acme", "/tests", str(n)) for n in range(64)]
    await asyncio.gather(*(write(journal, run, "ab") for run in runs))
    assert list(most.values()) == [3] * bus.settings.storage.partitions
