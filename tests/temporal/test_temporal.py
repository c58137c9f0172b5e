"""Workflows on a real Temporal server. Each history is replayed, and searched for content."""

import asyncio
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.exceptions import ApplicationError, CancelledError

from tailrace import Agent, NotFound, RequestError, ask_person
from tailrace.config import Price
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace.temporal import (
    ApprovalSignal,
    SteppedRun,
    Task,
    TaskRef,
    signal_approval,
    start_workflow,
)
from tailrace_cli.dev.process import Process
from tailrace_schemas.errors import ErrorCode
from tests.gateway.kit import REPOSITORY, Gate, echo
from tests.gateway.test_undo import book, waits_at
from tests.gateway.travel import Travel, pending, scripted
from tests.support.servers import TOKENS
from tests.support.waiting import eventually
from tests.temporal.harness import MARKER, assert_replays, steps, stored
from tests.temporal.product import Bare, Order

PAY = call("pay", amount=50)


async def failure_of(handle):
    """The innermost cause."""
    with pytest.raises(WorkflowFailureError) as failed:
        await handle.result()
    error = failed.value
    while error.cause is not None:
        error = error.cause
    return error


async def test_each_activity_is_one_step_and_a_long_run_gets_a_new_history(stack, flows):
    travel = Travel()
    await stack.up(travel.agent(*(book(f"{MARKER} {n}") for n in range(7))))
    await flows.work()
    handle = await flows.stepped("travel")
    again = await start_workflow(flows.temporal, handle.id, task_queue=flows.queue)
    ended = await handle.result()
    assert ended.state == "completed" and await again.result() == ended
    assert len(travel.log) == 7 and MARKER.upper() in (await flows.client.result(handle.id)).output
    histories = await flows.audit(handle)
    assert steps(histories) == ["model_step", "tool_step"] * 7 + ["model_step"]
    assert len(histories) > 1 and handle.id.encode() in stored(histories[0])


async def test_children_are_child_workflows_and_a_signal_approves(stack, flows):
    travel = Travel()
    child = travel.agent(PAY)
    both = [call("travel", input=MARKER), call("echo", input=MARKER)]
    await stack.up(scripted("top", both, tools=[child, echo()]))
    await flows.work(max_concurrent_activities=1)  # Nothing that waits may hold the one slot.
    handle = await flows.start(Order, "agent", "top", True)
    [asked] = await pending(stack)
    await flows.reaches(asked["run_id"], "approval")
    await signal_approval(flows.temporal, asked["id"], "approve", user="bo")
    assert (await handle.result()).run_id == asked["root"]
    assert travel.log == ["pay 50"]
    assert (await flows.client.approvals.get(asked["id"])).decided_by == "bo (tenant:acme)"
    assert len({history.workflow_id for history in await flows.audit(handle)}) == 4


async def test_a_signal_has_only_the_workers_rights_and_only_over_its_own_run(stack, flows):
    travel = Travel()
    asking = scripted("asks", call("ask_person", question=MARKER), tools=[ask_person()])
    await stack.up(travel.agent(PAY), asking)
    scopes = ["runs:submit", "runs:read", "runs:cancel", "approvals:read"]
    await flows.work((await stack.ok("POST", "/v1/keys", {"name": "w", "scopes": scopes}))["token"])
    paying, asks = await flows.stepped("travel"), await flows.stepped("asks")
    payment = (await flows.reaches(paying.id, "approval")).approval
    question = (await flows.reaches(asks.id, "approval")).approval

    async def refusal(handle):
        return (await handle.query(SteppedRun.progress)).refusal

    await asks.signal(SteppedRun.approval, ApprovalSignal(payment, "approve"))
    await signal_approval(flows.temporal, payment, "approve")
    assert await eventually(lambda: refusal(asks)) == "not_found"
    assert await eventually(lambda: refusal(paying)) == "forbidden"
    assert (await flows.client.approvals.get(payment)).status == "pending"

    await flows.client.approvals.deny(payment, MARKER)  # With no signal at all.
    await flows.client.approvals.answer(question, MARKER)
    await signal_approval(flows.temporal, question)
    for handle in (paying, asks):
        await handle.result()
        assert MARKER in (await flows.client.result(handle.id)).output
        await flows.audit(handle)
    assert not travel.log


@pytest.mark.parametrize("how", ["workflow", "helper", "stepped helper", "activity"])
async def test_cancelling_cancels_the_tree_and_waits_for_its_undoing(stack, flows, how):
    travel, gate = Travel(), Gate()
    child = travel.agent(book("inn"), waits_at(gate), name="child")
    await stack.up(travel.agent(book("flight"), call("child", input=MARKER), tools=[child]))
    await flows.work()
    if how == "workflow":
        handle = await flows.stepped("travel")
    elif how == "activity":
        handle = await flows.start(Bare, TaskRef("agent", "travel"))
    else:
        handle = await flows.start(Order, "agent", "travel", how == "stepped helper")
    await gate.reached()
    await handle.cancel()
    assert isinstance(await failure_of(handle), CancelledError)
    assert travel.log == ["book flight", "book inn", "cancel INN", "cancel FLIGHT"]
    for history in await flows.audit(handle):
        assert history.events[-1].WhichOneof("attributes").startswith("workflow_execution_")


async def test_a_cancel_while_no_worker_is_up_lets_no_step_begin(stack, flows):
    gate = Gate()
    await stack.up(gate.agent())
    handles = [await flows.stepped("held"), await flows.start(Order, "agent", "held", True)]
    for handle in handles:
        await handle.cancel()
    await flows.work()
    for handle in handles:
        assert isinstance(await failure_of(handle), CancelledError)
        await flows.audit(handle)
    assert (await flows.client.position(handles[0].id)).state == "cancelled" and not gate.came


