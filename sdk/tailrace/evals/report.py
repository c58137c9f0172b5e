"""What an eval found."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from tailrace.errors import InvalidInput
from tailrace.evals.baseline import Baseline, Scores
from tailrace.evals.cases import Call, Case
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.money import Usd

COST = "cost"
LATENCY = "latency"
AMOUNTS = COST, LATENCY
"""Less of these is better. Every other metric is a score from 0 to 1, and more is better."""

type Change = Literal["worse", "better", "within noise", "within threshold", "same", "not gated"]


class Score(Struct, frozen=True, omit_defaults=True):
    value: float
    reason: str = ""


class Trial(Struct, frozen=True):
    """One run of one case."""

    case: Case
    repeat: int
    output: Any
    """Of the agent's output type; None if the run failed."""
    error: ErrorInfo | None
    calls: list[Call]
    repairs: int
    """How often the model had to answer again, because its answer did not fit."""
    cost_usd: Usd
    seconds: float
    scores: dict[str, Score] = {}

    @property
    def shortfalls(self) -> dict[str, Score]:
        return {n: s for n, s in self.scores.items() if n not in AMOUNTS and s.value < 1}


class Estimate(Struct, frozen=True):
    """A mean, with its 95% interval."""

    mean: float
    low: float
    high: float


class Comparison(Struct, frozen=True):
    """Over the cases that this eval and the baseline have in common."""

    before: Estimate
    after: float
    change: Change
    p_value: float
    """Of a change this large in this direction, if nothing had changed; for all metrics at once."""
    worse_cases: list[str]
    """Those that lost the most come first."""


class Summary(Struct, frozen=True):
    metric: str
    estimate: Estimate
    cases: int
    comparison: Comparison | None = None
    failure: str = ""
    """Why this metric fails the gate, if it does."""


class Disagreement(Struct, frozen=True):
    output: Any
    label: bool
    reason: str


class Agreement(Struct, frozen=True):
    """Of a judge with the labels that it was given."""

    judge: str
    labels: int
    rate: Estimate
    kappa: float | None
    disagreements: list[Disagreement]


class Report(Struct, frozen=True):
    agent: str
    version: str
    trials: list[Trial]
    metrics: dict[str, Summary]
    agreements: list[Agreement]
    judges: dict[str, str]
    spent_usd: Usd
    """With the judges' calls."""
    budget_usd: Usd
    is_complete: bool
    """Every trial ran and was scored."""
    problems: list[str]
    """Reasons, besides the metrics, for which the eval fails."""
    notes: list[str]
    passed: bool

    @property
    def failures(self) -> list[str]:
        return [*self.problems, *(each.failure for each in self.metrics.values() if each.failure)]

    def by_case(self) -> dict[str, list[Trial]]:
        return _by_case(self.trials)

    def baseline(self) -> Baseline:
        if not self.is_complete:
            raise InvalidInput("An eval that is not complete cannot be a baseline.")
        return Baseline(self.agent, self.version, scores_of(self.trials), self.judges)


def scores_of(trials: Iterable[Trial]) -> dict[str, Scores]:
    found = {}
    for name, repeats in _by_case(trials).items():
        values: dict[str, list[float]] = {}
        for trial in repeats:
            for metric, score in trial.scores.items():
                values.setdefault(metric, []).append(score.value)
        found[name] = Scores(repeats[0].case.fingerprint, values)
    return found


def _by_case(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    found: dict[str, list[Trial]] = {}
    for trial in trials:
        found.setdefault(trial.case.id, []).append(trial)
    return found
