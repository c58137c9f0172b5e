"""Approvals, children and undos, under replay and under the test kit."""

import pytest

from tailrace import Agent, Ask, ModelError, Tool
from tailrace.inprocess import MemoryKeyValue
from tailrace.replay import replay
from tailrace.testing import FakeTool, ScriptedModel, Trace, call, crash_test, with_fakes


def trip(world, *, rule=lambda: Ask("It is dear."), undo=True):
    """A child books, with a person's consent. Then the parent fails, and the booking is undone."""

    async def book(city: str) -> str:
        world.append(f"booked {city}")
        return "H1"

    async def cancel(city: str) -> None:
        world.append(f"cancelled {city}")

    booking = Tool(book, effect="irreversible")
    booking.authorize(rule)
    if undo:
        booking.undo(cancel)
    hotels = Agent(
        "hotels", tools=[booking], model=ScriptedModel([call("book", city="Oslo"), "Ok."])
    )
    return Agent("trip", tools=[hotels], model=ScriptedModel([call("hotels", input="Oslo")]))


async def failed(agent):
    trace = Trace()
    with pytest.raises(ModelError):
        await agent.run("Plan.", tracer=trace, approve=lambda _: True, keys=MemoryKeyValue())
    return trace


async def test_the_whole_tree_replays_and_nothing_is_done_or_undone():
    recording, world = (await failed(trip([]))).recording, []

    result = await replay(recording, trip(world))

    assert (result.identical, result.runs, world) == (True, 3, [])
    (found,) = (await replay(recording, trip(world, rule=lambda: True))).divergences
    assert found.recorded.startswith("asks a person about book") and "authorize" in found.advice
    assert "undo" in (await replay(recording, trip(world, undo=False))).divergences[0].advice
    alone = Agent("trip", tools=[])
    assert (await replay(recording, alone)).skipped == ("hotels",)


async def test_a_fake_reaches_a_child_and_takes_the_undo_too():
    agent = trip(world := [])
    hotels = agent.family()[1]
    book = FakeTool(hotels.tools.get("book"), "H2")

    recording = (await failed(with_fakes(agent, book))).recording

    assert (book.calls, book.undoer.calls, world) == ([{"city": "Oslo"}], [{"city": "Oslo"}], [])
    *_, undoing = recording.runs.values()
    Trace(type(recording).of(undoing)).assert_calls("book", call("undo_book", city="Oslo"))
    faked = await failed(with_fakes(agent, FakeTool(hotels, "All full.")))
    assert (faked.calls[0].result, len(faked.recording.runs)) == ("All full.", 1)


async def test_a_crash_repeats_neither_the_booking_nor_its_undo():
    report = await crash_test(trip([]), "Plan.", approve=lambda _: True)

    assert report.effects == ("book(city='Oslo')", "undo_book(city='Oslo')")
    assert (report.ending, report.unsafe, len(report.parked)) == ("model_rejected", [], 4)
