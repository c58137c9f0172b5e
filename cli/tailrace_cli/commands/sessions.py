"""`tailrace sessions`."""

from cyclopts import App
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import age, paged, plain, pretty, table
from tailrace_schemas.api import MessageList, SessionList, SessionMessage

app = App(name="sessions", help="List sessions, and read what was said in one.")


@app.command(name="list", sort_key=1)
async def list_sessions(
    *, user: str | None = None, limit: int = 20, after: str | None = None, common: Common = DEFAULTS
) -> None:
    """List sessions, the one with the latest task first.

    Args:
        user: Only this user's.
        limit: How many to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        common.show(await client.sessions(user=user, limit=limit, after=after), _session_table)


@app.command(sort_key=2)
async def show(
    session: str,
    /,
    *,
    user: str | None = None,
    limit: int = 20,
    after: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Show a session's messages, oldest first.

    Args:
        session: The session's name.
        user: Whose it is, if its tasks named a user.
        limit: How many runs to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        page = await client.messages(session, user=user, limit=limit, after=after)
    common.show(page, _conversation)


def _session_table(page: SessionList) -> RenderableType:
    headings = ("Session", "User", "Agent", "Latest run", "Status", "Age")
    rows = (
        (each.session, each.user or "", each.agent, each.run_id, each.status, age(each.accepted_at))
        for each in page.sessions
    )
    return paged(table(headings, rows, empty="No sessions."), page.next)


def _conversation(page: MessageList) -> RenderableType:
    return paged(Group(*map(_message, page.messages)), page.next)


def _message(message: SessionMessage) -> RenderableType:
    head = Text.assemble((message.role, "bold"), (f"  {message.run_id}", "dim"))
    error = message.error
    body = (
        plain(f"{error.code}: {error.message}", "red") if error else plain(pretty(message.content))
    )
    # Indented, so that no line of it can pose as another message.
    return Group(head, Padding(body, (0, 0, 0, 2), expand=False))
