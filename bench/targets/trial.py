"""What every group of rows is given, and what it gives back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import uvloop

from bench import doors, peers
from bench.measure import Figures, measure
from bench.stack import Stack, dev_stack

# Or a long run would be shortened to fit, and no longer be the workload.
ROOMY = "capabilities = { context_window = 10_000_000 }\n"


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
            app="bench.targets.agents",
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
            return uvloop.run(through(stack))
