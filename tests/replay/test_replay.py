import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from pydantic import field_validator

from tailrace import Budget, ConfigError, ToolContext, tool
from tailrace.config import Settings
from tailrace.engine import decide as engine
from tailrace.replay import Recording, replay, replay_sync
from tailrace_schemas import facts
from tests.replay.shop import Resolution, recorded, shop
from tests.simulation import agents
from tests.simulation.world import simulate


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_the_same_code_replays_identically_and_touches_nothing():
    world = []

    @asynccontextmanager
    async def lifespan():
        world.append("opened")
        yield

    recording = await recorded(shop())
    result = await replay(recording, shop(world, lifespan=lifespan))

    assert (result.identical, result.runs, result.events) == (True, 1, len(recording.events))
    assert result.decided == 6  # The start, three requests, the refund's intent and the result.
    assert world == []


def refusing(value):
    raise ValueError("no such order")


class Picky(Resolution):
    @field_validator("refunded")
    @classmethod
    def _small(cls, value):
        return refusing(value)


Picky.__name__ = "Resolution"


@pytest.mark.parametrize(
    ("change", "step", "was", "now", "advice"),
    [
        ({"rule": lambda amount: amount <= 10}, 2, "runs refund(", "refuses refund(", "authorize"),
        ({"key": lambda order_id: f"r-{order_id}"}, 2, "key 'A1'", "key 'r-A1'", "done again"),
        ({"valid_id": refusing}, 1, "ends ok: It cost 40.", "no such order", "validator"),
        ({"output": Picky}, 3, "completes with", "rejects the answer", "output type"),
        ({"without": ["refund"]}, 1, "find_order(", "the tool refund is gone", "runs move"),
    ],
)
async def test_a_divergence_says_where_what_was_what_is_and_what_to_do(
    change, step, was, now, advice
):
    result = await replay(await recorded(shop()), shop(**change), ignore_setup=True)

    (found,) = result.divergences
    assert found.step == step
    assert was in found.recorded and now in found.now and advice in found.advice
    with pytest.raises(AssertionError, match=f"diverged at step {step} "):
        result.assert_identical()


@pytest.mark.parametrize("strict", [{"rule": lambda: False}, {"valid_id": refusing}])
async def test_a_call_that_was_refused_and_now_would_run_diverges_without_running(strict):
    world = []
    (found,) = (await replay(await recorded(shop(**strict)), shop(world))).divergences
    assert found.recorded.startswith("refuses") and found.now.startswith("runs")
    assert world == []


async def test_each_change_to_the_setup_is_listed_and_the_replay_goes_on():
    @tool(effect="read")
    def track() -> str: ...

    recording = await recorded(shop(instructions="x" * 500 + " Be brief. " + "y" * 500))
    changed = shop(
        instructions="x" * 500 + " Be kind. " + "y" * 500, extra=[track], budget=Budget(1)
    )

    result = await replay(recording, changed)

    assert [each.changed for each in result.divergences] == ["instructions", "tools", "budget"]
    assert "Be brief." in result.divergences[0].recorded and len(result.divergences[0].now) < 200
    assert result.decided == 6
    assert (await replay(recording, changed, ignore_setup=True)).identical


async def test_a_function_of_the_instructions_is_run_unless_it_needs_the_world():
    def fetched(ctx: ToolContext):
        return f"The shop is {ctx.deps}."

    def parts(greeting, closing):
        return [lambda ctx: f"{greeting} {ctx.user}.", fetched, closing]

    recording = await recorded(shop(instructions=parts("Serve", "End.")), user="ada", deps="open")

    assert (await replay(recording, shop(instructions=parts("Serve", "End.")))).identical
    assert not (await replay(recording, shop(instructions=parts("Serve", "Stop.")))).identical
    assert not (await replay(recording, shop(instructions=parts("Help", "End.")))).identical
    assert (
        await replay(recording, shop(instructions=parts("Help", "End.")), hooks=False)
    ).identical


@pytest.mark.parametrize("act", ["deps", "secret", "socket", "write", "remove", "program"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_rule_that_reaches_out_is_stopped_and_answered_from_the_record(
    act, is_async, tmp_path
):
    recording, old, new = await recorded(shop()), tmp_path / "old", tmp_path / "new"
    old.touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        acts = {
            "deps": lambda ctx: ctx.deps,
            "secret": lambda ctx: ctx.secret("payments"),
            "socket": lambda _: socket.create_connection(server.getsockname()).close(),
            "write": lambda _: new.write_text("x"),
            "remove": lambda _: old.unlink(),
            "program": lambda _: subprocess.run([sys.executable, "-c", "open('new', 'w')"]),
        }

        def rule(ctx):
            try:
                acts[act](ctx)
            except Exception:
                return False
            return False

        async def async_rule(ctx):
            return rule(ctx)

        assert (await replay(recording, shop(rule=async_rule if is_async else rule))).identical
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert old.exists() and not new.exists()


async def test_the_rest_of_the_process_is_not_sealed(tmp_path):
    inside, written = asyncio.Event(), asyncio.Event()

    async def rule():
        inside.set()
        await written.wait()
        return True

    replaying = asyncio.create_task(replay(await recorded(shop()), shop(rule=rule)))
    await inside.wait()
    (tmp_path / "mine").write_text("x")
    written.set()
    assert (await replaying).identical


@pytest.mark.no_replay("The engine is broken on purpose.")
async def test_a_change_to_the_engine_is_noticed(monkeypatch):
    recording = await recorded(shop())
    monkeypatch.setattr(engine, "decide", lambda state, now: engine.SetUp())
    (found,) = (await replay(recording, shop())).divergences
    assert (found.recorded, found.now) == ("asks the model", "accepts the input and starts")


async def test_every_prefix_replays_as_a_run_in_flight_does():
    events = (await recorded(shop())).events
    for length in range(1, len(events)):
        assert (await replay(Recording.of(events[:length]), shop())).identical


async def test_a_missing_agent_is_named():
    with pytest.raises(ConfigError, match="needs the agent shop, and the agents here are: none"):
        await replay(await recorded(shop()))


@pytest.mark.no_replay("It replays them itself.")
def test_runs_that_met_every_kind_of_fault_replay_identically():
    writes = {tool.name: tool for tool in (*agents.WRITES, *agents.UNDOABLE, *agents.ASKING)}
    kinds, settings = set(), Settings()
    for seed in range(300):
        trace = simulate(seed).trace
        starts = [each.data for each in trace if isinstance(each.data, facts.RunStarted)]
        names = [tool.name for start in starts for tool in start.tools if tool.name in writes]
        agent = agents.agent_with(*map(writes.get, dict.fromkeys(names)))
        recording = Recording.parse(Recording.of(trace).encode())
        replay_sync(recording, agent, settings=settings).assert_identical()
        kinds |= {type(each.data) for each in trace}
    assert {facts.ToolResolved, facts.RunMoved, facts.ChildFinished, facts.ModelSwitched} < kinds
