import pytest

from bench.fairness import report

CALM = [100.0] * 20


def test_the_benchmark_fails_only_above_twice_the_calm_latency():
    report({"no backlog": (CALM, 0), "once queued": ([200.0] * 20, 9)})
    with pytest.raises(SystemExit, match=r"More than 2x .*: once queued"):
        report({"no backlog": (CALM, 0), "once queued": ([*CALM, 201.0, 201.0, 201.0], 9)})
