"""Figures in words, the same in a terminal, in JUnit XML and in HTML."""

import re
from collections import Counter
from collections.abc import Sequence

from tailrace.evals.report import AMOUNTS, COST, LATENCY, Agreement, Report, Summary, Trial

HEADINGS = "Metric", "Mean", "95% interval", "Cases", "Baseline", "Change", "p", "Verdict"

# What XML cannot hold, and what would reorder a line.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def spelt_out(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def figure(metric: str, value: float) -> str:
    if metric == COST:
        return f"${value:.2f}" if value >= 1 else f"${value:.5f}"
    if metric == LATENCY:
        return f"{value:.2f} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"
    return f"{value:.1%}"


def change(metric: str, before: float, after: float) -> str:
    if metric not in AMOUNTS:
        return f"{(after - before) * 100:+.1f} points"
    return f"{after / before - 1:+.1%}" if before else f"+{figure(metric, after)}"


def cells(summary: Summary) -> list[str]:
    """Under HEADINGS."""
    metric, found, compared = summary.metric, summary.estimate, summary.comparison
    row = [metric, figure(metric, found.mean)]
    row += [f"{figure(metric, found.low)} to {figure(metric, found.high)}", str(summary.cases)]
    if compared is None:
        return [*row, "", "", "", "past its limit" if summary.failure else ""]
    before = compared.before.mean
    is_tested = compared.change not in ("same", "not gated")
    return [
        *row,
        figure(metric, before),
        change(metric, before, compared.after),
        f"{compared.p_value:.2g}" if is_tested else "",
        "past its limit" if summary.failure and compared.change != "worse" else compared.change,
    ]


def headline(report: Report) -> str:
    return (
        f"{report.agent} {report.version} · {_counted(len(report.by_case()), 'case')} · "
        f"{_counted(len(report.trials), 'trial')} · "
        f"spent ${report.spent_usd} of ${report.budget_usd}"
    )


def agreement(found: Agreement) -> str:
    rate, wrongly_passed = found.rate, sum(not each.label for each in found.disagreements)
    kappa = "no kappa" if found.kappa is None else f"kappa {found.kappa:.2f}"
    return (
        f"The judge {found.judge} agrees with {rate.mean:.0%} of {found.labels} labels "
        f"({rate.low:.0%} to {rate.high:.0%}; {kappa}). It passed {wrongly_passed} that should "
        f"fail, and failed {len(found.disagreements) - wrongly_passed} that should pass."
    )


def shortfalls(repeats: Sequence[Trial]) -> list[str]:
    """For each metric on which a case fell short: how often, and the first reason."""
    counts = Counter(metric for trial in repeats for metric in trial.shortfalls)
    first = {name: score for trial in repeats[::-1] for name, score in trial.shortfalls.items()}
    return [
        f"{metric}, {count} of {len(repeats)}: {first[metric].reason or f'{first[metric].value:g}'}"
        for metric, count in counts.items()
    ]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
