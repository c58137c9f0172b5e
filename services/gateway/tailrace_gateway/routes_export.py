"""HTTP: a run's recording."""

from collections import deque

from starlette.responses import Response

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import RequestError
from tailrace.ports import Entry
from tailrace.replay.recording import MAX_RECORDING_BYTES, RECORDING_TYPE, encode_lines, offspring
from tailrace_gateway.reasoning import published
from tailrace_gateway.routing import Call, Route
from tailrace_gateway.watching import read_run
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import RunAccepted


async def export(call: Call) -> Response:
    """A run and all the runs below it, as JSON lines that `tailrace replay` takes."""
    journal = JetStreamJournal(call.gateway.bus)
    waiting = deque([await read_run(journal, call.tenant, call.path("id"))])
    counts: dict[str, int] = {}
    lines: list[bytes] = []
    size = 0
    while waiting:
        events = [event for entry in waiting.popleft() for event in entry.events]
        run, own = events[0].run, [published(event) for event in events]
        counts[run], size = len(own), size + sum(map(len, own)) + len(own)
        lines += own
        if size > MAX_RECORDING_BYTES:
            message = f"The recording is over the limit of {MAX_RECORDING_BYTES >> 20} MiB."
            raise RequestError(f"{message} Export its child runs apart.", code=ErrorCode.TOO_LARGE)
        for child in filter(names.RUN.fullmatch, dict.fromkeys(offspring(events))):
            entries = await journal.read(call.tenant, child)
            if child not in counts and _parent_in(entries) == run:
                waiting.append(entries)
    headers = {"Cache-Control": "no-store"}
    return Response(encode_lines(counts, lines), headers=headers, media_type=RECORDING_TYPE)


def _parent_in(entries: list[Entry]) -> str | None:
    """By the gateway's own word, since a runner can name any run as its child."""
    first = entries[0].events[0].data if entries else None
    return first.parent if isinstance(first, RunAccepted) else None


ROUTES = [Route("GET", "/v1/runs/{id}/export", export, scope="runs:read", users=True)]
