"""`tailrace key` and `tailrace token`."""

from datetime import UTC, datetime
from typing import Annotated

from cyclopts import App, Parameter
from rich.console import RenderableType

from tailrace.client import Client
from tailrace.errors import RequestError
from tailrace_cli.commands.arguments import seconds_in
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag, print_json
from tailrace_cli.commands.terminal import err, one_line, out, table
from tailrace_schemas.identity import KEY_ID, CreatedKey, Key, KeyList

keys = App(name="key", help="API keys: hashed, revocable, and limited by roles and scopes.")

Several = Annotated[tuple[str, ...], Parameter(negative="", show_default=False)]

_PATH = "/v1/keys"


@keys.command(sort_key=1)
async def create(
    name: str,
    /,
    *,
    role: Several = (),
    scope: Several = (),
    user: str | None = None,
    expires: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Make a key, and print its token. It is shown this once.

    Args:
        name: What it is for.
        role: product, user, observer, approver, admin, or one of your own. May be repeated.
        scope: A scope beside those of its roles, such as a tool's. May be repeated.
        user: The key acts for this user alone.
        expires: How long it lasts, such as 12h or 90d. Otherwise, until it is revoked.
    """
    wanted = {"name": name, "roles": role, "scopes": scope, "user": user}
    body = wanted | {"expires_in": _seconds(expires)}
    async with common.connect() as client:
        made = await client.request("POST", _PATH, CreatedKey, body=body)
    _hand_over(common, made, made.token, f"Made {made.id}. Its token is not shown again.")


@keys.command(name="list", sort_key=2)
async def list_keys(*, revoked: Flag = False, common: Common = DEFAULTS) -> None:
    """List the keys, newest first.

    Args:
        revoked: Include those that were revoked.
    """
    async with common.connect() as client:
        found = await _every_key(client, revoked)
    common.show({"keys": found}, lambda _: _key_table(found))


@keys.command(sort_key=3)
async def revoke(id: str, /, *, common: Common = DEFAULTS) -> None:
    """End a key and the tokens that it minted. Their runs make no further write.

    Args:
        id: The key's id, as `tailrace key list` shows it.
    """
    if not KEY_ID.fullmatch(id):  # Not quoted, as it may be the token.
        raise RequestError("That is not a key's id, which is key_ and 16 hex digits.")
    async with common.connect() as client:
        key = await client.request("DELETE", f"{_PATH}/{id}", Key)
    common.show(key, lambda _: one_line(f"Revoked {key.id} ({key.name})."))


async def token(
    user: str,
    /,
    *,
    role: Several = (),
    scope: Several = (),
    agent: Several = (),
    expires: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Mint a short-lived token for one user, and print it.

    Args:
        user: The user whose runs it reaches.
        role: A role to give it. With no role and no scope, it gets the role user.
        scope: A scope to give it. May be repeated.
        agent: It may start only this agent. May be repeated.
        expires: How long it lasts, such as 90s or 1h. Otherwise, 15m.
    """
    seconds = _seconds(expires)
    async with common.connect() as client:
        made = await client.mint_token(
            user, roles=role, scopes=scope, agents=agent or None, expires_in=seconds
        )
    _hand_over(common, made, made.token, f"It expires at {made.expires_at:%F %T} UTC.")


def _hand_over(common: Common, made: object, secret: str, note: str) -> None:
    """Only the secret goes to stdout, so that a script can capture it."""
    if common.json:
        print_json(made)
    else:
        out.out(secret)
        err.print(note, soft_wrap=True)


def _seconds(duration: str | None) -> int | None:
    return None if duration is None else seconds_in(duration, "--expires")


async def _every_key(client: Client, revoked: bool) -> list[Key]:
    found: list[Key] = []
    after = None
    while True:
        query = {"revoked": str(revoked).lower(), "limit": "1000", "after": after}
        page = await client.request("GET", _PATH, KeyList, query=query)
        found += page.keys
        if (after := page.next) is None:
            return found


def _key_table(found: list[Key]) -> RenderableType:
    rows = (
        (key.id, key.name, _state(key), key.user or "", " ".join(key.roles), " ".join(key.scopes))
        for key in found
    )
    return table(("Key", "Name", "State", "User", "Roles", "Scopes"), rows, empty="No keys.")


def _state(key: Key) -> str:
    if key.revoked_at is not None:
        return "revoked"
    if key.expires_at is None:
        return "active"
    return "expired" if key.expires_at <= datetime.now(UTC) else f"until {key.expires_at:%F %R}"
