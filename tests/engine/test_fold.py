from typing import get_args

import pytest
from msgspec import structs

from tailrace.engine import decide, fold
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, Usage
from tailrace_schemas.spending import Charge
from tests.engine.runs import LATER, NOW, TOOLS, Run, setup


def test_every_fact_has_a_transition():
    assert set(fold._TRANSITIONS) == set(get_args(facts.Fact.__value__))


def test_events_are_numbered_and_carry_their_claim():
    stamps = [(event.id, event.claim, event.agentversion) for event in Run.begun().claim().events]
    assert stamps == [("run.1", 0, ""), ("run.2", 1, "v1"), ("run.3", 1, "v1"), ("run.4", 2, "v1")]


def test_a_valid_wake_names_the_event_that_made_the_run_runnable():
    run = Run.begun().calls("write").start(0).claim()
    assert run.state.runnable_since == 1
    assert run.add(facts.RunReleased("timer", LATER)).state.runnable_since == run.state.ordinal
    assert run.claim().add(facts.RunReleased("outcome_unknown", None)).state.runnable_since == 0
    run.add(facts.ToolResolved(0, "write", False, "", "me"))
    assert run.state.runnable_since == run.state.ordinal


def test_results_join_the_conversation_together_and_in_the_order_of_the_calls():
    run = Run.begun().calls("read", "read", "read").finish(2).finish(0, "failed")
    assert isinstance(run.state.messages[-1], Reply)
    results = run.finish(1).state.messages[2:]
    assert [(r.call_id, r.is_error) for r in results] == [
        ("0.0", True),
        ("0.1", False),
        ("0.2", False),
    ]


def test_charges_and_usage_add_up():
    run = Run.begun().calls("read").finish(0, charge=Charge("h", "0.25", "tool", "read"))
    state = run.reply(Reply("end")).state
    assert (state.spent, state.usage) == (270_000_000, Usage(20, 10))


def test_an_untrusted_result_taints_the_calls_of_later_replies_and_not_its_neighbours():
    run = Run.begun().calls("read", "write").finish(0, trusted=False)
    assert run.state.tainted_by is None
    assert run.finish(1).calls("write").state.tainted_by == "the result of read"
    assert run.finish(0).calls("write").state.tainted_by == "the result of read"
    assert run.continued().state.tainted_by == "the result of read"


def test_untrusted_input_taints_the_first_reply():
    assert Run.begun(trusted=False).calls("write").state.tainted_by == "the task's input"


def test_text_that_the_model_is_never_told_taints_nothing():
    run = Run.begun().calls("read").finish(0, "retryable", trusted=False, retry_at=NOW)
    assert run.finish(0).calls("write").state.tainted_by is None


@pytest.mark.parametrize(
    ("outcome", "effects"),
    [("ok", ["done"]), ("unknown", ["unknown"]), ("failed", []), ("retryable", [])],
)
def test_a_write_is_an_unknown_effect_from_its_intent_to_its_outcome(outcome, effects):
    run = Run.begun().calls("write").start(0)
    assert run.effects == ["unknown"]
    assert run.finish(0, outcome).effects == effects


def test_a_read_is_no_effect():
    assert Run.begun().calls("read").start(0).effects == []


@pytest.mark.parametrize("second_try", ["failed", "retryable", "denied", "invalid"])
def test_a_later_failure_does_not_clear_the_doubt_about_an_earlier_try(second_try):
    run = Run.begun().calls("idempotent").start(0).claim().start(0).finish(0, second_try)
    assert run.effects == ["unknown"]
    assert isinstance(run.next(), decide.Recover)
    assert run.finish(0, "retryable", by="reconcile").effects == []


def test_an_operation_that_is_done_stays_done_and_is_listed_once():
    run = Run.begun().calls("write", "write").start(0, "key").finish(0).start(1, "key")
    (effect,) = run.finish(1, by="earlier_call").state.effects.values()
    assert (effect.status, effect.reused) == ("done", False)


def test_an_operation_that_another_run_did_is_marked_as_reused():
    run = Run.begun().calls("write").start(0).finish(0, by="earlier_call")
    assert [effect.reused for effect in run.state.effects.values()] == [True]


def test_a_persons_yes_shows_in_the_effects_before_any_runner_acts_on_it():
    run = Run.begun().calls("write").start(0).claim()
    assert run.add(facts.ToolResolved(0, "write", True, "", "me")).effects == ["done"]


@pytest.mark.parametrize(
    ("effect", "command"), [("idempotent", decide.RunCalls), ("write", decide.Recover)]
)
def test_a_call_in_doubt_is_repeated_only_if_its_tool_is_still_idempotent(effect, command):
    run = Run.begun().calls("idempotent").start(0).claim().continued().claim()
    run.add(setup((structs.replace(TOOLS[1], effect=effect),)))
    assert isinstance(run.next(), command)


@pytest.mark.parametrize(("instructions", "kept"), [("Help.", True), ("Changed.", False)])
def test_signed_reasoning_is_dropped_when_the_prompt_changes(instructions, kept):
    run = Run.begun().reply(Reply("paused", native={"api": "signed"}))
    _, reply = run.add(setup(instructions=instructions)).state.messages
    assert (reply.native is not None) == kept
