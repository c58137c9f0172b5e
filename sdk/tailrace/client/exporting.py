"""Fetching a run's recording."""

from typing import TYPE_CHECKING

from tailrace.client.transport import Patience

if TYPE_CHECKING:
    from tailrace.client.client import Client
    from tailrace.replay import Recording


async def export(self: "Client", run_id: str) -> "Recording":
    """The run as it is now, with all the runs below it: what `tailrace.replay` takes."""
    from tailrace.client.client import _path
    from tailrace.replay import Recording

    data = await self._transport.fetch(
        "GET",
        _path(run_id, "export"),
        query=None,
        body=None,
        content_type="",
        patience=Patience(self.retry_for),
        repeatable=True,
    )
    return Recording.parse(data, f"The recording of {run_id}")
