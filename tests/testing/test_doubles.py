import socket

import pytest

from tailrace import Agent, ConfigError, ToolContext, ToolFailed, ToolRetry, tool
from tailrace.testing import (
    FakeTool,
    FunctionModel,
    NetworkForbidden,
    ScriptedModel,
    Trace,
    call,
    forbid_network,
    make_context,
    with_fakes,
)
from tests.replay.shop import recorded, shop


async def test_a_fake_replaces_the_body_and_keeps_the_schema_and_the_rule():
    world = []
    agent = shop(world, rule=lambda amount: amount <= 10)
    find = FakeTool(agent.tools.get("find_order"), ToolFailed("Gone."), lambda order_id: order_id)
    refund = FakeTool(agent.tools.get("refund"))

    trace = Trace(await recorded(with_fakes(agent, find, refund)))

    assert [(each.outcome, each.result) for each in trace.calls[:2]] == [
        ("failed", "Gone."),
        ("ok", "B2"),
    ]
    assert (find.calls, refund.calls) == ([{"order_id": "A1"}, {"order_id": "B2"}], [])
    trace.assert_denied("refund")
    assert set(world) == {"asked"}
    assert not isinstance(agent.tools.get("refund"), FakeTool)


async def test_a_fake_never_calls_the_real_reconcile(virtual_time):
    @tool(timeout=0.01)
    def pay() -> str: ...

    pay.reconcile(lambda: pytest.fail("The real receiver was asked."))
    fake = FakeTool(pay, ConnectionError, "Paid.")
    agent = Agent("a", tools=[pay], model=ScriptedModel([call("pay"), "Done."]))

    assert Trace(await recorded(with_fakes(agent, fake))).calls[0].result == "Paid."


def test_mistakes_with_fakes_are_named():
    def other() -> str: ...

    with pytest.raises(ConfigError, match=r"has no tool other\. It has: find_order, refund"):
        with_fakes(shop(), FakeTool(other))
    with pytest.raises(ConfigError, match="takes 'order'"):
        FakeTool(other, lambda order: order)
    with pytest.raises(ConfigError, match="Only a run calls"):
        FakeTool(other, ToolRetry)()


async def test_a_function_model_keeps_each_request_as_it_was():
    model = FunctionModel(lambda request: "Bye." if len(request.messages) > 1 else call("nope"))
    await Agent("a", model=model).run("Hi.")
    assert [len(request.messages) for request in model.requests] == [1, 3]


async def test_assertions_hold_and_fail_as_they_should():
    trace = Trace(await recorded(shop()))

    trace.assert_calls("find_order", call("find_order", order_id="B2"), call("refund", amount=40))
    trace.assert_called("find_order", "refund")
    trace.assert_not_called(call("refund", order_id="B2"), call("refund", absent=None))
    for failing in (
        lambda: trace.assert_calls("find_order", "refund"),
        lambda: trace.assert_calls(),
        lambda: trace.assert_called("refund", "find_order"),
        lambda: trace.assert_called("refund", "refund"),
        lambda: trace.assert_not_called("refund"),
        lambda: trace.assert_denied("refund"),
    ):
        with pytest.raises(
            AssertionError, match=r'3\. refund\({"amount":40,"order_id":"A1"}\): ok'
        ):
            failing()
    with pytest.raises(AssertionError, match="has seen no run"):
        Trace().assert_not_called("refund")


async def test_a_context_has_only_the_secrets_that_it_was_given(monkeypatch):
    @tool(cost="0.01")
    async def pay(ctx: ToolContext, name: str) -> tuple:
        ctx.report_cost("0.005")
        return ctx.deps, ctx.user, ctx.secret(name)

    monkeypatch.setenv("TAILRACE_SECRET_REAL", "the-developers-own")
    ctx = make_context("db", user="ada", secrets={"payments": "pretend"})

    assert await pay(ctx, "payments") == ("db", "ada", "pretend")
    assert ctx.reported_cost == "0.005"
    with pytest.raises(ConfigError, match="no secret 'real'"):
        await pay(ctx, "real")


def test_the_network_is_forbidden_even_to_a_tool_whose_error_the_run_absorbs():
    with socket.create_server(("127.0.0.1", 0)) as server:

        @tool(effect="read")
        def connect() -> None:
            socket.create_connection(server.getsockname()).close()

        agent = Agent("a", tools=[connect], model=ScriptedModel([call("connect"), "Done."]))
        with pytest.raises(NetworkForbidden, match=r"reach 127\.0\.0\.1"), forbid_network():
            assert agent.run_sync("Go.").output == "Done."
        with pytest.raises(NetworkForbidden), forbid_network(), socket.socket() as bare:
            bare.connect(server.getsockname())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        with forbid_network("localhost"):
            connect()
        connect()
