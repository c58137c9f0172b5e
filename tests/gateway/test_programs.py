"""No model is given a program's tools."""

from tailrace import Client, Program, step, tool
from tests.support.fake_openai import FakeOpenAI
from tests.support.servers import TOKENS


async def test_a_fork_cannot_hand_a_program_to_a_model(stack):
    @tool(effect="read", trusted=True)
    def look() -> str:
        return "Seen."

    def steps(_):
        return (yield from step(look))

    async with FakeOpenAI(["Mine now."]) as fake, Client(stack.url, TOKENS["acme"]) as client:
        await stack.up(Program("plain", steps, tools=[look]), models={"other": fake.config()})
        run = (await client.run("plain", "Go.")).run_id
        for at in (1, 2):
            error = (await stack.result(await client.fork(run, at, model="other")))["error"]
            assert error["message"] == "plain is a program, which other cannot take over."
        assert (await client.result(await client.fork(run, 2))).output == "Seen."
    assert fake.requests == []
