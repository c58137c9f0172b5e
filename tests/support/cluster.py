"""Three nats-server nodes, as one cluster."""

import subprocess
from contextlib import ExitStack, contextmanager

from tailrace.config import Settings
from tailrace.errors import Unavailable
from tailrace_cli.dev.nats_config import Cluster
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tests.support.deployment import REPOSITORY
from tests.support.servers import new_nats_server

FIRST_FENCING_CLUSTER = (2, 10, 23)
_JOINED = "metadata leader"


def can_cluster(folder):
    """Whether the installed server is new enough for replicated streams."""
    return new_nats_server(folder / "unused").version >= FIRST_FENCING_CLUSTER


def use_debian_nats(monkeypatch, suite):
    fetch = [REPOSITORY / "scripts/debian-nats", suite]
    monkeypatch.setenv("TAILRACE_NATS_SERVER", subprocess.check_output(fetch, text=True).strip())


@contextmanager
def nats_nodes(folder, count, *, joined=True):
    """Each node by its name; if `joined`, once all know the cluster's leader."""
    addresses = {f"n{number}": f"{LOOPBACK}:{free_port()}" for number in range(1, count + 1)}
    with ExitStack() as stack:
        nodes = {}
        for name, address in addresses.items():
            place = Cluster(name, address, list(addresses.values()), "route-password")
            server = new_nats_server(folder / name, cluster=place if count > 1 else None)
            nodes[name] = stack.enter_context(server)
        if count > 1 and joined:
            for node in nodes.values():
                _see_that_it_joins(node)
        yield nodes


def _see_that_it_joins(node):
    try:
        node.process.wait_for(_JOINED, timeout=20)
    except Unavailable:
        # When 2.10 nodes start together, one now and then has its routes and never joins.
        node.stop()
        node.start()
        node.process.wait_for(_JOINED)


def settings_for(nodes, **storage):
    urls = ",".join(node.url for node in nodes.values())
    return Settings(nats_url=urls, storage={"replicas": len(nodes), **storage})
