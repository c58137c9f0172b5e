import gc
import os
import sys

import hypothesis
import pytest

from tailrace_cli.dev import ports

pytest_plugins = [
    "tests.support.servers",
    "tests.support.deployment",
    "tests.support.stack",
    "tests.support.replaying",
    "tests.support.virtual_time",
]

# A worker holds every library that any test imports, which a full collection has to walk.
gc.set_threshold(50_000, 20, 20)
# Or every worker of every run rewrites the assertions of every test file.
sys.dont_write_bytecode = False
# Hundreds of short-lived processes are started: spare Go's its collections, and numpy its threads.
os.environ.setdefault("GOGC", "400")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Each worker has ports of its own, since a test may pick one well before it listens there.
    # The first five's lie below those that `tailrace dev` picks; browsers refuse 10080.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 7000 + 1600 * worker
    ports.CANDIDATES = [port for port in range(first, first + 1600) if port != 10080]
    config.addinivalue_line("markers", "settings(**overrides): change the `settings` fixture")
    config.addinivalue_line("markers", "unmigrated: its `stack` begins with an empty database")


def pytest_collection_modifyitems(items):
    """The dearest files first, so that the workers end together, on tests that take no time."""
    cost = {}
    for item in items:
        cost[item.path] = max(cost.get(item.path, 0), _cost_of(item))
    items.sort(key=lambda item: -cost[item.path])


def pytest_sessionfinish():
    gc.freeze()  # Or the exit spends seconds on collecting.


def _cost_of(item):
    uses = {*item.fixturenames, *vars(item.module)}
    if uses & {"Deployment", "deployment", "stack_with"}:
        return 2
    return int(bool(uses & {"subprocess", "nats_server", "postgres_server", "hypothesis", "given"}))


@pytest.fixture(scope="session", autouse=True)
def _no_strangers_plugins():
    """The pytest of a project that a test has made would load these, which takes seconds."""
    plugins = "anyio", "huggingface_hub", "hypothesispytest", "langsmith_plugin", "xdist"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in plugins))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_outside_deployment():
    """No test may find a real deployment through the developer's environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TAILRACE_", "OTEL_")) and name != "TAILRACE_NATS_SERVER":
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _strays_go_soon():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tailrace_gateway.strays._REST_SECONDS", 0.5)
        yield
