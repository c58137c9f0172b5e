"""`tailrace runs`."""

from typing import Literal

from cyclopts import App
from rich.console import RenderableType
from rich.text import Text

from tailrace.errors import InvalidInput, RequestError
from tailrace_cli.commands import watch
from tailrace_cli.commands.arguments import parse_json, read_text
from tailrace_cli.commands.export import export
from tailrace_cli.commands.prompt import prompt
from tailrace_cli.commands.run import attend
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import age, paged, table
from tailrace_schemas.api import RunList, RunSummary
from tailrace_schemas.facts import Status

app = App(name="runs", help="List, inspect and steer runs.")


@app.command(name="list", sort_key=1)
async def list_runs(
    *,
    status: Status | None = None,
    agent: str | None = None,
    user: str | None = None,
    children: Flag = False,
    parent: str | None = None,
    limit: int = 20,
    after: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """List runs, newest first.

    Args:
        status: Only runs in this state.
        agent: Only this agent's.
        user: Only this user's.
        children: Child runs too.
        parent: Only this run's children.
        limit: How many to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        page = await client.runs(
            status=status,
            agent=agent,
            user=user,
            children=children,
            parent=parent,
            limit=limit,
            after=after,
        )
    common.show(page, _run_table)


@app.command(sort_key=2)
async def show(
    run: str, /, *, follow: Flag = False, full: Flag = False, common: Common = DEFAULTS
) -> None:
    """Show a run's trace, and its result or what it waits for.

    Args:
        run: The run's id.
        follow: Stay until the run ends, and exit with 1 unless it completes.
        full: Do not shorten inputs, arguments and results.
    """
    async with common.connect() as client:
        await (watch.follow if follow else watch.replay)(client, common, run, full=full)


@app.command(sort_key=3)
async def cancel(run: str, /, *, common: Common = DEFAULTS) -> None:
    """End a run, undo what can be undone, and show what it had done.

    Args:
        run: The run's id.
    """
    async with common.connect() as client:
        watch.report(common, await client.cancel(run))


@app.command(sort_key=4)
async def resolve(
    run: str,
    outcome: Literal["happened", "not-happened", "fail"],
    /,
    *,
    result: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Say what became of a write whose outcome is unknown.

    Args:
        run: The run's id.
        outcome: Whether the write happened; or fail, to end the run without knowing.
        result: After happened, what the model is told the tool returned: JSON or text, - or @FILE.
    """
    if result is not None and outcome != "happened":
        raise RequestError(f"--result goes with happened, not with {outcome}.")
    returned = None if result is None else _json_or_text(read_text(result))
    answer: Literal["happened", "not_happened", "fail"]
    answer = "not_happened" if outcome == "not-happened" else outcome
    async with common.connect() as client:
        watch.report(common, await client.resolve(run, answer, returned))


@app.command(sort_key=5)
async def move(run: str, /, *, common: Common = DEFAULTS) -> None:
    """Let a run that fits no runner go on with the agent as it is now defined.

    Args:
        run: The run's id.
    """
    async with common.connect() as client:
        watch.report(common, await client.move(run))


@app.command(sort_key=6)
async def fail(run: str, /, *, common: Common = DEFAULTS) -> None:
    """End a run as failed, undoing nothing. It can be continued later.

    Args:
        run: The run's id.
    """
    async with common.connect() as client:
        watch.report(common, await client.fail(run))


@app.command(name="continue", sort_key=7)
async def continue_run(
    run: str, /, *, budget: str | None = None, no_wait: Flag = False, common: Common = DEFAULTS
) -> None:
    """Carry on a failed or cancelled run as a new one, which repeats no effect.

    Args:
        run: The ended run's id.
        budget: The most that the new run may cost, in US dollars.
        no_wait: Print the new run's id and return.
    """
    async with common.connect() as client:
        await attend(client, common, await client.continue_run(run, budget=budget), no_wait=no_wait)


@app.command(sort_key=7)
async def fork(
    run: str,
    /,
    *,
    step: int | None = None,
    message: str | None = None,
    model: str | None = None,
    instructions: str | None = None,
    budget: str | None = None,
    no_wait: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Begin a run with this one's past, which is not billed or done again.

    Args:
        run: The run's id.
        step: The model's turn before which the two part; after the last if not given.
        message: Replaces the input at step 1, and is added at any other. Text, - or @FILE.
        model: Another alias.
        instructions: Other instructions. Text, - or @FILE.
        budget: The most that the new run may cost, in US dollars.
        no_wait: Print the new run's id and return.
    """
    async with common.connect() as client:
        forked = await client.fork(
            run,
            step,
            message=message and read_text(message),
            model=model,
            instructions=instructions and read_text(instructions),
            budget=budget,
        )
        await attend(client, common, forked, no_wait=no_wait)


app.command(prompt, sort_key=8)
app.command(export, sort_key=9)


def _json_or_text(text: str) -> object:
    try:
        return parse_json(text, "--result begins like JSON, but is not")
    except InvalidInput:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text


def _run_table(page: RunList) -> RenderableType:
    headings = ("Run", "Agent", "User", "Status", "Age", "Cost")
    return paged(table(headings, map(_row, page.runs), empty="No runs."), page.next)


def _row(run: RunSummary) -> tuple[str | Text, ...]:
    why = f" ({run.error_code})" if run.status == "failed" else ""
    return (
        run.run_id,
        f"{run.agent} (child)" if run.parent else run.agent,
        run.user or "",
        Text(run.status + why, watch.STATUS_STYLES.get(run.status, "")),
        age(run.accepted_at),
        f"${run.cost_usd}" if run.cost_usd else "",
    )
