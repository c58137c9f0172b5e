import asyncio
from collections import defaultdict

import pytest

from tailrace.bus import connect
from tailrace.bus.feed import JournalFeed, journal_ends
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pull import Puller
from tailrace.tasks import until_available
from tailrace_schemas import subjects
from tailrace_schemas.events import fact_of
from tests.bus.records import LARGE, events, new_run
from tests.support.cluster import settings_for
from tests.support.waiting import eventually


class Writer:
    """Appends to many runs, and remembers what each should read as."""

    def __init__(self, bus, runs=16):
        self.journal = JetStreamJournal(bus)
        self.positions = {f"{new_run()[:-4]}{number:04x}": 0 for number in range(runs)}
        self.unread = defaultdict(list)

    async def write(self, *texts):
        await asyncio.gather(*(self._write(run, texts) for run in self.positions))

    async def _write(self, run, texts):
        for text in texts:
            batch, after = events(run, text), self.positions[run]
            self.positions[run] = await until_available(
                lambda batch=batch, after=after: self.journal.append(batch, after)
            )
            self.unread[run].append(text)

    async def require_fed_by(self, feed):
        expected, self.unread = self.unread, defaultdict(list)
        fed, left = defaultdict(list), sum(map(len, expected.values()))
        async with asyncio.timeout(60):
            while left > 0:
                for appended in await feed.take(1):
                    [event] = appended.events
                    fed[event.run].append(fact_of(event).feedback)
                    left -= 1
        assert fed == expected


async def test_each_run_is_fed_in_order_however_far_behind_the_reader_is(bus):
    writer = Writer(bus, runs=64)
    async with JournalFeed(bus, {}).following() as feed:
        await writer.write(*map(str, range(40)))  # More than the feed buffers.
        await writer.require_fed_by(feed)
        assert feed.cursors == await journal_ends(bus)
        assert await feed.take(0) == []


async def test_a_new_feed_goes_on_from_the_cursors_of_what_was_taken(bus):
    writer = Writer(bus)
    async with JournalFeed(bus, {}).following() as feed:
        await writer.write("a", "b")
        await writer.require_fed_by(feed)
        await writer.write("read by the first feed, but never taken")
    async with JournalFeed(bus, feed.cursors).following() as feed:
        await writer.write("c")
        await writer.require_fed_by(feed)


async def test_a_payload_by_reference_is_fed_whole_and_in_its_place(bus):
    writer = Writer(bus, runs=2)
    await writer.write("before", LARGE, "after")
    async with JournalFeed(bus, {}).following() as feed:
        await writer.require_fed_by(feed)


async def test_removed_runs_leave_gaps_that_the_feed_passes(bus):
    writer = Writer(bus)
    await writer.write("a", "b")
    for run in list(writer.positions)[::3]:
        stream, subject = writer.journal.locate("acme", run)
        await bus.api(f"STREAM.PURGE.{stream}", {"filter": subject})
        del writer.unread[run]
    async with JournalFeed(bus, {}).following() as feed:
        await writer.require_fed_by(feed)


@pytest.mark.parametrize("lost", ["b", "last"])
async def test_a_lost_delivery_is_read_again(bus, monkeypatch, lost):
    receive, to_lose = Puller._receive, [f'"feedback":"{lost}"'.encode()]

    async def losing(puller, message):
        if to_lose and to_lose[0] in message.data:
            to_lose.clear()
        else:
            await receive(puller, message)

    monkeypatch.setattr(Puller, "_receive", losing)
    writer = Writer(bus, runs=1)
    async with JournalFeed(bus, {}).following() as feed:
        await writer.write("a", "b", "last")
        await writer.require_fed_by(feed)
    assert not to_lose


async def test_the_feed_goes_on_when_no_consumer_can_be_made_to_deliver(bus, monkeypatch):
    async def stuck(puller, *_asked):
        await asyncio.sleep(0)
        return []

    monkeypatch.setattr(Puller, "fetch", stuck)
    writer = Writer(bus, runs=4)
    async with JournalFeed(bus, {}).following() as feed:
        await writer.write("a", LARGE, "b")
        await writer.require_fed_by(feed)


async def test_the_feed_rides_out_a_killed_server(bus, nats_server):
    writer = Writer(bus)
    async with JournalFeed(bus, {}).following() as feed:
        await writer.write("a", "b")
        nats_server.process.kill()
        nats_server.start()
        await writer.write("c")
        await writer.require_fed_by(feed)


async def test_an_idle_feed_remakes_the_consumers_that_a_restart_lost(bus, nats_server):
    async def consumers():
        streams = (subjects.journal_stream(partition) for partition in feed.cursors)
        return all([(await bus.stream_state(each))["consumer_count"] for each in streams])

    async with JournalFeed(bus, {}).following() as feed:
        await eventually(consumers)
        await asyncio.to_thread(nats_server.process.kill)
        await asyncio.to_thread(nats_server.start)
        await eventually(lambda: until_available(consumers))
        await (writer := Writer(bus)).write("later")
        await writer.require_fed_by(feed)


async def test_the_feed_leaves_a_dead_node(cluster):
    async with connect(settings_for(cluster), "test") as bus:
        writer = Writer(bus)
        async with JournalFeed(bus, {}).following() as feed:
            await writer.write("a")
            await writer.require_fed_by(feed)
            [consumer] = (await bus.api("CONSUMER.LIST.JOURNAL_0"))["consumers"]
            cluster[consumer["cluster"]["leader"]].process.kill()
            await writer.write("b", "c")
            await writer.require_fed_by(feed)
