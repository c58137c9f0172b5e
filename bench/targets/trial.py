"""What every group of rows is given, and what it gives back."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import asyncpg
import uvloop

from bench import doors, peers
from bench.measure import Figures, measure
from bench.stack import Stack, dev_stack
from tailrace.bus import Bus
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import journal_ends

APP = "bench.targets.agents"
# Or a long run would be shortened to fit, and no longer be the workload.
ROOMY = "capabilities = { context_window = 10_000_000 }\n"
_PATIENCE_SECONDS = 600


@dataclass
class Row:
    name: str
    figure: str
    target: str = ""
    is_met: bool | None = None


@dataclass
class Trial:
    scripts: Path
    model_url: str
    nats_server: str | None
    scale: float
    soak_seconds: float

    def sized(self, full: int, least: int = 2) -> int:
        return max(least, round(full * self.scale))

    def stack(
        self, model: str, tenants: Sequence[str] = ("acme",), more_config: str = ""
    ) -> AbstractContextManager[Stack]:
        return dev_stack(
            self.model_url,
            model,
            self.nats_server,
            tenants,
            app=APP,
            more_config=ROOMY + more_config,
        )

    def peers(self, names: Sequence[str], **load: int) -> list[Figures]:
        peers.install_peers()
        return [peers.measure_peer(self.scripts, name, self.model_url, **load) for name in names]

    def over_nats(self, *, steps: int, **load: int) -> Figures:
        async def through(stack: Stack) -> Figures:
            async with doors.over_nats(stack, "reference") as run:
                return await measure(run, f"done after {steps}", servers=[stack.pid], **load)

        with self.stack(f"steps-{steps}") as stack:
            return in_time(through(stack))


def in_time[T](work: Awaitable[T]) -> T:
    """A run that never ends must fail its group, and leave the others their turn."""
    return uvloop.run(asyncio.wait_for(work, _PATIENCE_SECONDS))


async def until[T](look: Callable[[], Awaitable[T | None]]) -> T:
    while not (found := await look()):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return found


async def caught_up(stack: Stack, bus: Bus) -> None:
    """Return once the gateway and the ledger have read all that is in the journal now."""
    ends = await journal_ends(bus)

    async def wait_for(service: str) -> None:
        async def is_there() -> bool:
            rows = await db.fetch(f"SELECT partition, position FROM {service}.cursors")
            return await has_read(bus, dict(rows), ends)

        db = await asyncpg.connect(stack.settings(service).postgres_url.get_secret_value())
        try:
            await until(is_there)
        finally:
            await db.close()

    await asyncio.gather(wait_for("gateway"), wait_for("ledger"))
