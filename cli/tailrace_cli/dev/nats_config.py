"""The configuration of a nats-server that keeps tenants apart.

Each tenant is an account, because subject permissions alone do not isolate: a client can make the
server write anywhere in its own account by naming a reply subject.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace_schemas import subjects

CORE = "CORE"
"""The services' account and user. Tenants' names are lower case, so none can take it."""

_CONSUMER_INFO = "_tailrace.consumer-info"
_LOOKUP = "_tailrace.lookup"

type Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Cluster:
    """One node's place in a cluster."""

    server_name: str
    listen: str
    routes: Sequence[str]
    """Every node's `listen` address."""
    password: str


def nats_config(
    *,
    version: tuple[int, ...],
    listen: str,
    store_dir: str,
    passwords: Mapping[str, str],
    cluster: Cluster | None = None,
) -> Config:
    """The configuration, to be written as JSON. `passwords` has CORE's and each tenant's."""
    jetstream: Config = {
        "store_dir": store_dir,
        # Every stream reserves its max_bytes against this, used or not, so the default (a share
        # of the free disk) would limit the number of tenants.
        "max_file_store": 1 << 50,
        "max_memory_store": 1 << 30,
    }
    if version >= (2, 10):  # Older servers refuse to start with it.
        jetstream["sync_interval"] = "always"
    config: Config = {
        "listen": listen,
        "max_payload": 4 << 20,
        "jetstream": jetstream,
        "accounts": _accounts(passwords),
    }
    if cluster:
        config["server_name"] = cluster.server_name
        config["cluster"] = {
            "name": "tailrace",
            "listen": cluster.listen,
            "authorization": {"user": "route", "password": cluster.password},
            "routes": [f"nats://route:{cluster.password}@{route}" for route in cluster.routes],
        }
    return config


def _accounts(passwords: Mapping[str, str]) -> Config:
    accounts: Config = {
        name: {"users": [{"user": name, "password": password}]}
        for name, password in passwords.items()
    }
    exports: list[Config] = []
    accounts[CORE] |= {"jetstream": "enabled", "exports": exports}
    for tenant in sorted(passwords.keys() - {CORE}):
        # The server itself answers all of $JS.API in an account without JetStream, with an error
        # that would race the real answer. Renamed on arrival, the request reaches CORE alone.
        accounts[tenant]["mappings"] = _renamed(tenant)
        imports = accounts[tenant]["imports"] = []
        for kind, subject, local_name in _shared_with(tenant):
            export: Config = {kind: subject, "accounts": [tenant]}
            if subject == _pull(tenant):
                export["response_type"] = "stream"
            exports.append(export)
            renamed = {"to": local_name} if local_name else {}
            imports.append({kind: {"account": CORE, "subject": subject}, **renamed})
    return accounts


def _renamed(tenant: str) -> dict[str, str]:
    results = subjects.results_stream(tenant)
    return {
        _info(tenant): _CONSUMER_INFO + ".{{wildcard(1)}}",
        # The gateway answers these, never JetStream: the first with the tenant's one stream, and
        # the rest with how to add a consumer.
        "$JS.API.STREAM.NAMES": f"{_LOOKUP}.NAMES",
        f"$JS.API.CONSUMER.CREATE.{results}": f"{_LOOKUP}.CREATE",
        f"$JS.API.CONSUMER.CREATE.{results}.>": f"{_LOOKUP}.CREATE.>",
        f"$JS.API.CONSUMER.DURABLE.CREATE.{results}.>": f"{_LOOKUP}.CREATE.>",
    }


def _shared_with(tenant: str) -> list[tuple[str, str, str | None]]:
    """All that a tenant can reach: its kind, its subject, and the tenant's own name for it."""
    results = subjects.results_stream(tenant)
    # Spelt out, since with ">" the newer form of ack would match other streams' older form.
    consumer_and_position = "*.*.*.*.*.*"
    return [
        ("service", subjects.intake(tenant), subjects.TASKS),
        ("stream", subjects.live(tenant, ">"), f"{subjects.TENANT_PREFIX}.>"),
        ("service", subjects.lookup(tenant, ">"), f"{_LOOKUP}.>"),
        ("service", _pull(tenant), None),
        ("service", _info(tenant), f"{_CONSUMER_INFO}.*"),
        ("service", f"$JS.ACK.{results}.{consumer_and_position}", None),
        ("service", f"$JS.ACK.*.*.{results}.{consumer_and_position}", None),
    ]


def _pull(tenant: str) -> str:
    return f"$JS.API.CONSUMER.MSG.NEXT.{subjects.results_stream(tenant)}.*"


def _info(tenant: str) -> str:
    return f"$JS.API.CONSUMER.INFO.{subjects.results_stream(tenant)}.*"
