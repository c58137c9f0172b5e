"""The configuration of a nats-server that keeps tenants and pools apart.

Each is an account, because subject permissions alone do not isolate: a client can make the server
write anywhere in its own account by naming a reply subject.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.config import StorageConfig, runner_of
from tailrace_cli.dev import nats_rights
from tailrace_cli.services import WITH_SCHEMAS

CORE = "CORE"
"""The services' account. Tenants' names are lower case, so none can take it, nor a service's."""

_POOL = "POOL_"
DEFAULT_PARTITIONS: int = StorageConfig.model_fields["partitions"].default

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
    partitions: int = DEFAULT_PARTITIONS,
    cluster: Cluster | None = None,
) -> Config:
    """The configuration, to be written as JSON. `passwords` has one for each of `users`."""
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
        "accounts": accounts(passwords, partitions),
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


def written(config: Config) -> str:
    """In the server's own syntax, in which a password may be a variable."""
    text = "".join(f"{key}: {json.dumps(value, indent=2)}\n" for key, value in config.items())
    return re.sub(r'"(\$NATS_PASSWORD_\w+)"', r"\1", text)  # Only then is a variable expanded.


def user_of(service: str) -> str:
    pool = service.removeprefix(runner_of(""))
    return service.upper() if pool == service else _POOL + pool


def services_with(pools: Iterable[str]) -> list[str]:
    return [*WITH_SCHEMAS, *map(runner_of, pools)]


def users(pools: Iterable[str], tenants: Collection[str]) -> list[str]:
    return [*map(user_of, services_with(pools)), *tenants]


def accounts(passwords: Mapping[str, str], partitions: int) -> Config:
    logins = {user: {"user": user, "password": password} for user, password in passwords.items()}
    services: list[Config] = []
    for service in WITH_SCHEMAS:
        services.append(logins.pop(user_of(service)))
        if service != "gateway":
            services[-1]["permissions"] = nats_rights.service_rights(service, partitions)
    others: Config = {}
    exports: dict[str, Config] = {}
    for name, login in sorted(logins.items()):
        account: Config = {"users": [login], "imports": []}
        others[name] = account
        if name.startswith(_POOL):
            shared = nats_rights.shared_with_pool(name.removeprefix(_POOL))
        else:
            shared = nats_rights.shared_with_tenant(name)
            account["mappings"] = nats_rights.renamed_for_tenant(name)
        for each in shared:
            export = exports.setdefault(each.subject, {each.kind: each.subject, "accounts": []})
            export["accounts"].append(name)
            if each.is_pull:
                export["response_type"] = "stream"
            renamed = {"to": each.local_name} if each.local_name else {}
            source = {"account": CORE, "subject": each.subject}
            account["imports"].append({each.kind: source, **renamed})
    core = {"jetstream": "enabled", "users": services, "exports": list(exports.values())}
    return {CORE: core, **others}
