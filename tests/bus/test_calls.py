import asyncio

import pytest

from tailrace.bus import connect
from tailrace.bus.calls import Caller, Method, each, serve
from tailrace.bus.connection import INLINE_BYTES
from tailrace.errors import NotFound, TailraceError, Unavailable
from tailrace.tasks import until_available
from tailrace_schemas.errors import ErrorCode
from tests.support.waiting import eventually

# So patient that a test can pass only if the failure is reported, not waited out.
SHOUT = Method("crier", "shout", str, str, timeout=600)


class Crier:
    def __init__(self):
        self.batches = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def __call__(self, questions):
        self.batches.append(questions)
        await self.may_answer.wait()
        return [question.upper() for question in questions]


@pytest.fixture
async def crier(bus):
    async with serve(bus, SHOUT, crier := Crier()):
        yield crier


@pytest.fixture
def shout(bus):
    return Caller(bus, SHOUT)


async def test_calls_made_together_travel_together_and_each_gets_its_own_answer(crier, shout):
    words = [f"word {number}" for number in range(100)]
    assert await asyncio.gather(*map(shout, words)) == [word.upper() for word in words]
    assert await shout("@later") == "@LATER"
    assert crier.batches == [words, ["@later"]]


async def test_a_batch_is_split_before_it_outgrows_a_message(bus, crier, shout):
    words = [letter * (INLINE_BYTES // 3) for letter in "abcde"]
    assert await asyncio.gather(*map(shout, words)) == [word.upper() for word in words]
    assert sorted(map(len, crier.batches)) == [1, 2, 2]
    assert (await bus.stream_state("OBJ_TRANSIT"))["last_seq"] == 0


async def test_a_large_call_goes_by_reference_alone_and_leaves_nothing_behind(bus, crier, shout):
    words = ["a", "b" * 5_000_000, "c"]
    assert await asyncio.gather(*map(shout, words)) == [word.upper() for word in words]
    assert sorted(crier.batches) == [[word] for word in words]
    transit = await bus.stream_state("OBJ_TRANSIT")
    assert transit["last_seq"] > transit["messages"] == 0


async def test_one_question_s_failure_is_typed_and_spares_its_neighbours(bus, shout):
    async def answer(word):
        if word == "lost":
            raise NotFound("No such word.")
        return {"fine": "FINE"}[word]

    async with serve(bus, SHOUT, each(answer)):
        asked = map(shout, ["lost", "secret", "fine"])
        lost, bug, fine = await asyncio.gather(*asked, return_exceptions=True)
    assert (type(lost), lost.message) == (NotFound, "No such word.")
    assert (type(bug), bug.code) == (TailraceError, ErrorCode.INTERNAL)
    assert "KeyError" in bug.message and "secret" not in bug.message
    assert fine == "FINE"


@pytest.mark.parametrize("raised, seen", [(NotFound, NotFound), (KeyError, Unavailable)])
async def test_a_failure_of_the_whole_batch_reaches_every_caller(bus, shout, raised, seen):
    async def fail(_):
        raise raised("Broken.")

    async with serve(bus, SHOUT, fail):
        errors = await asyncio.gather(shout("a"), shout("b"), return_exceptions=True)
    assert list(map(type, errors)) == [seen, seen]


async def test_a_question_that_the_service_cannot_read_is_turned_away(bus, crier):
    with pytest.raises(Unavailable):
        await Caller(bus, Method("crier", "shout", int, str, timeout=600))(7)
    assert crier.batches == []


async def test_with_no_responder_the_error_names_the_service(shout):
    with pytest.raises(Unavailable, match="The crier service is not answering"):
        await shout("a")


async def test_a_silent_service_times_out(bus, crier):
    crier.may_answer.clear()
    with pytest.raises(Unavailable):
        await Caller(bus, Method("crier", "shout", str, str, timeout=0.05))("a")
    crier.may_answer.set()


async def test_a_cancelled_caller_does_not_disturb_its_batch(crier, shout):
    crier.may_answer.clear()
    gone, stays = asyncio.create_task(shout("a")), asyncio.create_task(shout("b"))
    await eventually(lambda: crier.batches)
    gone.cancel()
    crier.may_answer.set()
    assert await stays == "B"


async def test_a_replica_that_leaves_answers_every_call_that_had_reached_it(bus, settings):
    stop = False

    async def keep_calling():
        while not stop:
            assert await Caller(bus, SHOUT)("a") == "A"

    async with serve(bus, SHOUT, Crier()), asyncio.TaskGroup() as callers:
        for _ in range(20):
            callers.create_task(keep_calling())
        for _ in range(5):
            async with connect(settings, "leaving") as other, serve(other, SHOUT, crier := Crier()):
                await eventually(lambda crier=crier: crier.batches)
        stop = True


async def test_calls_fail_with_the_server_and_work_when_it_is_back(crier, shout, nats_server):
    crier.may_answer.clear()
    waiting = asyncio.create_task(shout("in flight"))
    await eventually(lambda: crier.batches)
    nats_server.process.kill()
    with pytest.raises(Unavailable):
        await waiting
    with pytest.raises(Unavailable):
        await shout("in the outage")
    crier.may_answer.set()
    nats_server.start()
    assert await until_available(lambda: shout("back")) == "BACK"
    assert crier.batches == [["in flight"], ["back"]]
