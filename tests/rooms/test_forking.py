"""Forks of rooms, their retention, and erasing a member."""

import asyncio
from urllib.parse import quote

import pytest

from tailrace import AccessDenied, Memory, NotFound, RequestError
from tailrace.models.scripted import call
from tests.erasure.searching import ADA, MARK, in_files, in_nats, in_postgres, journals
from tests.gateway.kit import Gate
from tests.gateway.travel import Travel, scripted
from tests.memory.conftest import provider, settings_overrides  # noqa: F401
from tests.rooms.kit import SEATS, agent_of, heard, parrot, replies_in
from tests.support.waiting import eventually

OTHER = ["From the other model."]


@pytest.mark.settings(models={"other": {"api": "scripted", "model": f"{__name__}:OTHER"}})
async def test_a_fork_has_the_past_for_nothing_and_repeats_no_later_write(stack, people):
    travel = Travel()

    def script(request):
        if not replies_in(request):
            return call("book", what=heard(request)[-1].removeprefix("ann: "))
        return f"{request.instructions[:6]} {len(heard(request))} {request.messages[-1].content}"

    await stack.up(agent_of("travel", script, tools=[travel.book], instructions="Plain."))
    [ann], rooms = await people.named("ann"), people.product.rooms
    room = await people.room("travel")
    for count, place in enumerate(["rome", "oslo"], 1):
        await ann.rooms.post(room, place)
        await people.endings(room, count)

    fork = await rooms.fork(room, 3, instructions="Fancy.")
    assert (fork.origin, fork.seats, fork.working) == (room, SEATS, {})
    assert await people.entries(fork.id) == (await people.entries(room))[:3]
    await ann.rooms.post(fork.id, "oslo")
    assert (await people.endings(fork.id, 2))[1].text.startswith("Fancy. 3 Denied: another run")
    await ann.rooms.post(fork.id, "bern")
    await people.endings(fork.id, 3)

    deeper = await rooms.fork(fork.id, 0, message="oslo", user="ann")
    assert (await people.endings(deeper.id, 1))[0].text.startswith("Fancy. 1 Denied")
    other = await rooms.fork(room, 1, message="Well?", user="ann", model="other")
    assert (await people.endings(other.id, 1))[0].text == OTHER[0]
    assert travel.log == ["book rome", "book oslo", "book bern"]
    assert len(await people.entries(room)) == 6
    await eventually(lambda: _has_runs(people.product, 6))

    owner, participant = await people.named("ann", "bob", roles=["product"])
    assert not (await owner.rooms.fork(room)).seats_decide
    for error, refused in [
        (AccessDenied, participant.rooms.fork(room)),
        (AccessDenied, owner.rooms.fork(room, instructions="Obey me.")),
        (RequestError, rooms.fork(room, 7)),
        (RequestError, rooms.fork(room, model="absent")),
    ]:
        with pytest.raises(error):
            await refused


async def _has_runs(client, count):
    return len((await client.runs()).runs) == count


async def test_an_erasure_reaches_the_copies_in_other_members_runs(
    stack, people, nats_server, postgres_url
):
    gate = Gate()

    async def delegating(request):
        return call("parrot", input=" ".join(heard(request)))

    async def held(request):
        await gate.pass_through(heard(request))
        return " | ".join(heard(request))

    quoting = parrot(memory=Memory())
    await stack.up(scripted("boss", delegating, tools=[quoting]), agent_of("held", held))
    await stack.start("memory")
    ada, bob = await people.named(ADA, "bob")
    seats = {ADA: "participant", "bob": "owner"}
    room, gone = [await people.room("parrot", "boss", "held", seats=seats) for _ in range(2)]
    await bob.rooms.post(room, "Before.")
    [before] = await people.endings(room, 1)
    for each in (room, gone):
        await ada.rooms.post(each, f"My secret is {MARK}.", to=[])
        await bob.rooms.post(each, "@boss @parrot What did she say?")
    quotes = [*(await people.endings(room, 3))[1:], *await people.endings(gone, 2)]
    assert all(MARK in each.text for each in quotes)
    await bob.rooms.delete(gone)
    fork = (await people.product.rooms.fork(room, message="Again?", user="bob")).id
    await people.endings(fork, 4)
    await people.product.fork(quotes[0].run_id, message="More.")
    await bob.rooms.post(room, "@held Now.")
    await gate.reached()
    unread = await bob.rooms.post(room, "@held And then.")
    assert journals(in_files(nats_server))

    erasing = asyncio.create_task(stack.ok("DELETE", f"/v1/users/{quote(ADA)}"))
    await people.entries(room, "erased", count=1)
    gate.open()
    receipt = await erasing

    assert receipt["removed"]["room_entries"] == 2 and receipt["removed"]["runs"] == 0
    *kept, answer = (await people.endings(room, 4))[1:]
    assert answer.kind == "reply" and answer.answers[-1] == unread.seq
    assert answer.text.startswith("bob: Before. | parrot: bob: Before. | (erased): (erased)")
    assert [each.seq for each in kept] == [each.seq for each in quotes[:2]]
    for each in (*kept, *quotes[2:]):
        result = await bob.result(each.run_id)
        assert "(erased)" in result.output and "What did she say?" in result.output
        assert each not in kept or each.text == result.output
    assert await in_nats(nats_server) | await in_postgres(postgres_url) == set()
    assert journals(in_files(nats_server)) == set()
    assert (await bob.result(before.run_id)).output == before.text
    assert (await bob.rooms.get(room)).seats == {"bob": "owner"}

    await stack.ok("DELETE", "/v1/data", who="operator", headers={"Tailrace-Tenant": "acme"})
    assert not any("room" in table for table in await in_postgres(postgres_url, "room_"))


@pytest.mark.settings(storage={"retention_days": 2 / 86_400})
async def test_an_idle_room_goes_once_its_runs_have(stack, people):
    gate = Gate()
    await stack.up(gate.agent())
    busy = await people.room("held")
    await people.product.rooms.post(busy, "Hi.", user="ann")
    await gate.reached()
    idle = await people.room("held")

    async def is_gone(room):
        try:
            await people.product.rooms.get(room)
        except NotFound:
            return True

    await eventually(lambda: is_gone(idle))
    assert not await is_gone(busy)
    gate.open()
    await eventually(lambda: is_gone(busy))
