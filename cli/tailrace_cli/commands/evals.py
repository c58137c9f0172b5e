"""`tailrace eval`."""

import math
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter
from rich.console import Group, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from tailrace import evals
from tailrace.agent import Agent, RunOptions
from tailrace.budget import Budget
from tailrace.config import Settings
from tailrace.errors import ConfigError, InvalidInput
from tailrace.evals import wording
from tailrace.evals.baseline import write_text
from tailrace.evals.cases import as_json
from tailrace.evals.running import DEFAULT_BUDGET
from tailrace.replay import Recording
from tailrace_cli.commands.arguments import parse_json, read_text
from tailrace_cli.commands.replay import project
from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import Flag, err, one_line, out, print_json, table

Many = Annotated[tuple[str, ...], Parameter(negative="", show_default=False)]

_CASES_SHOWN = 10

app = App(name="eval", help="Score an agent on a dataset, and compare it with a baseline.")


@app.default
async def evaluate(
    dataset: Path,
    /,
    *more: Path,
    agent: str | None = None,
    model: str | None = None,
    tenant: str | None = None,
    repeats: int = 3,
    concurrency: int = 8,
    budget: str = DEFAULT_BUDGET,
    metric: Many = (),
    judge: str | None = None,
    judge_model: str = "smart",
    labels: Path | None = None,
    returns: Many = (),
    live: Many = (),
    baseline: Path | None = None,
    save_baseline: Path | None = None,
    threshold: Many = (),
    limit: Many = (),
    junit: Path | None = None,
    html: Path | None = None,
    encoding: str = "utf-8",
    json: Flag = False,
) -> None:
    """Score an agent on a dataset, in this process. Exits with 1 if the eval fails.

    Args:
        dataset: Cases, as JSONL, YAML or CSV.
        more: More files of cases.
        agent: The agent's name. Optional when there is only one.
        model: An alias to use in place of the agent's own.
        tenant: Whose policies and secrets apply. Optional when there is only one.
        repeats: How often each case runs.
        concurrency: The most trials at once.
        budget: The most that the whole eval may cost, in US dollars, with its judge.
        metric: MODULE:NAME of a function of a trial, or of a Judge. May be repeated.
        judge: A rubric for a model to judge each output by. Also @FILE.
        judge_model: The judge's alias.
        labels: Labelled outputs, to measure the judge's agreement with.
        returns: TOOL=JSON, which the tool returns in place of running. May be repeated.
        live: A tool that really runs, though it changes something. May be repeated.
        baseline: Fail if a metric is worse than in this file.
        save_baseline: Write the scores here, if the eval passes.
        threshold: METRIC=AMOUNT that it may get worse by, like exact=0.05, cost=20% or cost=off.
        limit: METRIC=VALUE that its mean may not pass, like exact=0.9 or cost=0.02.
        junit: Write JUnit XML here.
        html: Write a report with plots here.
        encoding: Of the dataset and the labels.
        json: Print JSON.
    """
    cases = [
        case for path in (dataset, *more) for case in evals.load_cases(path, encoding=encoding)
    ]
    gate = evals.Gate(
        evals.Baseline.load(baseline) if baseline else None,
        _pairs("--threshold", threshold, _number),
        _pairs("--limit", limit, _number),
    )
    settings, _, agents = project(None)
    metrics = [_imported(name) for name in metric]
    if judge is not None:
        labelled = evals.load_labels(labels, encoding=encoding) if labels else []
        metrics.append(evals.Judge(read_text(judge), model=judge_model, labels=labelled))
    elif labels is not None:
        raise InvalidInput("--labels tests a judge, so it needs --judge.")
    options = RunOptions(settings=settings)
    if model is not None:
        options["model"] = model
    if chosen := _tenant(tenant, settings):
        options["tenant"] = chosen

    with _progress() as on_progress:
        report = await evals.evaluate(
            _agent(agent, agents),
            cases,
            metrics=metrics,
            repeats=repeats,
            concurrency=concurrency,
            budget=Budget(budget),
            gate=gate,
            returns=_pairs("--returns", returns, _returned),
            live=live,
            options=options,
            on_progress=on_progress,
        )
    if json:
        print_json(as_json(report))
    else:
        out.print(_rendered(report), crop=False)
    for path, write in ((junit, evals.to_junit), (html, evals.to_html)):
        if path is not None:
            write_text(path, write(report))
    if not report.passed:
        if save_baseline is not None:
            err.print("No baseline was saved. To accept a change, leave out --baseline.")
        sys.exit(1)
    if save_baseline is not None:
        report.baseline().save(save_baseline)


