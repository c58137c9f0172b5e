import os

import hypothesis
import pytest

from tailrace_cli.dev import ports

pytest_plugins = [
    "tests.support.servers",
    "tests.support.deployment",
    "tests.support.stack",
    "tests.support.replaying",
]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Each worker has ports of its own, since a test may pick one well before it listens there.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports.CANDIDATES = range(7000 + 2000 * worker, 9000 + 2000 * worker)
    config.addinivalue_line("markers", "settings(**overrides): change the `settings` fixture")


@pytest.fixture(scope="session", autouse=True)
def _no_outside_deployment():
    """No test may find a real deployment through the developer's environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TAILRACE_", "OTEL_")) and name != "TAILRACE_NATS_SERVER":
                patch.delenv(name)
        yield
