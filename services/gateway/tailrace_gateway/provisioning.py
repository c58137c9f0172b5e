"""Adding, disabling and removing tenants while the services run."""

import asyncio
import secrets
import ssl
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import nats
from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.connection import Refused
from tailrace.config.tls import tls_context
from tailrace.errors import Conflict, RequestError
from tailrace.postgres import Pool, reachable
from tailrace_gateway.identity import Caller
from tailrace_gateway.keys import Keys
from tailrace_gateway.roster import Roster
from tailrace_gateway.tenants import declare_tenant
from tailrace_schemas import names, subjects
from tailrace_schemas.identity import NewKey
from tailrace_schemas.scopes import ANY
from tailrace_schemas.tenants import Tenant, TenantAccess, TenantRecord, TenantState

PROBE_SECONDS = 15


class Provisioning:
    def __init__(self, bus: Bus, pool: Pool, roster: Roster, keys: Keys) -> None:
        self._bus = bus
        self._pool = pool
        self._roster = roster
        self._keys = keys

    async def add(self, name: str, operator: Caller) -> TenantAccess:
        if not names.TENANT.fullmatch(name):
            raise RequestError("A tenant's name is 1 to 48 lower-case letters, digits, - or _.")
        new = TenantRecord(name, "api", nats_password=_password())

        def with_it(records: list[TenantRecord]) -> list[TenantRecord]:
            if new in records:
                return records
            if name in self._bus.settings.tenants or any(each.name == name for each in records):
                raise Conflict(
                    f"There is, or has been, a tenant named {name}. Choose another name."
                )
            return [*records, new]

        await self._roster.records.refresh()
        with_it(self._roster.records.items)
        await declare_tenant(self._bus, name)  # Before any gateway can take a task for it.
        await self._roster.records.change(with_it)
        first = NewKey("first", scopes=(ANY,))
        key = await self._keys.create(replace(operator, acts_for=name), first)
        return await self._access(name, new.nats_password, key.token)

    async def rotate(self, name: str) -> TenantAccess:
        password = _password()
        await self._change(await self._named(name), nats_password=password)
        return await self._access(name, password)

    async def set_state(self, name: str, state: TenantState) -> Tenant:
        tenant = await self._named(name)
        await self._change(tenant, state=state)
        return structs.replace(tenant, state=state)

    async def remove(self, name: str) -> None:
        """Its name stays taken, or a new tenant would inherit its keys, runs and memory."""
        tenant = await self._named(name)
        if tenant.source == "file":
            raise Conflict(f"{name} is in the configuration. Disable it, or take it out of there.")
        if tenant.state != "disabled":
            raise Conflict(f"Disable {name} first. Removing it cannot be undone.")
        unfinished = "SELECT count(*) FROM runs WHERE stage <> 'done' AND tenant = $1"
        with reachable():
            if count := await self._pool.fetchval(unfinished, name):
                raise Conflict(f"{name} has unfinished runs ({count}). Cancel them first.")
        for stream in (subjects.intake_stream(name), subjects.results_stream(name)):
            with suppress(Refused):  # An earlier try has deleted it.
                await self._bus.api(f"STREAM.DELETE.{stream}")
        await self._change(tenant, state="removed", nats_password="")

    async def _named(self, name: str) -> Tenant:
        await self._roster.records.refresh()
        return self._roster.named(name)

    async def _change(self, tenant: Tenant, **changes: str) -> None:
        def edit(records: list[TenantRecord]) -> list[TenantRecord]:
            by_name = {record.name: record for record in records}
            old = by_name.get(tenant.name, TenantRecord(tenant.name, tenant.source))
            if old.state != "removed":
                by_name[tenant.name] = structs.replace(old, **changes)
            return list(by_name.values())

        await self._roster.records.change(edit)

    async def _access(self, name: str, password: str, token: str | None = None) -> TenantAccess:
        assert self._bus.settings.nats_url is not None
        servers = map(urlsplit, self._bus.settings.nats_url.get_secret_value().split(","))
        urls = [f"{s.scheme}://{name}:{password}@{s.netloc.rpartition('@')[2]}" for s in servers]
        tls = tls_context(self._bus.settings.tls.nats)
        probes = (_comes_to_answer(url, tls) for url in urls)
        ready = name in self._roster and all(await asyncio.gather(*probes))
        return TenantAccess(name, ",".join(urls), ready, token)


def _password() -> str:
    return secrets.token_hex(24)


async def _comes_to_answer(url: str, tls: ssl.SSLContext | None) -> bool:
    """A server takes a new account at one reload, and connects its imports at the next."""
    with suppress(TimeoutError):
        async with asyncio.timeout(PROBE_SECONDS):
            while not await _answers(url, tls):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            return True
    return False


async def _answers(url: str, tls: ssl.SSLContext | None) -> bool:
    async def ignore(_: Exception) -> None:
        pass

    try:
        client = await nats.connect(url, tls=tls, allow_reconnect=False, error_cb=ignore)
        try:
            return b'"streams"' in (await client.request("$JS.API.STREAM.NAMES", timeout=1)).data
        finally:
            await client.close()
    except (nats.errors.Error, OSError):
        return False
