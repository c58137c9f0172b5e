import os

import hypothesis
import pytest

pytest_plugins = ["tests.support.servers", "tests.support.deployment", "tests.support.stack"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "settings(**overrides): change the `settings` fixture")


@pytest.fixture(scope="session", autouse=True)
def _no_outside_deployment():
    """No test may find a real deployment through the developer's environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("TAILRACE_") and name != "TAILRACE_NATS_SERVER":
                patch.delenv(name)
        yield
