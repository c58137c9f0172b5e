"""How often a tenant's levels are measured."""

import asyncio

import pytest

from tailrace.tasks import Spawned
from tailrace_gateway import capacity


@pytest.mark.parametrize(("limit", "measurements"), [(100_000, 3), (100, 33)])
async def test_rare_tasks_share_a_measurement_only_under_a_roomy_limit(
    monkeypatch, limit, measurements
):
    monkeypatch.setattr(capacity, "_FRESH_SECONDS", 0)
    taken = []

    async def measure():
        taken.append(0)
        return 0

    gauge = capacity._Gauge(measure, Spawned(), per_task=1)
    for _ in range(33):
        assert not await gauge.reaches(limit)
        gauge.add(1)
        await asyncio.sleep(0)
    assert len(taken) == measurements
