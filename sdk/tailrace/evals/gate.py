"""Deciding whether scores are worse than a baseline's, or past a limit."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from tailrace.errors import ConfigError
from tailrace.evals import statistics, wording
from tailrace.evals.baseline import Baseline
from tailrace.evals.report import AMOUNTS, COST, LATENCY, Change, Comparison, Estimate, Summary
from tailrace.evals.statistics import Sample

_SCORE_THRESHOLD = 0.02
# A provider's speed drifts from day to day, and no test can tell that from a change of the agent.
_THRESHOLDS = {COST: 0.10, LATENCY: math.inf}


@dataclass(frozen=True, slots=True)
class Ruling:
    metrics: dict[str, Summary]
    problems: list[str]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class _Paired:
    cases: list[str]
    before: Sample
    after: Sample

    @property
    def varies(self) -> bool:
        return any(len({*old, *new}) > 1 for old, new in zip(self.before, self.after, strict=True))


@dataclass(frozen=True)
class Gate:
    """A metric fails if it is past its limit, or is worse than both noise and its threshold."""

    baseline: Baseline | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """How much worse is accepted: of a score, a difference; of cost or latency, a fraction."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The least mean of a score, or the most dollars or seconds."""
    alpha: float = 0.025
    """The most chance that an unchanged agent fails, on all metrics together."""

    def require_sense(self, agent: str, metrics: Collection[str]) -> None:
        for metric, value in [*self.thresholds.items(), *self.limits.items()]:
            if metric not in metrics:
                raise ConfigError(f"There is no metric {metric!r}, only {', '.join(metrics)}.")
            if not value >= 0 or (metric not in AMOUNTS and 1 < value < math.inf):
                span = "0 or more" if metric in AMOUNTS else "from 0 to 1"
                raise ConfigError(f"A threshold or limit of {metric} is {span}, not {value}.")
        if not 0.001 <= self.alpha <= 0.5:
            raise ConfigError("alpha is from 0.001 to 0.5.")
        if self.baseline is not None and self.baseline.agent != agent:
            raise ConfigError(f"The baseline is of the agent {self.baseline.agent}, not {agent}.")

    def rule(self, now: Baseline) -> Ruling:
        samples: dict[str, list[list[float]]] = {}
        for scores in now.cases.values():
            for metric, values in scores.values.items():
                samples.setdefault(metric, []).append(values)
        ruling = Ruling({}, [], [])
        compared = self._compare(self._paired(now, samples, ruling), ruling)
        for metric in sorted(samples, key=lambda name: name in AMOUNTS):
            found, comparison = _estimate(metric, samples[metric]), compared.get(metric)
            failure = self._failure(metric, found.mean, comparison)
            ruling.metrics[metric] = Summary(
                metric, found, len(samples[metric]), comparison, failure
            )
        ruling.problems.extend(
            f"{metric} has a limit, and no case was scored on it."
            for metric in self.limits
            if metric not in samples
        )
        if self.baseline is None and not self.limits:
            ruling.notes.append("There is no baseline and no limit, so no score can fail.")
        return ruling

    def _threshold(self, metric: str) -> float:
        return self.thresholds.get(metric, _THRESHOLDS.get(metric, _SCORE_THRESHOLD))

    def _paired(self, now: Baseline, metrics: Collection[str], out: Ruling) -> dict[str, _Paired]:
        if (then := self.baseline) is None:
            return {}
        same = {
            name: (old.values, new.values)
            for name, new in now.cases.items()
            if (old := then.cases.get(name)) and old.fingerprint == new.fingerprint
        }
        if not same:
            out.problems.append("No case is as it was in the baseline. Save a new baseline.")
            return {}
        if others := len(now.cases.keys() | then.cases.keys()) - len(same):
            out.notes.append(f"New, changed or missing cases are not compared: {others}.")
        paired = {}
        for metric in dict.fromkeys([*metrics, *(m for old, _ in same.values() for m in old)]):
            cases = [name for name, (old, new) in same.items() if metric in old and metric in new]
            if not cases:
                out.notes.append(f"{metric} is not compared, since only one side has it.")
            elif now.judges.get(metric) != then.judges.get(metric):
                out.problems.append(f"The judge {metric} has changed. Save a new baseline.")
            else:
                before, after = ([same[name][side][metric] for name in cases] for side in (0, 1))
                paired[metric] = _Paired(cases, before, after)
        return paired

    def _compare(self, paired: Mapping[str, _Paired], out: Ruling) -> dict[str, Comparison]:
        gated = {name: each for name, each in paired.items() if self._threshold(name) < math.inf}
        # One that never varies cannot raise an alarm, so it takes no share of alpha.
        tested = {name: each for name, each in gated.items() if each.varies}
        worse = statistics.holm({name: _chance(name, each, +1) for name, each in tested.items()})
        better = statistics.holm({name: _chance(name, each, -1) for name, each in tested.items()})
        blind = [
            name
            for name, each in gated.items()
            if statistics.least_chance(each.before, each.after) * max(1, len(tested)) > self.alpha
        ]
        if blind:
            advice = f"Too few trials to tell any change in {', '.join(blind)} from noise."
            said = out.problems if len(blind) == len(gated) else out.notes
            said.append(f"{advice} Add cases or repeats.")
        return {
            name: self._comparison(name, each, worse.get(name, 1.0), better.get(name, 1.0))
            for name, each in paired.items()
        }

    def _comparison(self, metric: str, paired: _Paired, worse: float, better: float) -> Comparison:
        before, after = _estimate(metric, paired.before), statistics.mean_of(paired.after)
        sign, threshold = (1 if metric in AMOUNTS else -1), self._threshold(metric)
        loss = sign * (after - before.mean)
        accepted = threshold * before.mean if metric in AMOUNTS else threshold
        chance = worse if loss > 0 else better
        change: Change
        if threshold == math.inf:
            change = "not gated"
        elif math.isclose(after, before.mean):
            change = "same"
        elif chance > self.alpha:
            change = "within noise"
        elif abs(loss) <= accepted or math.isclose(abs(loss), accepted):
            change = "within threshold"
        else:
            change = "worse" if loss > 0 else "better"
        losses = {
            case: sign * (fmean(new) - fmean(old))
            for case, old, new in zip(paired.cases, paired.before, paired.after, strict=True)
        }
        lost = sorted((case for case in losses if losses[case] > 0), key=lambda c: -losses[c])
        return Comparison(before, after, change, chance, lost)

    def _failure(self, metric: str, mean: float, compared: Comparison | None) -> str:
        if compared is not None and compared.change == "worse":
            before, after = compared.before.mean, compared.after
            return (
                f"{metric} {'rose' if after > before else 'fell'} from "
                f"{wording.figure(metric, before)} to {wording.figure(metric, after)} "
                f"(p = {compared.p_value:.2g}), most in {', '.join(compared.worse_cases[:3])}."
            )
        limit = self.limits.get(metric, mean)
        if not math.isclose(mean, limit) and (mean > limit) == (metric in AMOUNTS):
            shown = wording.figure(metric, mean), wording.figure(metric, limit)
            return f"{metric} is {shown[0]}, and its limit is {shown[1]}."
        return ""


def _estimate(metric: str, sample: Sample) -> Estimate:
    low, high = statistics.interval(sample, is_score=metric not in AMOUNTS)
    return Estimate(statistics.mean_of(sample), low, high)


def _chance(metric: str, paired: _Paired, worse: int) -> float:
    """The p-value of the change for the worse (+1), or for the better (-1)."""
    rises = (metric in AMOUNTS) == (worse > 0)
    sides = (paired.before, paired.after) if rises else (paired.after, paired.before)
    return statistics.chance_of_rise(*sides)
