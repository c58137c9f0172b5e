"""`tailrace replay` and `tailrace check`: today's code, held against recorded runs."""

import sys
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tailrace import replay as replaying
from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.errors import AccessDenied, ConfigError, RequestError
from tailrace.project import project_root
from tailrace.replay import Blocker, Divergence, GateReport, Recording, Replay
from tailrace.replay.recording import MAX_RECORDING_BYTES
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import count, one_line, out, print_json
from tailrace_runner.app import load_agents
from tailrace_schemas.tenants import TenantList

_RUNS_SHOWN = 5


async def replay(
    *files: Annotated[str, Parameter(allow_leading_hyphen=True)],
    pool: str | None = None,
    ignore_setup: Flag = False,
    no_hooks: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Run recordings offline against today's code, and exit with 1 if any diverges.

    Args:
        files: Made by `tailrace runs export`; - is standard input.
        pool: Load only this pool's agents.
        ignore_setup: Pass over changed prompts, lists of tools, models and limits.
        no_hooks: Take authorize rules' answers and instructions functions' text from the record.
    """
    if not files:
        raise RequestError("Name a recording. `tailrace runs export RUN > run.jsonl` makes one.")
    recordings = {file: _read(file) for file in files}
    settings, _, agents = project(pool)
    results = {
        file: await replaying.replay(
            recording, *agents, settings=settings, hooks=not no_hooks, ignore_setup=ignore_setup
        )
        for file, recording in recordings.items()
    }
    identical = all(result.identical for result in results.values())
    if common.json:
        print_json({"identical": identical, "files": results})
    else:
        for file, result in results.items():
            _show_replay(file, result)
    if not identical:
        sys.exit(1)


async def check(
    *,
    pool: str | None = None,
    sample: int = 20,
    strict: Flag = False,
    no_hooks: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Say which of a deployment's runs this code could not continue, and exit with 1 if any.

    Args:
        pool: Only this pool's agents and runs.
        sample: How many of each agent's finished runs to check too; 0 for none.
        strict: Also fail on a changed prompt, or a run that would take another course.
        no_hooks: Take authorize rules' answers and instructions functions' text from the record.
    """
    settings, pools, agents = project(pool)
    tenants: list[str | None] = [common.tenant] if common.tenant else await _tenants(common)
    async with AsyncExitStack() as closing:
        clients = [
            await closing.enter_async_context(Common(tenant=tenant).connect(operator=True))
            for tenant in tenants
        ]
        report = await replaying.check(
            clients, *agents, settings=settings, pools=pools, sample=sample, hooks=not no_hooks
        )
    passed = report.passed and not (strict and (report.changes or report.divergences))
    if common.json:
        fields = {name: getattr(report, name) for name in report.__dataclass_fields__}
        print_json({"passed": passed, "tenants": tenants, **fields})
    else:
        _show_gate(report, [tenant or "the token's tenant" for tenant in tenants], passed)
    if not passed:
        sys.exit(1)


async def _tenants(common: Common) -> list[str | None]:
    """A rollout reaches every tenant. Any credential but the operator's sees only its own."""
    try:
        async with common.connect_as_operator() as client:
            listed = await client.request("GET", "/v1/tenants", TenantList)
    except (AccessDenied, ConfigError):
        return [None]
    return [tenant.name for tenant in listed.tenants if tenant.state != "removed"]


def _read(file: str) -> Recording:
    if file == "-":
        return Recording.parse(sys.stdin.buffer.read(MAX_RECORDING_BYTES + 1), "Standard input")
    return Recording.read(Path(file))


def project(pool: str | None) -> tuple[Settings, list[str], list[Agent[Any, Any]]]:
    settings = configured_settings()
    pools = [pool] if pool else list(settings.all_pools)
    if not pools:
        raise ConfigError('There are no agents here: set app = "agents" in tailrace.toml.')
    sys.path.insert(0, str(project_root()))
    return settings, pools, [a for each in pools for a in load_agents(settings, each).values()]


def _say(lines: Iterable[str], style: str = "") -> None:
    """The first line is a heading."""
    for number, line in enumerate(lines):
        out.print(one_line(line, "" if number else style), soft_wrap=True)


def _show_replay(file: str, result: Replay) -> None:
    for divergence in result.divergences:
        _say([*divergence.lines(), ""], "red")
    if result.skipped:
        _say(
            [f"{file}: no code is here for the children of {', '.join(result.skipped)}."], "yellow"
        )
    if result.identical:
        sizes = f"{count(result.runs, 'run')}, {count(result.events, 'event')}"
        _say([f"{file}: identical. {sizes}; the code decided {result.decided:,} again."], "green")
    else:
        _say([f"{file}: {count(len(result.divergences), 'divergence')}."], "red")


def _show_gate(report: GateReport, tenants: list[str], passed: bool) -> None:
    for change in report.changes:
        heading = f"Changed in {change.agent} since version {change.agent_version}"
        lines = [
            f"{heading}: {change.changed}",
            f"  Was: {change.recorded}",
            f"  Now: {change.now}",
        ]
        _say([*lines, ""], "yellow")
    _show_courses(report.divergences)
    by_problem: dict[tuple[str, str, str], list[Blocker]] = {}
    for each in report.blockers:
        by_problem.setdefault((each.agent, each.agent_version, each.problem), []).append(each)
    for (agent, version, problem), runs in by_problem.items():
        heading = f"{count(len(runs), 'run')} of {agent} could not continue: {problem}."
        shown = [f"  {run.run_id}  {run.tenant}  {run.status}" for run in runs[:_RUNS_SHOWN]]
        more = [f"  and {len(runs) - len(shown):,} more; see --json"] * (len(runs) > len(shown))
        _say([heading, *shown, *more, f"  What to do: {_advice(runs, version)}", ""], "red")
    checked = f"{count(report.in_flight, 'run')} in flight and {report.finished:,} finished"
    whose = ", ".join(tenants) if len(tenants) <= _RUNS_SHOWN else count(len(tenants), "tenant")
    verdict = "Passed" if passed else "Failed"
    _say([f"{verdict}: checked {checked}, of {whose}."], "green" if passed else "red")


def _show_courses(divergences: list[Divergence]) -> None:
    for each in divergences[:_RUNS_SHOWN]:
        _say([*each.lines(), ""], "yellow")
    if (more := len(divergences) - _RUNS_SHOWN) > 0:
        _say([f"{count(more, 'more run')} would take another course; see --json.", ""], "yellow")


def _advice(runs: list[Blocker], version: str) -> str:
    if any(run.in_flight for run in runs):
        return (
            f"Undo the change, or keep a runner of version {version} until they end. "
            "Else, after the rollout, use `tailrace runs move` or `runs fail` on each."
        )
    return (
        "These have ended, but one like them that is open during the rollout would be stuck. "
        "If the change is intended, check with --sample 0."
    )
