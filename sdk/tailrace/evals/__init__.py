"""Run an agent on a dataset, score it, and compare it with a baseline. See docs/evals.md."""

from tailrace.evals.baseline import Baseline
from tailrace.evals.cases import Call, Case, Label, Ruling
from tailrace.evals.datasets import add_case, load_cases, load_labels
from tailrace.evals.gate import Gate
from tailrace.evals.html_report import to_html
from tailrace.evals.judging import Judge
from tailrace.evals.junit import to_junit
from tailrace.evals.recorded import case_from_run
from tailrace.evals.report import Report, Score, Trial
from tailrace.evals.running import evaluate

__all__ = [
    "Baseline",
    "Call",
    "Case",
    "Gate",
    "Judge",
    "Label",
    "Report",
    "Ruling",
    "Score",
    "Trial",
    "add_case",
    "case_from_run",
    "evaluate",
    "load_cases",
    "load_labels",
    "to_html",
    "to_junit",
]
