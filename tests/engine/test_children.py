"""What a child is given by its parent, and what a continuation makes of children."""

import pytest
from msgspec import structs

from tailrace.engine import decide
from tailrace.engine.children import beginning, delegation
from tailrace.engine.endings import result_of
from tailrace_schemas import facts
from tests.engine.runs import LATER, Run, setup

CHILD = facts.Child("child", "agent", "Why?", call=0)


def waiting_parent(trusted=True):
    started = structs.replace(setup(), scopes=("orders:read",))
    run = Run.begun(started, scopes=("*",), deadline=LATER)
    run.calls("read").finish(0, trusted=trusted).calls("read")
    return run.add(*delegation(run.state, [CHILD]))


@pytest.mark.parametrize("trusted", [True, False])
def test_a_child_has_its_parents_rights_deadline_taint_and_what_is_left_of_its_budget(trusted):
    _, (accepted,) = beginning(waiting_parent(trusted).state, CHILD, "pool")
    assert (accepted.scopes, accepted.deadline) == (("orders:read",), LATER)
    assert (accepted.trusted, accepted.budget_usd) == (trusted, "0.98")


def test_a_continuation_keeps_answers_that_came_and_asks_again_for_those_that_did_not():
    parent = waiting_parent()
    assert isinstance(parent.continued().claim().add(setup()).next(), decide.RunCalls)
    parent.add(facts.ChildFinished(result_of(Run("child").state, "Because.")))
    assert isinstance(parent.continued().claim().add(setup()).next(), decide.Collect)
