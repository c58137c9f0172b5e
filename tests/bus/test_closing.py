from tailrace.bus import connect
from tests.support.waiting import eventually


async def test_the_bus_closes_cleanly_while_the_server_is_away(settings, nats_server):
    closed = []

    async def note():
        closed.append(True)

    async with connect(settings, "test") as bus:
        bus.nc._closed_cb = note
        nats_server.stop()
        await eventually(lambda: bus.nc.is_reconnecting)
        await bus.publish("unsent")
    assert closed
