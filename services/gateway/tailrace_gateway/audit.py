"""The audit log. An act is recorded before it is done, and its outcome after."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct, structs

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored
from tailrace.errors import TailraceError, Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background
from tailrace_gateway.identity import OPERATOR, Caller
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.identity import AuditEntry, AuditLog
from tailrace_schemas.task import Label

log = logging.getLogger("tailrace.gateway")

OK = "ok"

_UNKNOWN = "unknown"
_PATIENCE_SECONDS = 3.0
_FLUSH_SECONDS = 30.0
_MOST_SET_ASIDE = 200  # They share one NATS message.

_APPEND = """
WITH given AS (
    SELECT * FROM json_to_recordset($1::text::json) AS given (
        id text, time timestamptz, tenant text, principal text, person text, act text,
        details text, outcome text, times bigint
    )
), begun AS (
    INSERT INTO audit SELECT id, time, tenant, principal, person, act, details, times FROM given
    ON CONFLICT DO NOTHING
)
INSERT INTO audit_outcomes SELECT id, outcome, details FROM given WHERE outcome <> 'unknown'
ON CONFLICT DO NOTHING
"""


class AuditPage(Struct, forbid_unknown_fields=True):
    principal: Label | None = None
    act: Annotated[Label | None, Meta(description="Only acts that hold this text.")] = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[Label | None, Meta(description="`next` of the page before.")] = None


def outcome_of(error: Exception) -> str:
    return error.info.code if isinstance(error, TailraceError | Invalid) else ErrorCode.INTERNAL


class Audit:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._pool = pool
        self._set_aside = Mirrored(bus, "audit", AuditEntry)
        self._counts: Counter[tuple[str | None, str, str, str]] = Counter()
        self._unwritten: list[AuditEntry] = []
        self._flushing = asyncio.Lock()

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        async with background(self._keep_flushing()):
            yield
        with suppress(Unavailable):
            await self._flush_own()

    @asynccontextmanager
    async def recording(
        self, caller: Caller, act: str, details: dict[str, Any], *, urgent: bool = False
    ) -> AsyncIterator[None]:
        """The body runs only once its record is durable. It may add to `details`.

        While Postgres is away an `urgent` act is recorded in NATS, and copied later.
        """
        entry = _entry(caller.acts_for, caller.principal, caller.person, act, details)
        write = self._append
        try:
            await write([entry])
        except Unavailable as error:
            if not urgent:
                raise Unavailable(f"Nothing was done, as it cannot be audited. {error}") from None
            write = self._put_aside
            await write([entry])

        async def end(outcome: str) -> None:
            ended = structs.replace(entry, outcome=outcome)
            try:
                await write([ended])
            except Unavailable:  # The act is done, and its caller must hear so.
                self._unwritten.append(ended)

        try:
            yield
        except Exception as error:
            await end(outcome_of(error))
            raise
        await end(OK)

    async def record(
        self, caller: Caller, act: str, details: dict[str, Any], outcome: str = OK
    ) -> None:
        """For an act whose outcome is already known."""
        entry = _entry(caller.acts_for, caller.principal, caller.person, act, details)
        await self._append([structs.replace(entry, outcome=outcome)])

    def count(self, caller: Caller, act: str, outcome: str) -> None:
        """For what is too frequent to list. `act` must be one of few, as each has a counter."""
        self._counts[caller.acts_for, caller.principal, act, outcome] += 1

    async def page(self, reader: Caller, wanted: AuditPage) -> AuditLog:
        await self.flush()
        given = {
            "tenant = {}": reader.acts_for,
            "principal = {}": wanted.principal,
            "strpos(act, {}) > 0": wanted.act,
            "id < {}": wanted.after,
        }
        filters = {test: value for test, value in given.items() if value is not None}
        conditions = [test.format(f"${n}") for n, test in enumerate(filters, 1)]
        with reachable():
            rows = await self._pool.fetch(
                "SELECT id, time, tenant, principal, person, act, times,"
                " coalesce(ended.details, audit.details) AS details,"
                f" coalesce(outcome, '{_UNKNOWN}') AS outcome"
                " FROM audit LEFT JOIN audit_outcomes ended USING (id)"
                f" WHERE {' AND '.join(conditions) or 'true'}"
                f" ORDER BY id DESC LIMIT {wanted.limit + 1}",
                *filters.values(),
            )
        entries = []
        for row in rows[: wanted.limit]:
            # They may quote what a tenant cannot otherwise read, such as the operator's policy.
            is_hidden = row["principal"] == OPERATOR and not reader.is_operator
            details = {} if is_hidden else msgspec.json.decode(row["details"])
            entries.append(AuditEntry(**{**dict(row), "details": details}))
        return AuditLog(entries, entries[-1].id if len(rows) > wanted.limit else None)

    async def _append(self, entries: Sequence[AuditEntry]) -> None:
        """Safe to repeat. An entry that has an outcome completes its earlier self."""
        # Details go as text, since Postgres reads no JSON string that holds a NUL.
        rows = [
            structs.asdict(entry) | {"details": msgspec.json.encode(entry.details).decode()}
            for entry in entries
        ]
        with reachable():
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._pool.execute(_APPEND, msgspec.json.encode(rows).decode())

    async def _put_aside(self, entries: Sequence[AuditEntry]) -> None:
        def with_these(held: list[AuditEntry]) -> list[AuditEntry]:
            by_id = {entry.id: entry for entry in [*held, *entries]}
            # Tenants' cancels, which their journals record too, push out no stop switch.
            kept_last = sorted(by_id.values(), key=lambda entry: entry.principal == OPERATOR)
            return kept_last[-_MOST_SET_ASIDE:]

        for entry in entries:
            log.warning("Audited in NATS, for now: %s", msgspec.json.encode(entry).decode())
        await self._set_aside.change(with_these)

    async def _keep_flushing(self) -> NoReturn:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with suppress(Unavailable):
                await self.flush()

    async def flush(self) -> None:
        await self._flush_own()
        with suppress(Unavailable):  # The log can be read without NATS.
            await self._set_aside.refresh()
            if copied := self._set_aside.items:
                await self._append(copied)
                await self._set_aside.change(lambda held: [e for e in held if e not in copied])

    async def _flush_own(self) -> None:
        async with self._flushing:
            await self._write_unwritten()  # First, so that in an outage only the counts grow.
            counts, self._counts = self._counts, Counter()
            self._unwritten += [
                structs.replace(_entry(tenant, principal, None, act, {}), outcome=outcome, times=n)
                for (tenant, principal, act, outcome), n in counts.items()
            ]
            await self._write_unwritten()

    async def _write_unwritten(self) -> None:
        if entries := list(self._unwritten):
            await self._append(entries)
            del self._unwritten[: len(entries)]


def _entry(
    tenant: str | None, principal: str, person: str | None, act: str, details: dict[str, Any]
) -> AuditEntry:
    in_order = f"{time.time_ns():016x}{secrets.token_hex(4)}"
    return AuditEntry(in_order, SYSTEM_CLOCK.now(), tenant, principal, person, act, details)
