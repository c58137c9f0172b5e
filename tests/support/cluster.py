"""Three nats-server nodes, as one cluster."""

from contextlib import ExitStack, contextmanager

from tailrace.config import Settings
from tailrace_cli.dev.nats_config import Cluster
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tests.support.servers import new_nats_server

FIRST_FENCING_CLUSTER = (2, 10, 23)


def can_cluster(folder):
    """Whether the installed server is new enough for replicated streams."""
    return new_nats_server(folder / "unused").version >= FIRST_FENCING_CLUSTER


@contextmanager
def nats_nodes(folder, count):
    """Each node by its name, once it takes connections. The cluster may have no leader yet."""
    addresses = {f"n{number}": f"{LOOPBACK}:{free_port()}" for number in range(1, count + 1)}
    with ExitStack() as stack:
        nodes = {}
        for name, address in addresses.items():
            place = Cluster(name, address, list(addresses.values()), "route-password")
            server = new_nats_server(folder / name, cluster=place if count > 1 else None)
            nodes[name] = stack.enter_context(server)
        yield nodes


def settings_for(nodes, **storage):
    urls = ",".join(node.url for node in nodes.values())
    return Settings(nats_url=urls, storage={"replicas": len(nodes), **storage})
