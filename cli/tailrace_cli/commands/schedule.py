"""`tailrace schedule`."""

from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from cyclopts import App
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import RequestError
from tailrace_cli.commands.arguments import input_for, parse_json, read_text, seconds_in
from tailrace_cli.commands.run import find_agent
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import one_line, paged, table
from tailrace_schemas.schedules import (
    DEFAULT_GRACE_SECONDS,
    Firing,
    Schedule,
    ScheduleList,
    ScheduleSummary,
)

app = App(name="schedule", help="Run agents at set times.")


@app.command(name="set", sort_key=1)
async def set_schedule(
    name: str,
    agent: str,
    input: str,
    /,
    *,
    cron: str | None = None,
    at: str | None = None,
    delay: str | None = None,
    timezone: str = "UTC",
    overlap: Literal["skip", "wait", "cancel", "allow"] = "skip",
    missed: Literal["latest", "skip", "all"] = "latest",
    grace: str = f"{DEFAULT_GRACE_SECONDS:.0f}s",
    user: str | None = None,
    session: str | None = None,
    project: str | None = None,
    context: str | None = None,
    untrusted: Flag = False,
    budget: str | None = None,
    timeout: float | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Make or replace a schedule. Give one of --cron, --at and --delay.

    Args:
        name: The schedule's name.
        agent: The agent's name.
        input: Text, or JSON if the agent needs more than one string. Also - for stdin, or @FILE.
        cron: Five fields, such as "0 9 * * MON-FRI", or @daily.
        at: One time, such as "2030-05-01 09:00".
        delay: One time, this long from now, such as 90s, 15m, 12h or 7d.
        timezone: Of --cron and --at, such as Europe/Paris.
        overlap: What to do if the run before has not ended.
        missed: Which late times still fire.
        grace: How long until a time is late.
        user: The user on whose behalf the agent acts.
        session: Each run continues the conversation of this name.
        project: The project whose memory the runs use.
        context: JSON for the agent's code, which no model sees. Also - or @FILE.
        untrusted: An outsider wrote the input, so writes need an authorize rule.
        budget: The most that each run may cost, in US dollars.
        timeout: Seconds until each run's deadline.
    """
    text = read_text(input)
    given = None if context is None else parse_json(read_text(context), "--context takes JSON")
    async with common.connect() as client:
        schedule = await client.schedules.put(
            name,
            agent,
            input_for(await find_agent(client, agent), text),
            cron=cron,
            at=None if at is None else _moment(at),
            delay=None if delay is None else seconds_in(delay, "--delay"),
            timezone=timezone,
            overlap=overlap,
            missed=missed,
            grace=seconds_in(grace, "--grace"),
            user=user,
            session=session,
            project=project,
            context=given,
            untrusted=untrusted,
            budget=budget,
            timeout=timeout,
        )
    common.show(schedule, _described)


@app.command(name="list", sort_key=2)
async def list_schedules(
    *,
    user: str | None = None,
    agent: str | None = None,
    limit: int = 50,
    after: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """List schedules by name.

    Args:
        user: Only this user's.
        agent: Only this agent's.
        limit: How many to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        page = await client.schedules.list(user=user, agent=agent, limit=limit, after=after)
    common.show(page, _listed)


@app.command(sort_key=3)
async def show(name: str, /, *, user: str | None = None, common: Common = DEFAULTS) -> None:
    """Show a schedule's next times, and what came of its last ones.

    Args:
        name: The schedule's name.
        user: Whose it is, if its task names a user.
    """
    async with common.connect() as client:
        common.show(await client.schedules.get(name, user=user), _described)


@app.command(sort_key=4)
async def pause(name: str, /, *, user: str | None = None, common: Common = DEFAULTS) -> None:
    """Fire nothing until it is resumed.

    Args:
        name: The schedule's name.
        user: Whose it is, if its task names a user.
    """
    async with common.connect() as client:
        common.show(await client.schedules.pause(name, user=user), _headline)


@app.command(sort_key=5)
async def resume(name: str, /, *, user: str | None = None, common: Common = DEFAULTS) -> None:
    """Go on from now. A stopped schedule passes to your credential.

    Args:
        name: The schedule's name.
        user: Whose it is, if its task names a user.
    """
    async with common.connect() as client:
        common.show(await client.schedules.resume(name, user=user), _described)


@app.command(sort_key=6)
async def delete(name: str, /, *, user: str | None = None, common: Common = DEFAULTS) -> None:
    """Delete a schedule and its history. Its runs go on.

    Args:
        name: The schedule's name.
        user: Whose it is, if its task names a user.
    """
    async with common.connect() as client:
        await client.schedules.delete(name, user=user)
    common.show({"deleted": name}, lambda _: Text(f"Deleted {name}."))


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise RequestError(f'--at is like "2030-05-01 09:00"; not {text!r}.') from None


def _local(time: datetime, schedule: ScheduleSummary) -> str:
    return f"{time.astimezone(ZoneInfo(schedule.timezone)):%a %F %T %Z}"


def _when(schedule: ScheduleSummary) -> str:
    return _local(schedule.at, schedule) if schedule.at else f"{schedule.cron} {schedule.timezone}"


def _outcome(firing: Firing) -> str:
    return firing.status or firing.outcome


def _listed(page: ScheduleList) -> RenderableType:
    rows = (
        (
            *(each.name, each.user or "", each.agent, _when(each), each.state),
            "".join(_local(time, each) for time in each.next_times),
            "".join(map(_outcome, each.firings)),
        )
        for each in page.schedules
    )
    headings = ("Schedule", "User", "Agent", "When", "State", "Next", "Last")
    return paged(table(headings, rows, empty="No schedules."), page.next)


def _headline(schedule: Schedule) -> RenderableType:
    line = f"{schedule.name} is {schedule.state}. {schedule.reason}".strip()
    return one_line(line, "red" if schedule.state == "stopped" else "bold")


def _described(schedule: Schedule) -> RenderableType:
    rules = f"overlap {schedule.overlap}, missed {schedule.missed}, grace {schedule.grace:g} s"
    facts = [
        ("Agent", schedule.agent),
        ("User", schedule.user),
        ("Session", schedule.task.session),
        ("Project", schedule.task.project),
        ("When", _when(schedule)),
        ("Rules", rules),
        ("Rights of", schedule.principal),
        ("Redacted", ", ".join(schedule.redacted)),
        *(("" if n else "Next", _local(at, schedule)) for n, at in enumerate(schedule.next_times)),
    ]
    firings = (
        (_local(each.time, schedule), _outcome(each), each.run_id or each.reason)
        for each in schedule.firings
    )
    return Group(
        _headline(schedule),
        *(one_line(f"  {label:<10} {value}") for label, value in facts if value),
        table(("Time", "Outcome", "Run or reason"), firings, empty="No time has come yet."),
    )
