import pytest

from tailrace.engine import decide
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tests.engine.runs import CHARGE, LATER, NOW, Run, setup

BUSY = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, "Busy.")


def test_a_run_is_set_up_then_asks_then_checks_the_answer():
    run = Run().claim()
    assert run.next() == decide.SetUp()
    assert run.add(setup()).next() == decide.AskModel()
    assert run.reply(Reply("paused")).next() == decide.AskModel()
    assert run.reply(Reply("end", "Hi")).next() == decide.CheckAnswer("Hi")
    assert run.add(facts.OutputRejected("No.")).next() == decide.AskModel()


def test_neighbouring_reads_go_together_and_writes_alone_in_the_models_order():
    run = Run.begun(setup(max_calls=9))
    run.calls("read", "read", "write", "idempotent", "read", "irreversible", "read", "read")
    groups = []
    while isinstance(command := run.next(), decide.RunCalls):
        groups.append([call.index for call in command.calls])
        for index in groups[-1]:
            run.finish(index)
    assert groups == [[0, 1], [2], [3], [4], [5], [6, 7]]


def test_a_write_does_not_overtake_a_read_that_waits_to_be_retried():
    run = Run.begun().calls("read", "read", "write").finish(0, "retryable", retry_at=LATER)
    assert [call.index for call in run.next().calls] == [1]
    assert run.finish(1).next() == decide.Wait(LATER)
    assert [call.index for call in run.next(LATER).calls] == [0]


def test_nothing_after_an_unknown_write_runs_until_it_is_known():
    run = Run.begun().calls("write", "read").start(0).finish(0, "unknown")
    assert run.next() == decide.Recover(run.state.calls[0])


def test_a_tool_outside_the_allowlist_is_denied_without_tainting_the_run():
    denial = Run.begun().calls("delete_all").next().finished
    assert (denial.outcome, denial.trusted) == ("denied", True)
    assert "read, idempotent, write, irreversible" in denial.content


def test_calls_past_the_cap_are_denied_and_the_rest_run():
    run = Run.begun(setup(max_calls=2)).calls("read", "read", "read", "write")
    for index in 2, 3:
        denial = run.next().finished
        assert (denial.call, denial.outcome) == (index, "denied")
        run.add(denial)
    assert [call.index for call in run.next().calls] == [0, 1]


def test_the_last_allowed_reply_is_acted_on_and_a_move_renews_the_cap():
    run = Run.begun(setup(max_steps=1)).calls("read")
    assert isinstance(run.next(), decide.RunCalls)
    assert run.finish(0).next().error.code is ErrorCode.STEP_LIMIT
    assert run.add(facts.RunMoved("me")).claim().next() == decide.SetUp()
    assert run.add(setup(max_steps=1)).next() == decide.AskModel()


def test_the_deadline_comes_before_everything():
    run = Run.begun(deadline=LATER).calls("write")
    assert isinstance(run.next(NOW), decide.RunCalls)
    assert run.next(LATER) == decide.Fail(decide.DEADLINE_PASSED)


def test_a_failed_model_call_is_retried_when_it_says_and_otherwise_ends_the_run():
    run = Run.begun().ask().add(facts.ModelFailed(BUSY, CHARGE, LATER))
    assert (run.next(NOW), run.next(LATER)) == (decide.Wait(LATER), decide.AskModel())
    assert run.ask().add(facts.ModelFailed(BUSY, CHARGE)).next() == decide.Fail(BUSY)


@pytest.mark.parametrize(
    ("stop", "code"), [("truncated", "output_truncated"), ("refused", "model_refused")]
)
def test_nothing_in_a_cut_or_refused_reply_is_used(stop, code):
    calls = Run.begun().calls("write").state.messages[-1].calls
    assert Run.begun().reply(Reply(stop, "Half", calls)).next().error.code == code


def crash_in_a_read(run):
    if decide.is_accused(run.state):
        run.add(facts.RunIsolated(True))
    return run.start(0, alone=decide.is_suspect(run.state)).claim()


def test_a_run_that_dies_each_time_it_runs_alone_fails_and_names_the_tool():
    run = Run.begun().calls("read")
    for _ in range(decide.SUSPECT_AFTER_CRASHES + 1 + decide.MAX_CRASHES_ISOLATED):
        assert isinstance(run.next(), decide.RunCalls)
        crash_in_a_read(run)
    assert run.next().error == ErrorInfo(
        ErrorCode.RUNNER_CRASHED, "The runner died 5 times in a row in read."
    )


def test_no_number_of_crashes_beside_other_runs_fails_a_run():
    run = Run.begun().calls("read")
    for _ in range(100):
        run.add(facts.RunIsolated(True), facts.RunIsolated(False)).start(0, alone=True).claim()
    assert isinstance(run.next(), decide.RunCalls)


def test_a_run_that_dies_outside_its_tools_is_isolated_and_then_fails():
    run = Run().claim()
    while not decide.is_accused(run.state):
        run.claim()
    for _ in range(decide.MAX_CRASHES_ISOLATED):
        assert run.next() == decide.SetUp()
        run.add(facts.RunIsolated(True)).claim()
    assert run.next().error.code is ErrorCode.RUNNER_CRASHED


def test_crashes_during_model_calls_fail_no_run():
    run = Run.begun()
    for _ in range(100):
        run.ask().claim()
    assert run.next() == decide.AskModel()
    assert run.state.model_failures == 0


def test_a_reply_clears_suspicion_and_a_handover_raises_none():
    run = crash_in_a_read(crash_in_a_read(Run.begun().calls("read")))
    assert decide.is_suspect(run.state)
    run.finish(0).calls("read")
    for _ in range(30):
        run.add(facts.RunReleased("handover", NOW)).claim()
    assert not decide.is_suspect(run.state)