async def test_a_killed_workers_runs_go_on_and_repeat_nothing(
    stack, flows, temporal_address, tmp_path
):
    travel, gate = Travel(), Gate()
    await stack.up(travel.agent(book("inn"), waits_at(gate)))
    arguments = temporal_address, flows.queue, stack.url, TOKENS["acme"]
    command = [sys.executable, "-m", "tests.temporal.harness", *arguments]
    doomed = Process("worker", command, log=tmp_path / "log", cwd=REPOSITORY)
    try:
        handles = [
            await flows.stepped("travel"),
            await flows.start(Bare, TaskRef("agent", "travel")),
        ]
        await eventually(lambda: len(gate.came) == 2, timeout=60)
    finally:
        doomed.kill()
    gate.open()
    await flows.work(tasks={"agent": None})  # A task that was started is not made again.
    for handle in handles:
        assert (await handle.result()).state == "completed"
        events = (event for each in await flows.audit(handle) for event in each.events)
        assert any(event.activity_task_started_event_attributes.attempt > 1 for event in events)
    assert (travel.log, len(gate.came)) == (["book inn"] * 2, 2)


async def test_a_terminated_workflow_leaves_its_run_to_the_next(stack, flows):
    travel = Travel()
    await stack.up(scripted("top", call("travel", input="."), tools=[travel.agent(PAY)]))
    await flows.work()
    first = await flows.stepped("top")
    [asked] = await pending(stack)
    await flows.reaches(asked["run_id"], "approval")
    await flows.temporal.get_workflow_handle(asked["run_id"]).terminate()
    await first.terminate()
    await flows.client.approvals.approve(asked["id"])
    second = await start_workflow(flows.temporal, first.id, task_queue=flows.queue)
    assert (await second.result()).state == "completed" and travel.log == ["pay 50"]


async def test_the_same_id_is_the_same_run(stack, flows):
    await stack.up(echo())
    await flows.work()
    refs = [TaskRef("agent", "echo", each) for each in ("a", "a", None, None)]
    handles = [await flows.start(Bare, ref) for ref in refs]
    runs = [ended.run_id for ended in await asyncio.gather(*(each.result() for each in handles))]
    assert runs[0] == runs[1] and len(set(runs)) == 3


async def test_workflows_can_share_a_stepped_run(stack, flows):
    gate = Gate()
    await stack.up(gate.agent())
    await flows.work()
    first = await flows.start(Order, "agent", "held", True, "shared")
    await gate.reached()
    second = await flows.start(Order, "agent", "held", True, "shared")

    async def has_found_the_first():
        events = (await second.fetch_history()).events
        return any(
            e.HasField("start_child_workflow_execution_failed_event_attributes") for e in events
        )

    await eventually(has_found_the_first, interval=0.1)
    gate.open()
    assert await first.result() == await second.result()
    assert len(gate.came) == 1
    await flows.audit(second)


async def test_failures_carry_a_code_and_no_content(stack, flows, caplog):
    class Ticket(BaseModel):
        count: int

    rejected = CallFailed(MARKER, code=ErrorCode.MODEL_REJECTED, maybe_billed=False)
    typed = Agent("typed", model=ScriptedModel(["."]), input=Ticket)
    await stack.up(scripted("fails", call(MARKER), rejected), typed)
    tries = []

    async def shaky(key):
        tries.append(key)
        if len(tries) == 1:
            raise KeyError(MARKER)
        raise ApplicationError(MARKER, MARKER, type="gone", non_retryable=True) from OSError(MARKER)

    async def misfit(_):
        return Task("typed", {"count": MARKER})

    await flows.work(tasks={"shaky": shaky, "misfit": misfit})
    failing = {
        await flows.stepped("fails"): "model_rejected",
        await flows.start(Order, "agent", "fails", False): "model_rejected",
        await flows.start(Order, "agent", "fails", True): "model_rejected",
        await flows.start(Order, "agent", "nobody", False): "unknown_agent",
        await flows.start(Order, "misfit", "", True): "invalid_input",
        await flows.start(Order, "shaky", "", False): "gone",
    }
    for handle, code in failing.items():
        assert (await failure_of(handle)).type == code
        await flows.audit(handle)
    assert len(tries) == 2 and f"KeyError: '{MARKER}'" in caplog.text


async def test_budgets_and_erasure_end_a_stepped_run(stack, flows):
    priced = ScriptedModel(["."], price=Price(input="3", output="15"))
    await stack.up(Agent("priced", model=priced), Travel().agent(PAY))
    await flows.work()
    broke = await flows.stepped("priced", budget="0.000000001")
    assert (await failure_of(broke)).type == "budget_exceeded"
    await stack.start("memory")
    erased = await flows.stepped("travel")
    await flows.reaches(erased.id, "approval")
    await flows.client.erase_user(f"user-{MARKER}")
    assert (await failure_of(erased)).type in ("not_found", "cancelled")
    await flows.audit(erased)


async def test_mistakes_are_refused_before_temporal_hears_of_them():
    with pytest.raises(NotFound, match="not a run's id"):
        await start_workflow(None, "Refund Ann.", task_queue="q")
    with pytest.raises(NotFound, match="not an approval's id"):
        await signal_approval(None, "yes")
    with pytest.raises(RequestError, match="approve, deny or None"):
        await signal_approval(None, f"apr_{'0' * 32}_1", "answer")
    with pytest.raises(RequestError, match="workflow decides a task's id"):
        Task("echo", ".", id="mine")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("histories/*.json")))
async def test_a_history_from_an_earlier_worker_replays(path):
    """If this fails, open workflows would too: put the change behind `workflow.patched`."""
    await assert_replays(WorkflowHistory.from_json(path.stem, path.read_text()))
