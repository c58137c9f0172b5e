"""The durable queue of outgoing HTTP requests. Any gateway adds to it; the leader's courier sends.

A request is sent at least once: a receiver that answered too late sees it again, unless the request
says where to look for it first.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from yarl import URL

from tailrace.errors import Conflict, NotFound, RequestError
from tailrace.postgres import Pool, reachable, rows_in
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.listing import After, Conditions, Limit
from tailrace_schemas import names
from tailrace_schemas.deliveries import Delivery, DeliveryList, DeliveryStatus, Resent
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.task import Label

CHANNEL = "tailrace_deliveries"
MAX_BODY_BYTES = 8 << 20

# Nothing is added for someone who is being erased, nor for a run that has been.
_ADD = """
INSERT INTO deliveries
    (tenant, id, kind, user_id, run, lane, series, destination, request, next_at)
SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10
WHERE NOT EXISTS (
    SELECT FROM erasures WHERE tenant = $1::text AND user_id IN ('', $4::text)
    AND finished_at IS NULL
) AND NOT EXISTS (SELECT FROM tombstones WHERE run = $5::text)
ON CONFLICT DO NOTHING RETURNING true
"""
_SHOWN = "id, kind, run, destination, status, attempts, error, created_at, next_at, finished_at"
_RESEND = """
UPDATE deliveries SET status = 'pending', attempts = 0, in_doubt = false,
    next_at = $2, finished_at = NULL
WHERE tenant = $1 AND status = 'failed'
"""


class SecretHeader(Struct, frozen=True):
    """A header whose value is one of the tenant's secrets, which is read at each attempt."""

    name: str
    secret: str
    prefix: str = ""


class Outgoing(Struct, frozen=True, omit_defaults=True):
    url: str
    body: bytes
    headers: Mapping[str, str] = {}
    """Stored as they are until the request is delivered, and never shown."""
    method: str = "POST"
    secret_header: SecretHeader | None = None
    endpoint: str | None = None
    """One of `[webhooks.endpoints]`. Each attempt goes to its URL of the moment, signed."""
    receiver: Literal["webhook", "github", "slack", "plane"] = "webhook"
    """Whose rules say what an answer means."""
    listed_at: str | None = None
    """For a receiver that would post a repeat: where a GET shows the delivery's id once it has."""


class DeliveryFilter(Struct, forbid_unknown_fields=True):
    status: DeliveryStatus = "failed"
    run: Annotated[Label | None, Meta(description="Only those about this run.")] = None
    limit: Limit = 50
    after: After = None


def delivery_id(*origin: str) -> str:
    """The id of the delivery with this origin, so that a repeat finds the first."""
    return f"msg_{names.digest(*origin)}"


class Deliveries:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def enqueue(
        self,
        tenant: str,
        id: str,
        request: Outgoing,
        *,
        kind: str,
        user: str | None,
        run: str | None,
        series: str | None = None,
    ) -> bool:
        """Durable on return. False if the id is taken, or its user or run is erased.

        `id` comes from `delivery_id`. Deliveries to one URL that share a `series` are sent in the
        order of their adding, each once the one before is delivered or has failed for good.
        """
        if len(request.body) > MAX_BODY_BYTES:
            message = f"A delivery is larger than the limit of {MAX_BODY_BYTES} bytes."
            raise RequestError(message, code=ErrorCode.TOO_LARGE)
        lane = names.digest(request.endpoint or request.url.partition("?")[0])
        with reachable():
            added = await self._pool.fetchval(
                _ADD,
                *(tenant, id, kind, user or "", run, lane, series and names.digest(series)),
                request.endpoint or _host_of(request.url),
                msgspec.msgpack.encode(request),
                SYSTEM_CLOCK.now(),
            )
        return bool(added)

    async def page(self, tenant: str, wanted: DeliveryFilter) -> DeliveryList:
        """Newest first."""
        where = Conditions(tenant=tenant, status=wanted.status, run=wanted.run)
        if wanted.after is not None:
            if not (wanted.after.isascii() and wanted.after.isdigit() and len(wanted.after) < 19):
                raise RequestError("`after` is not the `next` of a page of deliveries.")
            where.require("number < {}", int(wanted.after))
        with reachable():
            rows = await self._pool.fetch(
                f"SELECT number, {_SHOWN} FROM deliveries WHERE {' AND '.join(where.clauses)}"
                f" ORDER BY number DESC LIMIT {wanted.limit + 1}",
                *where.values,
            )
        shown = rows[: wanted.limit]
        beyond = str(shown[-1]["number"]) if len(rows) > len(shown) else None
        return DeliveryList([Delivery(*row[1:]) for row in shown], beyond)

    async def resend(self, tenant: str, id: str) -> Delivery:
        """Begin a failed delivery's attempts anew, under the same id."""
        if id.isprintable():  # Postgres refuses a NUL.
            with reachable():
                again = f"{_RESEND} AND id = $3 RETURNING {_SHOWN}"
                if row := await self._pool.fetchrow(again, tenant, SYSTEM_CLOCK.now(), id):
                    return Delivery(*row)
                look = "SELECT status FROM deliveries WHERE tenant = $1 AND id = $2"
                if status := await self._pool.fetchval(look, tenant, id):
                    raise Conflict(f"Only a failed delivery can be resent, and {id} is {status}.")
        raise NotFound(f"There is no delivery {id[:80]!r}.")

    async def resend_failed(self, tenant: str) -> Resent:
        with reachable():
            done = await self._pool.execute(_RESEND, tenant, SYSTEM_CLOCK.now())
        return Resent(rows_in(done))

    async def erase(self, tenant: str, user: str | None) -> int:
        theirs = "DELETE FROM deliveries WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
        return rows_in(await self._pool.execute(theirs, tenant, user))

    async def erase_runs(self, tenant: str, runs: list[str]) -> int:
        theirs = "DELETE FROM deliveries WHERE tenant = $1 AND run = ANY ($2)"
        return rows_in(await self._pool.execute(theirs, tenant, runs))


def _host_of(url: str) -> str:
    try:
        return URL(url).raw_host or ""
    except ValueError:  # Its first attempt fails, and says why.
        return ""
