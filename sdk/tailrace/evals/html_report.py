"""The report as one HTML file, with its plots inline, no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from statistics import fmean
from typing import Any

import msgspec

from tailrace.evals import wording
from tailrace.evals.cases import as_json
from tailrace.evals.metrics import listed
from tailrace.evals.report import AMOUNTS, Report, Summary, Trial

_BINS = 24
_CASES_SHOWN = 500
_CHARS_SHOWN = 4000


@dataclass(frozen=True, slots=True)
class _Histogram:
    metric: str
    top: float
    counts: list[int]


def to_html(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    scores = [metric for metric in report.metrics if metric not in AMOUNTS]
    cases = sorted(report.by_case().items(), key=lambda each: -_shortfall(each[1]))
    page = environment.from_string(template).render(
        report=report,
        wording=wording,
        scores=scores,
        cases=cases[:_CASES_SHOWN],
        hidden=max(0, len(cases) - _CASES_SHOWN),
        histograms=[_histogram(metric, report.trials) for metric in AMOUNTS if report.trials],
        axis_top=_axis_top,
        mean=_mean,
        shown=_shown,
        listed=listed,
    )
    return wording.spelt_out(page)


def _shortfall(repeats: Sequence[Trial]) -> float:
    return sum(1 - score.value for trial in repeats for score in trial.shortfalls.values())


def _axis_top(summary: Summary) -> float:
    if summary.metric not in AMOUNTS:
        return 1.0
    before = summary.comparison.before.high if summary.comparison else 0.0
    return max(summary.estimate.high, before) or 1.0


def _histogram(metric: str, trials: Sequence[Trial]) -> _Histogram:
    values = [trial.scores[metric].value for trial in trials]
    top, counts = max(values), [0] * _BINS
    for value in values:
        counts[min(_BINS - 1, int(value / (top or 1) * _BINS))] += 1
    return _Histogram(metric, top, counts)


def _mean(repeats: Sequence[Trial], metric: str) -> float:
    return fmean(trial.scores[metric].value for trial in repeats)


def _shown(value: Any) -> str:
    if not isinstance(value, str):
        value = msgspec.json.format(msgspec.json.encode(as_json(value))).decode()
    rest = f"… ({len(value):,} characters)" if len(value) > _CHARS_SHOWN else ""
    return f"{value[:_CHARS_SHOWN]}{rest}"
