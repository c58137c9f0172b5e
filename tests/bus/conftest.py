import pytest

from tailrace.bus import connect
from tailrace.config import Settings
from tests.support.cluster import can_cluster, nats_nodes, settings_for


@pytest.fixture
def settings(nats_server):
    """These tests need no Postgres."""
    return Settings(nats_url=nats_server.url)


@pytest.fixture(scope="session")
def clustering(tmp_path_factory):
    if not can_cluster(tmp_path_factory.mktemp("version")):
        pytest.skip("The installed nats-server is too old for replicated streams.")


@pytest.fixture(scope="session")
def shared_node(tmp_path_factory):
    with nats_nodes(tmp_path_factory.mktemp("node"), 1) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def shared_cluster(clustering, tmp_path_factory):
    with nats_nodes(tmp_path_factory.mktemp("cluster"), 3) as nodes:
        yield nodes


@pytest.fixture
def cluster(clustering, tmp_path):
    """Three nodes that the test may kill."""
    with nats_nodes(tmp_path, 3) as nodes:
        yield nodes


@pytest.fixture(params=["memory", "node", "cluster"])
def backend(request):
    """The servers under a conformance suite; None in memory. Tests share them, so not names."""
    return None if request.param == "memory" else request.getfixturevalue(f"shared_{request.param}")


@pytest.fixture
async def backend_bus(backend):
    if backend is None:
        yield None
        return
    async with connect(settings_for(backend), "test") as bus:
        yield bus
