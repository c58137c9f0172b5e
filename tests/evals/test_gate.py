"""The gate: what it must catch, and how seldom it may be wrong."""

import math
import random
from itertools import combinations, product
from statistics import fmean

import pytest

from tailrace import Agent, ConfigError
from tailrace.evals import Baseline, Case, Gate, evaluate, statistics
from tailrace.evals.baseline import Scores
from tailrace.models.scripted import ScriptedModel

CASES = [Case(f"question {number}", "right") for number in range(20)]


def noisy(seed, accuracy=0.85, padding=200):
    """Sometimes wrong, and of uneven length. Each case has a stream of chance to itself."""
    chances = {case.input: random.Random(f"{seed} {case.input}") for case in CASES}

    def answer(request):
        chance = chances[request.messages[0].text]
        word = "right" if chance.random() < accuracy else "wrong"
        return word + " " * int(padding * chance.lognormvariate(0, 0.4))

    return Agent("quiz", model=ScriptedModel(answer))


async def test_planted_changes_fail_and_the_unchanged_agent_passes(tmp_path):
    (await evaluate(noisy(1), CASES)).baseline().save(tmp_path / "baseline.json")
    gate = Gate(Baseline.load(tmp_path / "baseline.json"))

    async def failing(agent):
        report = await evaluate(agent, CASES, gate=gate)
        assert report.passed == (not report.failures)
        return [name for name, summary in report.metrics.items() if summary.failure]

    assert await failing(noisy(2)) == []
    assert await failing(noisy(3, accuracy=0.5)) == ["exact"]
    assert await failing(noisy(4, padding=300)) == ["cost"]
    assert await failing(noisy(5, accuracy=1, padding=100)) == []


def simulated(chance, cases, repeats, drop=0.0, rise=1.0):
    """Cases of unequal difficulty and price; metrics that are correlated; a long tail of cost."""
    scores = {}
    for number in range(cases):
        rate, price = 0.55 + 0.45 * (number % 5) / 4 - drop, 0.001 * (1 + number % 7) * rise
        right = [float(chance.random() < rate) for _ in range(repeats)]
        values = {
            "ending": [float(chance.random() < 0.95) for _ in right],
            "exact": right,
            "trajectory": [each if chance.random() < 0.7 else 1 - each for each in right],
            "judge": [chance.betavariate(5, 2) for _ in right],
            "cost": [price * chance.lognormvariate(0, 0.5) * (2 - each) for each in right],
        }
        scores[str(number)] = Scores("same", values)
    return Baseline("quiz", "1", scores)


def alarms(trials, cases, repeats, **planted):
    """With thresholds of zero, so that the test alone holds alarms back."""
    chance, raised = random.Random(8), []
    thresholds = dict.fromkeys(["ending", "exact", "trajectory", "judge", "cost"], 0.0)
    for _ in range(trials):
        gate = Gate(simulated(chance, cases, repeats), thresholds)
        ruling = gate.rule(simulated(chance, cases, repeats, **planted))
        assert not ruling.problems
        raised.append({name for name, summary in ruling.metrics.items() if summary.failure})
    return raised


@pytest.mark.parametrize(("cases", "repeats"), [(10, 3), (16, 1), (4, 10)])
def test_noise_alone_fails_under_one_time_in_twenty(cases, repeats):
    assert fmean(map(bool, alarms(200, cases, repeats))) < 0.05


def test_real_changes_are_caught_through_the_noise():
    assert fmean("exact" in raised for raised in alarms(20, 50, 3, drop=0.25)) >= 0.9
    assert fmean("cost" in raised for raised in alarms(20, 50, 3, rise=1.5)) >= 0.9


