"""Shows a run: its trace as it happens, then how it ended."""

import asyncio
import textwrap
from contextlib import aclosing, nullcontext, suppress
from typing import NoReturn, cast

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from tailrace.client import Client
from tailrace.errors import AccessDenied, Unavailable
from tailrace.tasks import background
from tailrace_cli.commands.approvals import call_of
from tailrace_cli.commands.draft import Draft
from tailrace_cli.commands.shared import Common, print_json
from tailrace_cli.commands.terminal import count, duration, err, one_line, out, plain, pretty
from tailrace_cli.commands.trace import Trace, tokens
from tailrace_schemas.api import RunPending
from tailrace_schemas.approvals import Approval
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, Opinion, RunResult, SideEffect, TextDelta

STATUS_STYLES = {
    "completed": "green",
    "failed": "red",
    "cancelled": "yellow",
    "waiting": "yellow",
    "outcome_unknown": "bold red",
}

_RESTART_SECONDS = 60
_LOOK_BELOW_SECONDS = 1
_EFFECT_STYLES = {"done": "green", "undone": "yellow", "unknown": "bold red"}

# What a person can do about a run that waits for one.
_REMEDIES = {
    "outcome_unknown": (
        "Find out whether it happened, then say so:",
        "runs resolve {run} happened --result JSON",
        "runs resolve {run} not-happened",
    ),
    "approval": ("To see what it asks, and then decide:", "approvals list --run {run}"),
    "incompatible": (
        "Start a runner of its version, or else:",
        "runs move {run}",
        "runs fail {run}",
    ),
}
_REATTACH = (
    "The run goes on. To watch it, or to end it:",
    "runs show {run} --follow",
    "runs cancel {run}",
)
_OUT_OF_BUDGET = ("To carry on where it stopped:", "runs continue {run} --budget USD")


async def follow(client: Client, common: Common, run_id: str, *, full: bool = False) -> None:
    """Show the run to its end, and exit with 1 unless it completed."""
    client.retry_for = _RESTART_SECONDS
    trace = Trace(full=full)
    draft = Draft(trace.activity)
    live = out.is_terminal and not common.json
    try:
        with out.status(draft) if live else nullcontext():
            async with (
                aclosing(client.events(run_id, text=live)) as events,
                background(_keep_looking_below(client, common, run_id, trace)),
            ):
                async for event in events:
                    draft.read(event)
                    if isinstance(event.data, TextDelta):
                        continue
                    step = trace.add(cast("Event[Fact]", event))
                    draft.activity = trace.activity
                    if not common.json:
                        _print(step, run_id, first=event.ordinal == 1)
                    if step and trace.waiting_for in _REMEDIES and await _is_live(client, run_id):
                        _advise(common, run_id, _REMEDIES[trace.waiting_for])
    except (asyncio.CancelledError, Unavailable):
        _advise(common, run_id, _REATTACH)
        raise
    result = event.data
    assert isinstance(result, RunResult)  # Nothing else ends a followed stream.
    report(common, result, trace)
    if result.status != "completed":
        raise SystemExit(1)


async def replay(client: Client, common: Common, run_id: str, *, full: bool) -> None:
    """Show the run as far as it has come."""
    if common.json:
        print_json(await client.status(run_id))
        return
    trace = Trace(full=full)
    async for event in client.events(run_id, follow=False):
        _print(trace.add(event), run_id, first=event.ordinal == 1)
    report(common, await client.status(run_id), trace)
    if trace.waiting_for in _REMEDIES:
        _advise(common, run_id, _REMEDIES[trace.waiting_for])
    for asked in await _asked_below(client, run_id, trace):
        _point_to(common, asked)


def report(common: Common, state: RunResult | RunPending, trace: Trace | None = None) -> None:
    if common.json:
        print_json(state)
        return
    if trace:
        out.print()
    status = Text(state.status, f"bold {STATUS_STYLES.get(state.status, '')}")
    if isinstance(state, RunPending):
        out.print(status + one_line(f": {state.reason}" if state.reason else ""))
        return
    out.print(status + Text(f" in {duration(trace.seconds)}" if trace else ""))
    _section("Error" if state.error else "Output", _answer(state))
    for opinion in state.opinions:
        _section(one_line(f"Opinion of {opinion.model}").plain, _answer(opinion))
    if state.effects:
        _section("Effects", Text("\n").join(map(_effect, state.effects)))
    calls = f" · {count(trace.model_calls, 'model call')}" if trace else ""
    _section("Cost", Text(f"${state.cost_usd}{calls} · {tokens(state.usage)}"))
    if state.error and state.error.code is ErrorCode.BUDGET_EXCEEDED:
        _advise(common, state.run_id, _OUT_OF_BUDGET)


async def _is_live(client: Client, run_id: str) -> bool:
    """A run that has since ended needs no remedy."""
    return isinstance(await client.status(run_id), RunPending)


async def _keep_looking_below(
    client: Client, common: Common, run_id: str, trace: Trace
) -> NoReturn:
    """A child's approval is not among its parent's events, and nobody else may be watching."""
    shown = set[str]()
    while True:
        await asyncio.sleep(_LOOK_BELOW_SECONDS)
        for asked in await _asked_below(client, run_id, trace):
            if asked.id not in shown:
                shown.add(asked.id)
                _point_to(common, asked)


async def _asked_below(client: Client, run_id: str, trace: Trace) -> list[Approval]:
    if trace.waiting_for == "children":
        with suppress(AccessDenied, Unavailable):  # The run can be shown without this.
            return (await client.approvals.pending(run=run_id)).approvals
    return []


def _point_to(common: Common, asked: Approval) -> None:
    lead = one_line(f"Below it, {asked.agent} waits for a person: {call_of(asked)}", limit=200)
    _advise(common, asked.id, (lead.plain, "approvals show {run}"))


def _print(step: RenderableType | None, run_id: str, *, first: bool) -> None:
    if first:
        out.print(Text(run_id, "bold"))
    if step:
        out.print(step)


def _section(title: str, body: Text) -> None:
    """The body is indented, so that no line of it can pose as a later section."""
    out.print(Text(title, "bold"))
    if out.is_terminal:
        out.print(Padding(body, (0, 0, 0, 2), expand=False))
    else:
        out.out(textwrap.indent(body.plain, "  "))


def _answer(ended: RunResult | Opinion) -> Text:
    error = ended.error
    return plain(f"{error.code}: {error.message}" if error else pretty(ended.output))


def _effect(effect: SideEffect) -> Text:
    return Text.assemble(
        one_line(effect.tool),
        one_line(f" {effect.key}" if effect.key else ""),
        ": ",
        (effect.status, _EFFECT_STYLES[effect.status]),
        " by an earlier call, not repeated" if effect.reused else "",
    )


def _advise(common: Common, run_id: str, advice: tuple[str, ...]) -> None:
    lead, *commands = advice
    lines = (f"  {common.command(words.format(run=run_id))}" for words in commands)
    (err if common.json else out).print("\n".join(["", lead, *lines]), soft_wrap=True)
