"""The promises hold on every schedule, and the schedules reach what they are meant to."""

from collections import Counter

import pytest

from tailrace_schemas.facts import RunResult
from tests.simulation import agents
from tests.simulation.audit import MOST_KILLS
from tests.simulation.chance import RATES
from tests.simulation.world import ANYTHING, Plan, simulate

ENDINGS = (
    "completed budget_exceeded cancelled deadline_exceeded guard_blocked invalid_output "
    "model_rejected model_unavailable outcome_unknown output_truncated runner_crashed "
    "child_failed depth_limit failed_by_operator"
)
OUTCOMES = {
    *(f"run ended: {ending}" for ending in ENDINGS.split()),
    *(f"run released: {why}" for why in ("handover", "incompatible", "stalled", "timer")),
    *(f"tool ok: by {source}" for source in ("call", "earlier_call", "person", "reconcile")),
    *(f"tool retryable: by {source}" for source in ("call", "person", "reconcile")),
    *(f"intent: {tool.name}" for tool in agents.WRITES),
    "tool unknown: by call",
    "tool unknown: by earlier_call",
    "tool unknown: runner lost",
    "ModelSwitched",
    "ResultsStored",
    "HistoryCompacted",
    *(f"child {ending}" for ending in ("completed", "failed", "cancelled")),
    *(
        f"approval closed: {how}"
        for how in ("approved", "edited", "denied", "expired", "withdrawn")
    ),
    *(f"approval {notice}: pending" for notice in ("reminded", "escalated")),
    *(f"undone: by {source}" for source in ("call", "person", "reconcile")),
    *(f"child taken up: {how}" for how in ("RunMoved", "RunUndoing")),
    "call given up while undoing",
    "repeated undo dropped by its key",
    "hold refused by a share",
    "tool run alone",
    "model call lost",
    "run continued",
    "append fenced",
    "hold waits",
    "hold swept",
    "hold refused by the run's ceiling",
    "hold refused by the shared budget",
    "repeat dropped by its key",
    "request refused after its deadline",
}


def checked(seed, plan=ANYTHING):
    report = simulate(seed, plan)
    if report.broken:
        pytest.fail(f"{plan}\n{report}", pytrace=False)
    return report


def test_no_schedule_breaks_a_promise_and_every_fault_and_outcome_is_met():
    met = Counter()
    for seed in range(2000):
        report = checked(seed)
        met.update(report.faults + report.seen)
    assert (RATES.keys() | OUTCOMES) - met.keys() == set()


def test_a_run_that_kills_its_runners_still_undoes_its_effects():
    for seed in range(20):
        plan = Plan(faults={}, killer="kills in the tool", tight_limits=False, killer_books=True)
        [result] = (
            event.data
            for event in checked(seed, plan).trace
            if event.run == "killer" and isinstance(event.data, RunResult)
        )
        assert (result.error.code, result.effects[0].status) == ("runner_crashed", "undone")


def test_a_seed_decides_the_whole_trace():
    first = [simulate(seed).trace for seed in range(100)]
    again = [simulate(seed).trace for seed in reversed(range(100))]
    assert first == again[::-1]
    assert first[0] != first[1]


@pytest.mark.parametrize("warm", [0, 1])
@pytest.mark.parametrize("killer", MOST_KILLS)
def test_a_run_that_kills_its_runners_fails_and_its_neighbours_complete(killer, warm):
    for seed in range(60):
        report = checked(seed, Plan(faults={}, killer=killer, tight_limits=False, warm=warm))
        for event in report.trace:
            if isinstance(event.data, RunResult):
                code = event.data.error and event.data.error.code
                assert code == ("runner_crashed" if event.run.startswith("killer") else None)


@pytest.mark.parametrize("seed", [46275, 95983, 86839, 91339])
def test_rare_schedules(seed):
    """Two unknown outcomes in an undoing run; a tree continued twice after a refused undo."""
    checked(seed, ANYTHING)
