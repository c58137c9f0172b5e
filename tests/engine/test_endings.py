import pytest

from tailrace.engine import decide
from tailrace.engine.endings import loose_ends, result_of, status_after
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tests.engine.runs import HELD, NOW, Run, setup


def test_a_lost_model_call_is_charged_its_whole_hold_once():
    run = Run.begun().ask()
    (end,) = loose_ends(run.state, NOW)
    assert (end.charge.hold, end.charge.usd, end.charge.estimated) == (HELD.id, HELD.usd, True)
    assert loose_ends(run.add(end).state, NOW) == []


@pytest.mark.parametrize(
    ("effect", "command", "effects"),
    [
        ("read", decide.RunCalls, []),
        ("idempotent", decide.RunCalls, ["unknown"]),
        ("write", decide.Recover, ["unknown"]),
        ("irreversible", decide.Recover, ["unknown"]),
    ],
)
def test_what_follows_a_crash_during_a_paid_call(effect, command, effects):
    run = Run.begun().calls(effect).start(0, held=HELD).claim()
    assert (type(run.next()), run.effects) == (command, effects)
    assert (run.state.spent, run.state.calls[0].tries) == (60_000_000, 0)


@pytest.mark.parametrize(
    ("code", "status"),
    [(None, "completed"), (ErrorCode.CANCELLED, "cancelled"), (ErrorCode.STEP_LIMIT, "failed")],
)
def test_a_result_has_the_runs_effects_cost_and_context_however_it_ended(code, status):
    run = Run.begun(context={"ticket": 7}).calls("write").start(0).finish(0)
    result = result_of(run.state, error=code and ErrorInfo(code, ""))
    assert (result.status, status_after(result)) == (status, status)
    assert (result.cost_usd, result.context) == ("0.01", {"ticket": 7})
    assert [(effect.tool, effect.status) for effect in result.effects] == [("write", "done")]


def test_a_continuation_asks_again_for_a_reply_that_was_cut_short():
    run = Run.begun().calls("write").start(0).finish(0).reply(Reply("truncated", "Hal"))
    continued = run.continued().claim().add(setup())
    assert continued.next() == decide.AskModel()
    assert continued.state.messages == run.state.messages[:-1]


def test_a_continuation_is_not_failed_by_what_failed_its_origin():
    run = Run.begun().calls("read")
    while not isinstance(run.next(), decide.Fail):
        run.add(facts.RunIsolated(True)).claim()
    assert isinstance(run.continued().claim().add(setup()).next(), decide.RunCalls)


@pytest.mark.parametrize(
    ("fact", "status"),
    [
        (Run().state.accepted, "queued"),
        (facts.RunClaimed("runner", 1, 1, "v1", 1.0), "running"),
        (setup(), "running"),
        (facts.RunReleased("handover", NOW), "queued"),
        (facts.RunReleased("stalled", NOW), "queued"),
        (facts.RunReleased("timer", NOW), "waiting"),
        (facts.RunReleased("stopped", NOW), "waiting"),
        (facts.RunReleased("incompatible", NOW), "waiting"),
        (facts.RunReleased("outcome_unknown", None), "outcome_unknown"),
        (facts.ToolResolved(0, "write", True, "", "me"), "queued"),
        (facts.RunMoved("me"), "queued"),
    ],
)
def test_status(fact, status):
    assert status_after(fact) == status
