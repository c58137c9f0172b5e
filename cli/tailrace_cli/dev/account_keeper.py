"""Keeping a nats-server's accounts in step with the tenants that the API changes."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from tailrace.bus import Bus
from tailrace.bus.control import tenant_records
from tailrace.config import Settings
from tailrace_schemas.tenants import TenantRecord

type Passwords = Mapping[str, str]
type Remember = Callable[[Sequence[TenantRecord]], None]

_BETWEEN_RELOADS = 0.25


def passwords_with(configured: Passwords, records: Iterable[TenantRecord]) -> Passwords:
    """A tenant that is not active has no account, which also ends its connections."""
    passwords = dict(configured)
    for record in records:
        if record.state != "active":
            passwords.pop(record.name, None)
        elif record.nats_password and (record.source == "api" or record.name in configured):
            passwords[record.name] = record.nats_password
    return passwords


async def reload_fully(reload: Callable[[], None]) -> None:
    """A new account's imports work only after a second reload."""
    reload()
    await asyncio.sleep(_BETWEEN_RELOADS)
    reload()


async def keep_accounts(
    settings: Settings,
    configured: Passwords,
    write: Callable[[Passwords], bool],
    reload: Callable[[], None],
    on_current: Callable[[], None] = lambda: None,
    remember: Remember = lambda _: None,
) -> NoReturn:
    """`write` puts the accounts in the server's configuration, and says whether that changed it."""
    bus = Bus(settings, "accounts")
    try:
        await bus.open()
        async with tenant_records(bus).mirroring() as records:
            while True:
                revision = records.revision
                remember(records.items)
                if write(passwords_with(configured, records.items)):
                    await reload_fully(reload)
                on_current()
                await records.moves_from(revision)
    finally:
        await bus.close()


@contextmanager
def keeping_accounts(
    settings: Settings,
    configured: Passwords,
    write: Callable[[Passwords], bool],
    reload: Callable[[], None],
    remember: Remember = lambda _: None,
) -> Iterator[threading.Event]:
    """The same, from a thread. The event is set once the accounts have first been made current."""
    loop, current = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(
        keep_accounts(settings, configured, write, reload, current.set, remember)
    )

    def run() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run, name="accounts", daemon=True)
    thread.start()
    try:
        yield current
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