@app.command
async def add(dataset: Path, run: str, /, *, id: str = "", common: Common = DEFAULTS) -> None:
    """Make a run a case, which expects what the run did and has its tools' results.

    Args:
        dataset: The JSONL or YAML file to add it to.
        run: A run's id, or a file from `tailrace runs export`.
        id: The case's id, in place of the run's.
    """
    if re.fullmatch(r"run_[0-9a-f]+", run):
        async with common.connect() as client:
            recording = await client.export(run)
    else:
        recording = Recording.read(run)
    case = evals.case_from_run([each for its in recording.runs.values() for each in its], id=id)
    evals.add_case(dataset, case)
    said = f"Added {case.id} to {dataset}. {case.metadata.get('warning', '')}".strip()
    common.show(case, lambda _: one_line(said))


def _agent(name: str | None, loaded: Sequence[Agent[Any, Any]]) -> Agent[Any, Any]:
    agents = {agent.name: agent for agent in loaded}
    if name is None and len(agents) == 1:
        (name,) = agents
    if name not in agents:
        raise ConfigError(f"Choose an agent with --agent. The agents are: {', '.join(agents)}.")
    return agents[name]


def _tenant(name: str | None, settings: Settings) -> str | None:
    return name or (next(iter(settings.tenants)) if len(settings.tenants) == 1 else None)


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--metric takes MODULE:NAME: {error}.") from None


def _pairs[Value](
    option: str, given: Sequence[str], read: Callable[[str], Value]
) -> dict[str, Value]:
    try:
        return {name: read(text) for name, text in (each.split("=", 1) for each in given)}
    except ValueError:
        raise InvalidInput(f"{option} takes NAME=VALUE, not {', '.join(given)}.") from None


def _number(text: str) -> float:
    if text == "off":
        return math.inf
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _returned(text: str) -> Any:
    return parse_json(read_text(text), "--returns takes TOOL=JSON, with text in double quotes")


@contextmanager
def _progress() -> Iterator[Callable[[int, int, Decimal], None]]:
    """A bar in a terminal. In a CI's log, a line at each tenth."""
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    bar = Progress(*columns, console=err, transient=True)
    task = bar.add_task("", total=None)

    def show(done: int, total: int, spent: Decimal) -> None:
        bar.update(task, completed=done, total=total, description=f"${spent:.4f}")
        if not err.is_terminal and done * 10 // total > (done - 1) * 10 // total:
            err.print(f"{done} of {total}, ${spent:.4f}")

    if err.is_terminal:
        with bar:
            yield show
    else:
        yield show


def _rendered(report: evals.Report) -> RenderableType:
    rows = [
        [one_line(cell, "red" if summary.failure else "") for cell in wording.cells(summary)]
        for summary in report.metrics.values()
    ]
    used = [at for at in range(len(wording.HEADINGS)) if any(row[at].plain for row in rows)]
    headings, rows = [wording.HEADINGS[at] for at in used], [[r[at] for at in used] for r in rows]
    parts: list[RenderableType] = [one_line(wording.headline(report), "bold"), Text()]
    parts += [table(headings, rows, empty="No trial ran."), Text()]
    short = {
        name: lines
        for name, repeats in report.by_case().items()
        if (lines := wording.shortfalls(repeats))
    }
    for name in list(short)[:_CASES_SHOWN]:
        parts.append(one_line(name, "bold", limit=200))
        parts += [one_line(f"  {line}", limit=400) for line in short[name]]
    if len(short) > _CASES_SHOWN:
        parts.append(Text(f"{len(short) - _CASES_SHOWN} more fell short: see --html.", "dim"))
    if short:
        parts.append(Text())
    parts += [one_line(wording.agreement(found)) for found in report.agreements]
    parts += [one_line(note, "yellow") for note in report.notes]
    parts += [one_line(failure, "red") for failure in report.failures]
    parts.append(Text("Passed.", "bold green") if report.passed else Text("Failed.", "bold red"))
    return Group(*parts)
