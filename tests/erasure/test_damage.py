"""What a runner has damaged holds up neither a session nor an erasure."""

import pytest
from msgspec.json import encode

from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.driver.operations import Record, without_result
from tailrace_schemas import events, names, subjects
from tests.erasure.searching import MARK, in_files
from tests.gateway.kit import Gate, echo
from tests.support.waiting import eventually


@pytest.mark.parametrize("damage", [b"\xff", b'{"previous": 0, "events": [1]}'])
async def test_an_erasure_removes_damaged_journals_and_keys(stack, bus, damage):
    gate = Gate()
    await stack.up(echo(), gate.agent())
    await stack.start("memory")
    ended, live = [await stack.submit(agent, user="ada") for agent in ("echo", "held")]
    await stack.result(ended)
    await gate.reached()
    journal, keys = JetStreamJournal(bus), JetStreamKeyValue(bus, subjects.KEYS_BUCKET)
    for run in (ended, live):
        await bus.store(journal.locate("acme", run)[1], damage)
    await keys.swap("acme.key", b"ada", 0)

    assert (await stack.ok("DELETE", "/v1/users/ada"))["removed"]["runs"] == 2
    for run in (ended, live):
        stream, subject = journal.locate("acme", run)
        first = await bus.stored(stream, seq=1, next_by_subj=subject)
        assert first.seq == await journal.tombstone("acme", run)
    assert (await keys.get("acme.key")).value == b"erased"
    gate.open()


async def test_a_session_goes_on_tainted_after_a_damaged_run(stack, bus):
    await stack.up(echo())
    first = await stack.submit("echo", session="s")
    await stack.result(first)
    await bus.store(JetStreamJournal(bus).locate("acme", first)[1], b"\xff")
    second = await stack.submit("echo", session="s")
    assert (await stack.result(second))["status"] == "completed"
    [joined] = [e["data"] for e in await stack.events(second) if e["type"] == events.SESSION_JOINED]
    assert list(joined) == ["untrusted_source"]


async def test_a_result_that_a_crashed_erasure_only_replaced_is_overwritten(
    stack, bus, nats_server
):
    await stack.up(echo())
    await stack.start("memory")
    keys = JetStreamKeyValue(bus, subjects.KEYS_BUCKET)
    done = Record("done", "run", None, MARK, person=names.person("acme", "ada"))
    note = encode(without_result(done))
    await keys.swap("acme.key", note, await keys.swap("acme.key", encode(done), 0))
    await eventually(lambda: in_files(nats_server) == {"KV_KEYS"})

    await stack.ok("DELETE", "/v1/users/ada")
    assert in_files(nats_server) == set()
    assert (await keys.get("acme.key")).value == note
