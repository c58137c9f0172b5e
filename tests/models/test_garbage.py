"""A run's prompts are freed when it ends, and wait for no collection."""

import gc

import pytest

from tailrace import Agent, tool
from tests.support.fake_provider import call


@tool(effect="read")
async def lookup(key: str) -> str:
    """Look a key up."""
    return key


@pytest.mark.no_replay("The witness would keep what the run should let go.")
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_run_leaves_no_cycle(api, connect, is_streamed):
    model = await connect(api([call("lookup", key="a"), "Done."]))
    agent = Agent("looker", model=model, tools=[lookup])
    gc.freeze()  # What earlier tests left can take several collections to go.
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        if is_streamed:
            assert [piece async for piece in agent.stream("Hi.")][-1].output == "Done."
        else:
            assert (await agent.run("Hi.")).output == "Done."
        gc.collect()
        kinds = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
    assert {kind for kind in kinds if kind.__module__.startswith("tailrace")} == set()
