"""`evaluate`: every case, several times, several at once, under one budget."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from tailrace.agent import Agent, RunOptions
from tailrace.budget import Budget
from tailrace.config_loader import load_settings
from tailrace.errors import ConfigError
from tailrace.evals.baseline import Baseline
from tailrace.evals.cases import Case, Label, brief
from tailrace.evals.fitting import fitted
from tailrace.evals.gate import Gate
from tailrace.evals.judging import Exhibit, Judge
from tailrace.evals.metrics import BUILT_IN, Metric
from tailrace.evals.purse import Purse
from tailrace.evals.report import Report, Score, Trial, scores_of
from tailrace.evals.stand_ins import Stage
from tailrace.evals.trials import Bench
from tailrace.hosting import hosting
from tailrace.option_checks import is_count
from tailrace.residents import residents_here
from tailrace_schemas.money import to_nanos, to_usd

DEFAULT_BUDGET = "5.00"
MAX_REPEATS = 100

_OUR_OPTIONS = {"budget_policy", "journal", "keys", "session"}

type Job = Callable[[], Awaitable[None]]
type Progress = Callable[[int, int, Decimal], None]
"""Told how many jobs are done, of how many, and the dollars spent."""


async def evaluate(
    agent: Agent[Any, Any],
    cases: Iterable[Case],
    *,
    metrics: Sequence[Metric | Judge] = (),
    repeats: int = 3,
    concurrency: int = 8,
    budget: Budget | None = None,
    gate: Gate | None = None,
    returns: Mapping[str, Any] | None = None,
    live: Collection[str] = (),
    options: RunOptions | None = None,
    on_progress: Progress | None = None,
) -> Report:
    """Run each case `repeats` times in this process, and score it.

    No tool that changes something runs unless `live` names it. `returns` says what such a tool
    gives instead: a value, or a function of its arguments. `options` are those of `Agent.run`.
    """
    _require_sense(repeats, concurrency, budget, live, options or {})
    gate, extra, options = gate or Gate(), _by_name(metrics), (options or RunOptions()).copy()
    gate.require_sense(agent.name, [*BUILT_IN, *extra])
    settings = options["settings"] = options.get("settings") or load_settings()
    stage = Stage(agent, options.get("agents", ()), returns or {}, live)
    options["agents"] = stage.others
    ready = fitted(cases, agent, stage.tools)
    judges = [metric for metric in metrics if isinstance(metric, Judge)]
    for judge in judges:  # A missing alias or key is found before anything is spent.
        hosting(judge.agent, judge.agent.model, settings, residents_here())
    purse = Purse(to_nanos(budget.usd if budget else DEFAULT_BUDGET))
    bench = Bench(stage, extra, purse, options)

    done: dict[tuple[int, int], Trial] = {}
    rulings: dict[Judge, dict[int, tuple[Label, Score]]] = {judge: {} for judge in judges}

    async def try_case(place: int, repeat: int) -> None:
        if trial := await bench.trial(ready[place], repeat):
            done[place, repeat] = trial

    async def try_label(judge: Judge, place: int, label: Label) -> None:
        exhibit = Exhibit(input=label.input, expected=label.expected, output=label.output)
        if score := await bench.judged(judge, exhibit, f"the label {label.id or place + 1}"):
            rulings[judge][place] = label, score

    # Every case runs once before any runs twice, so a budget that runs out leaves an even sample.
    jobs: list[Job] = [
        *(partial(try_label, judge, *each) for judge in judges for each in enumerate(judge.labels)),
        *(partial(try_case, at, n) for n in range(1, repeats + 1) for at in range(len(ready))),
    ]
    await _work_through(jobs, concurrency, purse, on_progress)

    trials = [done[key] for key in sorted(done)]
    version = agent.spec_under(settings.pins).version
    fingerprints = {judge.name: judge.fingerprint(settings) for judge in judges}
    ruling = gate.rule(Baseline(agent.name, version, scores_of(trials), fingerprints))
    gaps = _gaps(trials, len(ready) * repeats, purse, bench)
    problems = gaps or ruling.problems
    return Report(
        agent.name,
        version,
        trials,
        ruling.metrics,
        [j.agreement([found[at] for at in sorted(found)]) for j, found in rulings.items() if found],
        fingerprints,
        to_usd(purse.spent),
        to_usd(purse.ceiling),
        is_complete=not gaps,
        problems=problems,
        notes=[*ruling.notes, *_notes(stage, ready, judges, has_metrics=bool(extra))],
        passed=not problems and not any(each.failure for each in ruling.metrics.values()),
    )


async def _work_through(
    jobs: Sequence[Job], concurrency: int, purse: Purse, on_progress: Progress | None
) -> None:
    waiting, done = iter(jobs), 0

    async def work() -> None:
        nonlocal done
        while not purse.refusal and (job := next(waiting, None)):
            await job()
            done += 1
            if on_progress is not None:
                on_progress(done, len(jobs), Decimal(to_usd(purse.spent)))
            await asyncio.sleep(0)  # A scripted run never waits, and Ctrl-C must get its turn.

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(jobs))):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _gaps(trials: Sequence[Trial], planned: int, purse: Purse, bench: Bench) -> list[str]:
    gaps = [
        f"{metric} gave no score {count} times. {bench.first_faults[metric]}"
        for metric, count in bench.unscored.items()
    ]
    if purse.refusal:
        gaps.append(f"{purse.refusal} {len(trials)} of {planned} trials ran.")
    elif all(trial.error and not trial.scores["ending"].value for trial in trials):
        gaps.append(f"No run completed. {trials[0].scores['ending'].reason}")
    return gaps


def _notes(
    stage: Stage, cases: Sequence[Case], judges: Sequence[Judge], *, has_metrics: bool
) -> list[str]:
    notes = [
        f"{tool} was not run, and returned null {count} times. Say what it returns."
        for tool, count in stage.unanswered.items()
    ]
    notes += [
        f"The judge {judge.name} has no labels, so nothing shows how far it can be trusted."
        for judge in judges
        if not judge.labels
    ]
    expected = {c.tool for case in cases for c in case.tools or () if not isinstance(c, str)}
    if gone := sorted(expected - stage.tools.keys()):
        notes.append(f"Cases expect calls of {brief(gone)}, and there is no such tool.")
    checks = [(c.expected, c.tools, c.forbidden or None, c.schema, c.error) for c in cases]
    if not has_metrics and (idle := sum(all(x is None for x in each) for each in checks)):
        notes.append(f"Cases that expect nothing, and so only have to complete: {idle}.")
    return notes


def _by_name(metrics: Sequence[Metric | Judge]) -> dict[str, Metric | Judge]:
    named: dict[str, Metric | Judge] = {}
    for metric in metrics:
        name = metric.name if isinstance(metric, Judge) else getattr(metric, "__name__", "<>")
        if name.startswith("<") or not (isinstance(metric, Judge) or callable(metric)):
            raise ConfigError("A metric is a Judge, or a function of a trial, written with `def`.")
        if name in named or name in BUILT_IN:
            raise ConfigError(f"There is already a metric named {name!r}.")
        named[name] = metric
    return named


def _require_sense(
    repeats: int, concurrency: int, budget: object, live: Collection[str], options: RunOptions
) -> None:
    ours = ", ".join(sorted(options.keys() & _OUR_OPTIONS))
    mistakes = [
        (not is_count(repeats, 1) or repeats > MAX_REPEATS, f"repeats is 1 to {MAX_REPEATS}"),
        (not is_count(concurrency, 1), "concurrency is a whole number, 1 or more"),
        (not isinstance(budget, Budget | None), 'budget is written like Budget(usd="2")'),
        (isinstance(live, str | bool), 'live is a list of tools\' names, like ["refund"]'),
        (ours, f"each trial stands alone, so options cannot have {ours}"),
    ]
    for wrong, rule in mistakes:
        if wrong:
            raise ConfigError(f"In an eval, {rule}.")
