"""A dev folder's NATS and Postgres, with no service, for a command that works on their data."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tailrace.config_loader import configured_settings
from tailrace.errors import Conflict
from tailrace_cli.dev.command import prepare_servers
from tailrace_cli.dev.pids import end_leftovers
from tailrace_cli.dev.postgres_roles import create_roles
from tailrace_cli.dev.state import State


@contextmanager
def dev_servers(config: Path | None, *, must_start: bool) -> Iterator[None]:
    """Have them running, unless the settings name other servers.

    With `must_start` they are made if need be, and a running `tailrace dev` is a conflict.
    """
    configured = configured_settings(config)
    is_dev = not (configured.nats_url or configured.postgres_url or configured.services)
    with ExitStack() as stack:
        state = State(config.parent) if config and is_dev else None
        if state and (must_start or state.settings.exists()) and _take(state, stack, must_start):
            end_leftovers(state.pids)
            identity = state.identity(configured.all_pools, configured.tenants)
            nats, postgres = prepare_servers(state, identity, configured)
            stack.enter_context(nats)
            stack.enter_context(postgres)
            asyncio.run(create_roles(postgres.url, identity.role_passwords))
        yield


def _take(state: State, stack: ExitStack, must_start: bool) -> bool:
    try:
        stack.enter_context(state.held())
    except Conflict:
        if must_start:
            raise Conflict(
                f"`tailrace dev` is running here. Stop it, and move {state.folder} away."
            ) from None
        return False
    return True
