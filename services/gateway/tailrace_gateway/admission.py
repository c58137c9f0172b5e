"""Fair admission: each tenant has its own share of each pool, so a backlog delays no other."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tailrace.config import TenantConfig
from tailrace_gateway.index import Lane, Row

WAKES_A_ROUND = 256
"""A queue syncs its wakes one by one. Were too many sent together, the last would time out in
line and be sent again, and the line would only grow."""


@dataclass(slots=True)
class Seat:
    lane: Lane
    heard_at: float
    step_seconds: float | None = None
    """None until a runner claims the run: waiting for one is not a stall."""


class Seats:
    """The admitted runs. The leader keeps them in memory, and the index holds the same."""

    def __init__(self, tenants: Mapping[str, TenantConfig]) -> None:
        self._tenants = tenants
        self._seats: dict[str, Seat] = {}
        self._taken: Counter[Lane] = Counter()
        self.backlog: set[Lane] = set()
        """Lanes that may have ready runs in the index."""

    def room(self, lane: Lane) -> int:
        tenant = self._tenants.get(lane[0])
        return 0 if tenant is None else max(0, tenant.max_running - self._taken[lane])

    def next_round(self) -> dict[Lane, int]:
        """How many to admit now from each backlog. Every lane with room has a part."""
        room = {lane: n for lane in self.backlog if (n := self.room(lane))}
        return {lane: min(n, max(1, WAKES_A_ROUND // len(room))) for lane, n in room.items()}

    def take(self, run: str, lane: Lane, now: float) -> Seat:
        if run not in self._seats:
            self._seats[run] = Seat(lane, now)
            self._taken[lane] += 1
        return self._seats[run]

    def leave(self, run: str) -> None:
        if seat := self._seats.pop(run, None):
            self._taken[seat.lane] -= 1

    def heard_from(self, run: str, now: float) -> None:
        if seat := self._seats.get(run):
            seat.heard_at = now

    def agree_with(self, rows: Iterable[Row], now: float) -> None:
        for row in rows:
            lane = row.tenant, row.pool
            if row.stage == "ready":
                self.leave(row.id)
                self.backlog.add(lane)
            elif row.stage == "admitted":
                claimed = row.status == "running"
                self.take(row.id, lane, now).step_seconds = row.step_seconds if claimed else None

    def stalled(self, now: float, grace: float) -> list[tuple[str, str]]:
        """Tenant and id of each claimed run that has been silent for longer than a step takes."""
        return [
            (seat.lane[0], run)
            for run, seat in self._seats.items()
            if seat.step_seconds is not None and now - seat.heard_at > seat.step_seconds + grace
        ]
