"""Messages to an agent that is at work: each is read once, whatever stops meanwhile."""

import asyncio

import pytest

from tailrace import AccessDenied, RateLimited, tool
from tailrace.errors import Unavailable
from tailrace.models.scripted import call
from tailrace.program import Program
from tailrace.replay import replay
from tailrace.steps import step
from tailrace_gateway.intake import Intake
from tailrace_gateway.rooms import turns
from tests.gateway.kit import Gate, kinds
from tests.gateway.travel import Travel
from tests.rooms.kit import agent_of, heard, replies_in
from tests.support.waiting import eventually


def slow(gate, name="slow", **options):
    async def script(request):
        await gate.pass_through(heard(request))
        return " | ".join(heard(request))

    return agent_of(name, script, **options)


async def test_a_message_steers_the_next_step_and_anothers_taints_the_run(stack, people):
    travel, gate = Travel(), Gate()

    @tool(effect="read", trusted=True)
    async def look(ctx) -> str:
        """Look."""
        await gate.pass_through(ctx.room.id)
        return "Seen. " * 400

    def script(request):
        wish = heard(request)[-1]
        return [call("look"), call("book", what=wish), wish][replies_in(request)]

    agent = agent_of("planner", script, tools=[look, travel.book], max_result_chars=1000)
    await stack.up(agent)
    ann, bob = await people.named("ann", "bob")
    own, shared = await people.room("planner"), await people.room("planner")
    for room in (own, shared):
        await ann.rooms.post(room, "Rome.")
    await gate.reached(2)
    await ann.rooms.post(own, "@bob lunch?")
    steering = await ann.rooms.post(own, "No, Oslo.")
    await bob.rooms.post(shared, "No, Bali.")
    gate.open()

    [reply] = await people.endings(own, 1)
    assert (reply.text, reply.answers) == ("ann: No, Oslo.", (1, steering.seq))
    events = kinds(await stack.events(reply.run_id))
    assert [events.count(kind) for kind in ("run.claimed", "message.added")] == [1, 1]
    assert "history.stored" in events and sorted(gate.came) == sorted([own, shared])

    [waiting] = await people.entries(shared, "waiting", count=1)
    asked = await ann.approvals.get(waiting.approval)
    assert "someone else" in asked.untrusted_source and travel.log == ["book ann: No, Oslo."]

    # Nor does a turn of one's own trust what others said before it.
    with pytest.raises(AccessDenied):
        await bob.rooms.stop(shared, "planner")
    await ann.rooms.stop(shared, "planner")
    await people.endings(shared, 1)
    await ann.rooms.post(shared, "Paris.")
    later = (await people.entries(shared, "waiting", count=2))[1]

    recordings = [await people.product.export(run) for run in (reply.run_id, later.run_id)]
    await stack.down()
    for recording in recordings:
        (await replay(recording, agent, settings=stack.settings)).assert_identical()


async def test_an_answer_waits_for_unread_messages_and_late_ones_begin_the_next_turn(stack, people):
    gate = Gate()
    await stack.up(slow(gate, max_steps=2), slow(gate, "last", max_steps=1))
    ann, bob = await people.named("ann", "bob")
    room, late = await people.room("slow"), await people.room("last")
    for each in (room, late):
        await ann.rooms.post(each, "One.")
    await gate.reached(2)
    for each in (room, late):
        await bob.rooms.post(each, "Two.")
    await bob.rooms.post(room, "Mine.", steer=False)
    gate.open()

    steered, own = await people.endings(room, 2)
    assert (steered.user, steered.text, steered.answers) == ("ann", "ann: One. | bob: Two.", (1, 3))
    assert (own.user, own.answers) == ("bob", (4,)) and own.text.endswith("| bob: Mine.")
    first, second = await people.endings(late, 2)
    assert (first.text, second.user) == ("ann: One.", "bob")
    assert second.text == "ann: One. | last: ann: One. | bob: Two."


