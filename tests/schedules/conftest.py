from datetime import UTC, datetime, timedelta

import pytest

from tailrace.client import Client
from tests.identity.conftest import acme, db, operator  # noqa: F401
from tests.support.servers import TOKENS


class Clock:
    """Runs at the usual pace, from wherever it was last set."""

    _ahead = timedelta()

    def now(self):
        return datetime.now(UTC) + self._ahead

    def set(self, moment):
        self._ahead = moment - datetime.now(UTC)


@pytest.fixture
def clock(monkeypatch):
    """The clock that schedules go by. Runs keep the real one."""
    clock = Clock()
    for module in ("alarms", "scheduler", "schedules", "schedule_firing", "schedule_rights"):
        monkeypatch.setattr(f"tailrace_gateway.{module}.SYSTEM_CLOCK", clock)
    monkeypatch.setattr("tailrace_gateway.alarms.LONGEST_SLEEP", 0.02)
    return clock


@pytest.fixture
async def schedules(stack):
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client.schedules
