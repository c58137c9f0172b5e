"""Deps, instructions, and `run_sync`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from tailrace import Agent, LimitReached, RunError, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.facts import ToolFinished
from tests.kit.probe import Probe, for_ever, printed_by

ECHO = ScriptedModel(lambda request: request.instructions)


class Shop:
    def __init__(self, failures=0):
        self.failures, self.log = failures, []

    @asynccontextmanager
    async def open(self):
        self.log.append("open")
        await asyncio.sleep(0)
        if len(self.log) <= self.failures:
            raise TimeoutError("No database.")
        yield "shop"
        self.log.append("close")

    def agent(self):
        return Agent("a", model=ECHO, lifespan=self.open, instructions=lambda ctx: ctx.deps)


def test_agents_and_runs_share_a_lifespan_which_closes_with_the_loop():
    shop = Shop()

    async def main():
        results = await asyncio.gather(*(shop.agent().run("go") for _ in range(5)))
        assert ([each.output for each in results], shop.log) == (["shop"] * 5, ["open"])

    asyncio.run(main())
    assert shop.log == ["open", "close"]


async def test_deps_replace_the_lifespan():
    shop = Shop()
    assert (await shop.agent().run("go", deps="fake")).output == "fake"
    assert shop.log == []


async def test_a_lifespan_that_fails_is_tried_again_by_the_next_run():
    agent = Shop(failures=1).agent()
    with pytest.raises(RunError, match="lifespan of a raised TimeoutError") as raised:
        await agent.run("go")
    assert str(raised.value.__cause__) == "No database."
    assert (await agent.run("go")).output == "shop"


async def test_a_run_that_gives_up_on_a_slow_lifespan_leaves_it_to_the_others(virtual_time):
    @asynccontextmanager
    async def slow():
        await asyncio.sleep(10)
        yield

    agent = Agent("a", model=ECHO, lifespan=slow, instructions="ready")
    patient = asyncio.create_task(agent.run("go"))
    with pytest.raises(LimitReached):
        await agent.run("go", timeout=1)
    assert not patient.done()
    assert (await patient).output == "ready"


async def test_instructions_are_made_once_for_each_run():
    users = []

    async def instructions(ctx):
        users.append(ctx.user)
        return f"Help {ctx.user}."

    agent = Agent("a", instructions=instructions)
    for user in "ada", "bob":
        probe = Probe(call("missing"))
        await probe.run(agent, user=user)
        assert probe.request.instructions == f"Help {user}."
    assert users == ["ada", "bob"]


async def nothing(): ...


@pytest.mark.parametrize(("broken", "cause"), [(nothing, "not text"), (for_ever, "TimeoutError")])
async def test_instructions_that_fail_end_the_run(virtual_time, broken, cause):
    with pytest.raises(RunError, match=f"instructions function failed.*{cause}"):
        await Agent("a", model=ECHO, instructions=broken).run("go")


def test_run_sync_from_many_threads_enters_the_lifespan_once():
    shop = Shop()
    with ThreadPoolExecutor(8) as pool:
        outputs = [result.output for result in pool.map(shop.agent().run_sync, "abcdefgh")]
    assert (outputs, shop.log) == (["shop"] * 8, ["open"])


async def test_run_sync_works_where_a_loop_is_running_as_in_a_notebook():
    assert Shop().agent().run_sync("go").output == "shop"


def test_run_sync_inside_a_tool_works_in_a_thread_and_is_refused_on_its_own_loop():
    inner = Shop().agent()

    @tool(effect="read")
    def plain():
        return inner.run_sync("go").output

    @tool(effect="read")
    async def blocking():
        return inner.run_sync("go").output

    probe = Probe(call("plain"), call("blocking"))
    Agent("outer", tools=[plain, blocking]).run_sync("go", model=probe, tracer=probe)
    assert probe.told[0] == "shop"
    assert "await agent.run" in probe.facts(ToolFinished)[1].detail


def test_run_sync_survives_an_exit_on_its_loop():
    with pytest.raises(SystemExit):
        Agent("a", model=ScriptedModel([SystemExit(3)])).run_sync("go")
    assert Shop().agent().run_sync("go").output == "shop"


def test_each_side_of_a_fork_has_its_own_lifespan_and_closes_only_that_at_exit():
    program = """
        import os, sys
        from contextlib import asynccontextmanager
        from tailrace import Agent
        from tailrace.models.scripted import ScriptedModel

        @asynccontextmanager
        async def lifespan():
            owner = who
            try:
                yield owner
            finally:
                os.write(1, f"closed {owner}\\n".encode())

        echo = ScriptedModel(lambda request: request.instructions)
        agent = Agent("a", model=echo, lifespan=lifespan, instructions=lambda ctx: ctx.deps)
        who = "parent"
        print(agent.run_sync("go").output, flush=True)
        if os.fork() == 0:
            who = "child"
            print(agent.run_sync("go").output, flush=True)
            sys.exit()
        os.wait()
        print(agent.run_sync("go").output, flush=True)
    """
    assert printed_by(program) == ["parent", "child", "closed child", "parent", "closed parent"]