async def test_no_message_is_lost_or_read_twice_across_restarts(stack, people, monkeypatch):
    gate = Gate()
    await stack.up(slow(gate))
    ann, bob = await people.named("ann", "bob")
    room = await people.room("slow")
    await bob.rooms.post(room, "Before.", to=[])

    # Each of these takes effect, and then seems to have failed.
    def failing_once(owner, name):
        real = getattr(owner, name)

        async def then_fail(*arguments, **options):
            monkeypatch.setattr(owner, name, real)
            await real(*arguments, **options)
            raise Unavailable("The answer was lost.")

        monkeypatch.setattr(owner, name, then_fail)

    failing_once(Intake, "accept")
    failing_once(turns.Turns, "_close")
    await ann.rooms.post(room, "One.")
    for count, text in enumerate(["Two.", "Three."], 1):
        await gate.reached(count)
        await bob.rooms.post(room, text)
        await stack.stop("runner")
        await stack.stop("gateway")
        await stack.start("gateway")
        await stack.start("runner")
    await gate.reached(3)
    await stack.stop("gateway")
    gate.open()
    await stack.start("gateway")

    [reply] = await people.endings(room, 1)
    assert reply.text == "bob: Before. | ann: One. | bob: Two. | bob: Three."
    assert len(gate.came) == 3 and len((await people.product.runs()).runs) == 1
    assert not (await ann.rooms.get(room)).working


async def test_a_message_that_a_cancelled_run_heard_but_never_answered_begins_a_turn(stack, people):
    gate = Gate()
    await stack.up(slow(gate), without=["runner"])
    [ann] = await people.named("ann")
    room = await people.room("slow")
    await ann.rooms.post(room, "One.")
    again = await ann.rooms.post(room, "Two.")
    await stack.start("runner")
    await gate.reached()
    assert gate.came == [["ann: One.", "ann: Two."]]
    await ann.rooms.stop(room, "slow")
    gate.open()
    cancelled, reply = await people.endings(room, 2)
    assert (cancelled.answers, reply.answers) == ((1,), (again.seq,))


async def test_of_many_messages_at_once_each_is_answered_once(stack, people, monkeypatch):
    await stack.up(agent_of("brief", lambda request: "Done."))
    speakers = await people.named("ann", "bob", "cat")
    room = await people.room("brief")

    async def talk(client):
        return [(await client.rooms.post(room, f"Number {n}.")).seq for n in range(8)]

    posted = sorted(seq for some in await asyncio.gather(*map(talk, speakers)) for seq in some)
    answered = []
    async for entry in people.product.rooms.follow(room):
        answered += entry.answers if entry.kind == "reply" else ()
        if set(answered) == set(posted):
            break
    assert sorted(answered) == posted and not (await speakers[0].rooms.get(room)).working

    await stack.stop("runner")
    monkeypatch.setattr("tailrace_gateway.rooms.posting.MAX_WAITING", 1)
    speakers[0].retry_for = 0
    await speakers[0].rooms.post(room, "Waits.")
    with pytest.raises(RateLimited):
        await speakers[0].rooms.post(room, "Too many.")


async def test_a_program_is_never_steered(stack, people):
    gate = Gate()

    @tool(effect="read", trusted=True)
    async def hold() -> str:
        """Wait."""
        await gate.pass_through("")
        return "Held."

    def steps(said):
        yield from step(hold)
        return said

    await stack.up(Program("fixed", steps, tools=[hold]))
    room = await people.room("fixed")
    await people.product.rooms.post(room, "One.", user="ann")
    await gate.reached()
    await people.product.rooms.post(room, "Two.", user="bob")
    gate.open()
    assert [each.text for each in await people.endings(room, 2)] == [
        '{"person":"ann","text":"One."}',
        '{"person":"bob","text":"Two."}',
    ]


async def test_a_turn_can_be_stopped_before_intake_has_taken_it(stack, people, monkeypatch):
    async def over_its_rate(*_, **__):
        refusals.append(True)
        raise RateLimited("Too many.")

    gate, refusals = Gate(), []
    await stack.up(slow(gate))
    [ann] = await people.named("ann")
    room = await people.room("slow")
    with monkeypatch.context() as patch:
        patch.setattr(Intake, "accept", over_its_rate)
        await ann.rooms.post(room, "One.")
        await eventually(lambda: refusals)
        await ann.rooms.stop(room, "slow")
    [ended] = await people.endings(room, 1)
    assert (ended.error, ended.answers, gate.came) == ("cancelled", (1,), [])
