"""`tailrace serve` and `tailrace register`: the services, as processes."""

import asyncio
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from importlib import import_module
from typing import Annotated, Literal, get_args

import msgspec
import uvloop
from cyclopts import Parameter

from tailrace import telemetry
from tailrace.bus import Bus, connect_pool, connect_service
from tailrace.config import Settings, runner_of
from tailrace.config_loader import load_settings
from tailrace.errors import ConfigError
from tailrace.logs import LogFormat, announce, set_up_logging
from tailrace.project import project_root
from tailrace.secret_store import hide_configured
from tailrace.telemetry.health import Health, needing
from tailrace.telemetry.operations import operations_port
from tailrace_cli.services import READY, Service
from tailrace_schemas.catalogue import AgentSpec

type Running = Callable[[Settings, Bus], AbstractAsyncContextManager[object]]

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_OPEN_FILES = 65_536


def serve(
    services: Annotated[list[Service], Parameter(name="SERVICE")],
    /,
    *,
    pool: str | None = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Parameter(env_var="TAILRACE_LOG_LEVEL")
    ] = "info",
    log_format: Annotated[LogFormat, Parameter(env_var="TAILRACE_LOG_FORMAT")] = "text",
    ops_host: str = "127.0.0.1",
    ops_port: int = 0,
) -> None:
    """Run one or more services in this process, until SIGTERM or Ctrl-C drains them.

    Args:
        services: The services to run.
        pool: The runner's pool; needed when there are several.
        log_level: The least severe messages to log.
        log_format: With json, each line is an object that names its run, tenant and trace.
        ops_host: The address for /metrics, /healthz and /readyz. Keep tenants away from it.
        ops_port: Their port. With 0 a free one is chosen, and logged.
    """
    # Until all is ready, not through the event loop: importing the agents may be blocking it.
    # Nor by an exception, which a finalizer or a module being imported would swallow.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    set_up_logging(log_level, log_format)
    settings = load_settings()
    hide_configured(settings)
    if pool is not None and "runner" not in services:
        raise ConfigError("--pool is for the runner. Remove it, or add `runner` to the services.")
    pool = _enter_pool(settings, pool) if "runner" in services else None
    chosen: dict[str, Running] = {
        name: import_module(f"tailrace_{name}.server").running
        for name in get_args(Service)
        if name in services
    }
    allow_many_connections()
    telemetry.start("runner" if "runner" in chosen else next(iter(chosen)))
    uvloop.run(_serve(settings, chosen, pool, (ops_host, ops_port)))


def register(
    *,
    pool: str | None = None,
    tenant: str | None = None,
    json: Annotated[bool, Parameter(negative="", show_default=False)] = False,
) -> None:
    """Publish the agents' schemas, so that their tasks are accepted while no runner is up.

    Args:
        pool: The pool whose agents to publish; needed when there are several.
        tenant: A tenant that must be able to use the pool. It may stand in for --pool.
        json: Print JSON.
    """
    settings = load_settings()
    name = _enter_pool(settings, pool if tenant is None else _pool_for(settings, tenant, pool))
    agents = uvloop.run(_register(settings, name))
    if json:
        print(msgspec.json.encode({"pool": name, "agents": agents}).decode())
    else:
        for agent in agents:
            print(f"Registered {agent.name}, version {agent.version}, in pool {name}.")


def _pool_for(settings: Settings, tenant: str, pool: str | None) -> str | None:
    """The pool that was named, or else the tenant's only one."""
    if tenant not in settings.tenants:
        known = ", ".join(settings.tenants) or "none"
        raise ConfigError(f"There is no tenant {tenant!r}. The tenants are: {known}.")
    meant = {name: each for name, each in settings.all_pools.items() if pool in (None, name)}
    usable = [
        name for name, each in meant.items() if each.tenants is None or tenant in each.tenants
    ]
    if meant and not usable:
        raise ConfigError(f"Add {tenant} to the tenants of a pool: {', '.join(meant)}.")
    return usable[0] if len(usable) == 1 else pool


async def _register(settings: Settings, pool: str) -> list[AgentSpec]:
    publish = import_module("tailrace_runner.server").register
    async with _connected(settings, "runner", pool) as bus:
        return list(await publish(bus.settings, bus))


def _connected(
    settings: Settings, service: str, pool: str | None
) -> AbstractAsyncContextManager[Bus]:
    if service != "runner":
        return connect_service(settings.for_service(service), service)
    assert pool is not None
    return connect_pool(settings.for_service(runner_of(pool)), pool)


def _enter_pool(settings: Settings, name: str | None) -> str:
    """Choose the pool, and let its module be imported."""
    pools = list(settings.all_pools)
    if not pools:
        raise ConfigError(
            'No agents are configured. Set app = "MODULE" in tailrace.toml, or run `tailrace init`.'
        )
    if name is None and len(pools) == 1:
        name = pools[0]
    if name is None or name not in pools:
        problem = "There are several pools" if name is None else f"There is no pool {name!r}"
        raise ConfigError(f"{problem}. Give --pool one of: {', '.join(pools)}.")
    sys.path.insert(0, str(project_root()))
    return name


async def _serve(
    settings: Settings, services: dict[str, Running], pool: str | None, ops: tuple[str, int]
) -> None:
    async with AsyncExitStack() as stack:
        health = Health(settings.runner.frozen_after)
        announce(f"Metrics and health: {stack.enter_context(operations_port(*ops, health))}")
        buses = {
            name: await stack.enter_async_context(_connected(settings, name, pool))
            # The gateway's first, since the others wait for its streams.
            for name in sorted(services, key=lambda name: name != "gateway")
        }
        for name, running in services.items():
            stack.enter_context(needing("NATS", buses[name].flush))
            await stack.enter_async_context(running(buses[name].settings, buses[name]))
        stop = asyncio.Event()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        gc.freeze()  # What start-up built lives for ever.
        health.phase = "serving"
        announce(f"{READY} {', '.join(services)}")
        await stop.wait()
        health.phase = "draining"
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Another Ctrl-C skips the drain.


def allow_many_connections() -> None:
    """Every waiting client and every model call holds a socket; the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
