"""`ListTasks`. The index chooses the runs, and each is then read as `GetTask` would read it."""

from datetime import UTC

from a2a.types import a2a_pb2 as wire

from tailrace.errors import RequestError
from tailrace.postgres import reachable
from tailrace_gateway.listing import Conditions, page_of, shelves_of
from tailrace_gateway.routing import Call
from tailrace_schemas.task import is_label

_PAGE, _LARGEST_PAGE = 50, 100
_MOST_COUNTED = 10_000

_ASKS = """(stage = 'asking' OR stage = 'children' AND EXISTS (
    SELECT FROM runs below WHERE below.stage = 'asking' AND below.root = runs.id
))"""
_OPEN = "stage NOT IN ('undelivered', 'done')"
_STATES = {
    wire.TASK_STATE_UNSPECIFIED: "true",
    wire.TASK_STATE_SUBMITTED: f"{_OPEN} AND step_seconds IS NULL",  # Never claimed.
    wire.TASK_STATE_WORKING: f"{_OPEN} AND step_seconds IS NOT NULL AND NOT {_ASKS}",
    wire.TASK_STATE_INPUT_REQUIRED: _ASKS,
    wire.TASK_STATE_COMPLETED: "status = 'completed'",
    wire.TASK_STATE_FAILED: "status = 'failed'",
    wire.TASK_STATE_CANCELED: "status = 'cancelled'",
}


async def runs_for(
    call: Call, agent: str, wanted: wire.ListTasksRequest
) -> tuple[list[str], wire.ListTasksResponse]:
    """A page's runs, and the answer that their tasks go in."""
    call.caller.require("runs:read")
    if not 0 < (size := wanted.page_size or _PAGE) <= _LARGEST_PAGE:
        raise RequestError(f"pageSize is 1 to {_LARGEST_PAGE}.")
    if not all(map(is_label, filter(None, [agent, wanted.context_id, wanted.page_token]))):
        raise RequestError("A contextId or a pageToken is up to 256 characters of plain text.")
    where = Conditions()
    where.require_key(call.tenant, agent, call.caller.user)
    where.require(f"parent IS NULL AND {_STATES.get(wanted.status, 'false')}")
    if wanted.context_id:
        where.require("coalesce(session, id) = {}", wanted.context_id)
    if wanted.HasField("status_timestamp_after"):
        since = wanted.status_timestamp_after.ToDatetime(UTC)
        where.require("(finished_at IS NULL OR finished_at >= {})", since)
    pool = call.gateway.pool
    some = f"SELECT FROM runs WHERE {' AND '.join(where.clauses)} LIMIT {_MOST_COUNTED}"
    with reachable():
        total = await pool.fetchval(f"SELECT count(*) FROM ({some}) AS counted", *where.values)
        after, shelves = wanted.page_token or None, shelves_of(None, children=False)
        rows, more = await page_of(pool, "id, accepted_at", where, size, after, shelves=shelves)
    answer = wire.ListTasksResponse(page_size=size, next_page_token=more or "", total_size=total)
    return [row["id"] for row in rows], answer


def fits(task: wire.Task, wanted: wire.ListTasksRequest) -> bool:
    """The index may be behind, and it does not know when an open task last changed."""
    since = wanted.status_timestamp_after.ToNanoseconds()
    is_recent = task.status.timestamp.ToNanoseconds() >= since
    return is_recent and wanted.status in (wire.TASK_STATE_UNSPECIFIED, task.status.state)
