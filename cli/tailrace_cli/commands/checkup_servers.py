"""The checks of `tailrace doctor` that ask a running deployment. None changes anything."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import asyncpg
import msgspec
import nats
from nats.aio.client import Client as Nats

from tailrace.client import Client
from tailrace.config import Settings
from tailrace.config.tls import tls_context
from tailrace.errors import AccessDenied, ConfigError, Unavailable
from tailrace_cli.commands.checkup import Checkup
from tailrace_cli.commands.shared import Common
from tailrace_schemas import subjects
from tailrace_schemas.api import SwitchList
from tailrace_schemas.identity import Identity

_SECONDS = 5
_LOOKS = 10
_PROBES = {"guardrail": "/v1/guard/policy", "ledger": "/v1/budgets", "memory": "/v1/collections"}


async def check_postgres(checkup: Checkup, url: str) -> None:
    try:
        db = await asyncpg.connect(url, timeout=_SECONDS)
    except (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
        checkup.note("Postgres", "failed", f"Cannot connect by postgres_url: {_cause(error)}")
    else:
        checkup.note("Postgres", "ok", f"Version {db.get_server_version().major}.")
        await db.close()


async def check_nats(checkup: Checkup, settings: Settings, url: str) -> None:
    causes: list[Exception] = []

    async def keep(error: Exception) -> None:
        causes.append(error)

    try:
        client = await nats.connect(
            url.split(","),
            tls=tls_context(settings.tls.nats),
            error_cb=keep,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
        )
    except (OSError, ConfigError, nats.errors.Error) as error:
        cause = _cause([*causes, error][0])
        checkup.note("NATS", "failed", f"Cannot connect by nats_url: {cause}")
        return
    try:
        version = client.connected_server_version
        checkup.note("NATS", "ok", f"Version {version.major}.{version.minor}.{version.patch}.")
        for pool in settings.all_pools:
            with checkup.trying(check := f"runners of {pool}"):
                await _check_runners(checkup, check, client, pool)
    finally:
        await client.close()


async def _check_runners(checkup: Checkup, check: str, client: Nats, pool: str) -> None:
    """A runner with a free slot always has a pull waiting, but for a moment between two."""
    for _ in range(_LOOKS):
        try:
            queue = await client.jsm(timeout=_SECONDS).consumer_info(
                subjects.work_stream(pool), pool
            )
        except nats.errors.Error:
            raise Unavailable(
                "The pool has no queue. Start a gateway that knows it, and check that nats_url "
                "is the gateway's."
            ) from None
        load = f"Runs in hand: {queue.num_ack_pending}. Waiting: {queue.num_pending}."
        if queue.num_waiting:
            checkup.note(check, "ok", f"Taking work. {load}")
            return
        await asyncio.sleep(0.05)
    if queue.num_ack_pending:
        checkup.note(check, "warning", f"None is taking work: they are full, or have died. {load}")
    else:
        fix = f"Start one: tailrace serve runner --pool {pool}"
        checkup.note(check, "failed", f"None is taking work. {load} {fix}")


async def check_gateway(checkup: Checkup, common: Common) -> None:
    with checkup.trying("gateway"):
        async with common.connect() as client:
            client.retry_for = 0
            me = await _in_time(client.request("GET", "/v1/whoami", Identity))
            checkup.note("gateway", "ok", f"It takes the token, as {me.principal} in {me.tenant}.")
            await asyncio.gather(*(_check_service(checkup, client, name) for name in _PROBES))
            with suppress(AccessDenied):
                await _check_versions(checkup, client)
        with suppress(AccessDenied, ConfigError):  # Only the operator may see these.
            async with common.connect_as_operator() as operator:
                for each in (await operator.request("GET", "/v1/switches", SwitchList)).switches:
                    whose = f"{each.agent or 'every agent'} of {each.tenant or 'every tenant'}"
                    checkup.note("stop switch", "warning", f"On for {whose}. {each.reason}".strip())


async def _check_service(checkup: Checkup, client: Client, name: str) -> None:
    try:
        await _in_time(client.request("GET", _PROBES[name], msgspec.Raw))
    except AccessDenied as refusal:
        checkup.note(name, "skipped", refusal.message)
    except Unavailable as error:
        checkup.note(name, "failed", f"{error.message} Start it: tailrace serve {name}")
    else:
        checkup.note(name, "ok", "It answers through the gateway.")


async def _check_versions(checkup: Checkup, client: Client) -> None:
    registered = await client.agents()
    if not registered:
        checkup.note("registration", "warning", "The tenant can use no agent. Start a runner.")
    for spec in registered:
        if (here := checkup.versions.get(spec.name, spec.version)) != spec.version:
            stale = f"{spec.name} is deployed at version {spec.version}; the code here is {here}."
            checkup.note("registration", "warning", stale)


async def _in_time[Answer](asking: Awaitable[Answer]) -> Answer:
    try:
        return await asyncio.wait_for(asking, 2 * _SECONDS)
    except TimeoutError:
        raise Unavailable(f"No answer came in {2 * _SECONDS} s.") from None


def _cause(error: Exception) -> str:
    # A mistake in a URL is quoted with the URL's parts, one of which is a password.
    return "it is malformed" if isinstance(error, ValueError) else str(error) or "no answer came"
