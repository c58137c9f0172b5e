"""The checks can fail: take away one safeguard, and the promise that rests on it is broken."""

from contextlib import suppress
from datetime import timedelta

import pytest
from msgspec import structs

from tailrace import recorder
from tailrace.driver import calling, holds, people, recovery
from tailrace.driver.operations import Operation
from tailrace.engine import approvals, decide, endings, fold, fold_calls
from tailrace.ports import Fenced
from tailrace_runner import claims
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tests.simulation import gateway, runners, stores
from tests.simulation.world import Plan, simulate


def no_fence(patch):
    """A writer that has lost the run is never told so."""
    store = stores.Journal.store

    def unfenced(journal, events, after):
        with suppress(Fenced):
            return store(journal, events, after)
        return after

    patch.setattr(stores.Journal, "store", unfenced)


def no_intent_record(patch):
    patch.setattr(calling, "_record_intent", lambda attempt, deadline: None)


def no_wait_for_the_deadline(patch):
    patch.setattr(recovery, "CLOCK_SKEW", timedelta(days=-1))


def no_allowance_for_clock_skew(patch):
    patch.setattr(recovery, "CLOCK_SKEW", timedelta())


def no_record_of_business_keys(patch):
    async def change(operation, wanted):
        operation.record = wanted
        return True

    patch.setattr(Operation, "_change", change)


def no_intents_in_a_continuation(patch):
    def inheritance(past):
        kept = facts.RunStarted, facts.ModelReplied
        return [fact for fact in endings.inheritance(past) if isinstance(fact, kept)][:2]

    patch.setattr(gateway, "inheritance", inheritance)


def no_unknown_effects_in_results(patch):
    def result_of(*args):
        result = endings.result_of(*args)
        done = tuple(effect for effect in result.effects if effect.status == "done")
        return structs.replace(result, effects=done)

    patch.setattr(recorder, "result_of", result_of)


def no_charge_for_a_lost_call(patch):
    at_worst = endings.at_worst
    patch.setattr(endings, "at_worst", lambda held: structs.replace(at_worst(held), usd="0"))


def no_count_of_a_runs_other_holds(patch):
    patch.setattr(holds, "held_by_tools", lambda state: 0)


def an_ack_from_a_runner_that_lost_the_run(patch):
    async def answer_wake(*args):
        await claims.answer_wake(*args)
        return True

    patch.setattr(runners, "answer_wake", answer_wake)


def no_wait_for_an_approval(patch):
    patch.setattr(people, "is_approved", lambda attempt, ask: True)


def no_heed_of_an_edit(patch):
    def changed(state, approval):
        fold_calls.approval_changed(state, structs.replace(approval, edited=None))

    patch.setitem(fold._TRANSITIONS, Approval, changed)


def no_clock_for_a_late_answer(patch):
    decided = approvals.decided

    def in_time(approval, decision, by, now):
        return decided(approval, decision, by, approval.requested_at)

    patch.setattr(approvals, "decided", in_time)


def undo_from_the_first_effect_on(patch):
    patch.setattr(decide, "next_undo", lambda s: next((w for w in s.writes if w.undoable), None))


def no_intent_record_for_an_undo(patch):
    record = calling._record_intent
    patch.setattr(calling, "_record_intent", lambda a, at: a.call.undoes or record(a, at))


def no_undo_of_a_childs_effects(patch):
    def finished(state, fact):
        own = len(state.writes)
        fold_calls.child_finished(state, fact)
        del state.writes[own:]

    patch.setitem(fold._TRANSITIONS, facts.ChildFinished, finished)


def no_wait_for_cancelled_children(patch):
    async def end(trees, run, error, undo=True):
        if run.state.result is None:
            run.end(error=error)

    patch.setattr(gateway.SimulatedTrees, "end", end)


MUTATIONS = [
    (no_wait_for_an_approval, "no call without its approval"),
    (no_heed_of_an_edit, "no call without its approval"),
    (no_clock_for_a_late_answer, "no call without its approval"),
    (undo_from_the_first_effect_on, "effects are undone in reverse"),
    (no_intent_record_for_an_undo, "only what stands is undone"),
    (no_undo_of_a_childs_effects, "a failed run undoes its effects"),
    (no_wait_for_cancelled_children, "no child outlives its parent"),
    (no_fence, "no repeated effect"),
    (no_intent_record, "no repeated effect"),
    (no_wait_for_the_deadline, "no repeated effect"),
    (no_allowance_for_clock_skew, "no repeated effect"),
    (no_record_of_business_keys, "no repeated effect"),
    (no_intents_in_a_continuation, "no repeated effect"),
    (no_unknown_effects_in_results, "no effect is left out of a result"),
    (no_charge_for_a_lost_call, "the ledger covers the bill"),
    (no_count_of_a_runs_other_holds, "a run's ceiling holds"),
    (an_ack_from_a_runner_that_lost_the_run, "every run has a result"),
]

# Mutations that few schedules show are looked for among the faults that they need.
FAULTS = {
    no_allowance_for_clock_skew: {"tool request lands late": 0.5},
    no_clock_for_a_late_answer: {"timer late": 1},
    no_intent_record_for_an_undo: {"crash": 0.005},
}


@pytest.mark.parametrize(("mutate", "promise"), MUTATIONS)
def test_a_missing_safeguard_is_noticed(mutate, promise):
    plan = Plan(FAULTS.get(mutate))
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        reports = (simulate(seed, plan) for seed in range(5000))
        report = next((each for each in reports if promise in each.broken), None)
    assert report is not None
    assert f"--seed {report.seed} " in str(report) and "RunAccepted" in str(report)
    assert not simulate(report.seed, plan).broken
