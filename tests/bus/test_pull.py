"""Pull requests that end without the server saying so."""

import pytest

from tailrace.bus.pull import Puller
from tailrace.bus.streams import declare_consumer, declare_stream
from tailrace.errors import Unavailable


class Deaf(Puller):
    async def _receive(self, message):
        if message.reply:
            await super()._receive(message)


async def test_on_2_9_a_request_that_expires_unanswered_is_followed_by_the_next(bus, nats_server):
    if nats_server.version >= (2, 10):
        pytest.skip("It always answers.")
    await declare_stream(bus, "JOBS", ["jobs"])
    await declare_consumer(bus, "JOBS", "worker")
    async with Deaf(bus, "JOBS", "worker").listening() as puller:
        assert await puller.fetch(8, 0.1) == []
        await bus.store("jobs", b"first")
        assert [message.data for message in await puller.fetch(8, 0.1)] == [b"first"]
        await puller.run_out()


async def test_a_consumer_that_has_gone_is_an_outage(bus):
    await declare_stream(bus, "JOBS", ["jobs"])
    async with Puller(bus, "JOBS", "absent").listening() as puller:
        with pytest.raises(Unavailable):
            await puller.fetch(8, 0.1)
            await puller.fetch(8, 0.1)


async def test_a_request_whose_bytes_run_out_exactly_has_ended(bus, monkeypatch):
    await declare_stream(bus, "JOBS", ["jobs"])
    for _ in range(2):
        await bus.store("jobs", b"x" * 100, {"Kind": "job"})
    fetched = set()
    for limit in range(100, 200):
        monkeypatch.setattr("tailrace.bus.pull._MAX_BYTES", limit)
        await declare_consumer(bus, "JOBS", str(limit), mem_storage=True)
        async with Puller(bus, "JOBS", str(limit)).listening() as puller:
            fetched.add(len(await puller.fetch(8)))
            await puller.fetch(8)  # It would wait for the first, and then raise.
    assert fetched == {0, 1}, "so one of the limits was the message's size"