def test_the_p_value_is_that_of_every_reshuffle():
    before, after = [[1, 0, 1], [0.2, 0.4], [3]], [[1, 1], [0.5, 0.3], [4, 2.5]]

    def rises(old, new):
        both = old + new
        for chosen in map(set, combinations(range(len(both)), len(new))):
            sides = [[v for at, v in enumerate(both) if (at in chosen) == s] for s in (True, False)]
            yield fmean(sides[0]) - fmean(sides[1])

    seen = sum(fmean(new) - fmean(old) for old, new in zip(before, after, strict=True))
    exact = fmean(sum(each) >= seen - 1e-9 for each in product(*map(rises, before, after)))
    assert statistics.chance_of_rise(before, after) == pytest.approx(exact, abs=0.015)


def test_textbook_values():
    assert statistics.wilson(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    low, high = statistics.interval([[1], [2], [3], [4], [5]], is_score=False)
    assert (low, high) == pytest.approx((1.037, 4.963), abs=0.01)
    assert statistics.holm({"a": 0.01, "b": 0.04, "c": 0.03}) == {"a": 0.03, "c": 0.06, "b": 0.06}
    pairs = [(True, True)] * 20 + [(True, False)] * 5 + [(False, True)] * 10 + [(False,) * 2] * 15
    assert statistics.kappa(pairs) == pytest.approx(0.4)


def test_intervals_cover_the_truth_though_repeats_are_alike():
    chance, covered = random.Random(3), []
    for _ in range(500):
        rates = [chance.betavariate(0.8, 0.2) for _ in range(15)]
        sample = [[float(chance.random() < rate) for _ in range(5)] for rate in rates]
        low, high = statistics.interval(sample, is_score=True)
        covered.append(low <= 0.8 <= high)
    assert fmean(covered) >= 0.93


def steady(cases=10, repeats=3, fingerprint="same", judges=None, **values):
    scores = Scores(fingerprint, {metric: [value] * repeats for metric, value in values.items()})
    return Baseline("quiz", "1", {str(number): scores for number in range(cases)}, judges or {})


@pytest.mark.parametrize(
    ("metric", "after", "thresholds", "change"),
    [
        ("cost", 1.1, {}, "within threshold"),
        ("cost", 1.11, {}, "worse"),
        ("cost", 1.4, {"cost": 0.5}, "within threshold"),
        ("cost", 0.5, {}, "better"),
        ("cost", 9, {"cost": math.inf}, "not gated"),
        ("latency", 9, {}, "not gated"),
        ("latency", 9, {"latency": 0.5}, "worse"),
        ("exact", 0.99, {}, "within threshold"),
        ("exact", 0.9, {}, "worse"),
        ("exact", 1, {}, "same"),
    ],
)
def test_a_sure_change_fails_only_past_its_threshold(metric, after, thresholds, change):
    summary = (
        Gate(steady(**{metric: 1}), thresholds).rule(steady(**{metric: after})).metrics[metric]
    )
    assert (summary.comparison.change, bool(summary.failure)) == (change, change == "worse")


def test_limits_need_no_baseline():
    gate = Gate(limits={"exact": 0.9, "cost": 0.02, "latency": 1, "schema": 1})
    ruling = gate.rule(steady(exact=0.8, cost=0.03, latency=1))
    assert [bool(summary.failure) for summary in ruling.metrics.values()] == [True, True, False]
    assert ruling.problems == ["schema has a limit, and no case was scored on it."]


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        (steady(3, 1, exact=1), steady(3, 1, exact=0), "Too few trials"),
        (steady(exact=1), steady(fingerprint="edited", exact=0), "No case is as it was"),
        (steady(judges={"j": "a"}, j=1), steady(judges={"j": "b"}, j=1), "judge j has changed"),
    ],
)
def test_a_gate_that_could_not_fail_says_so(before, after, problem):
    assert problem in Gate(before).rule(after).problems[0]


@pytest.mark.parametrize(
    "gate",
    [
        Gate(thresholds={"exakt": 0.1}),
        Gate(limits={"exact": 90}),
        Gate(limits={"cost": math.nan}),
        Gate(Baseline("another", "1", {})),
    ],
)
async def test_a_senseless_gate_is_refused(gate):
    with pytest.raises(ConfigError):
        await evaluate(noisy(1), CASES, gate=gate)
