"""`tailrace dev`."""

import asyncio
import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

from cyclopts import Parameter
from pydantic import SecretStr

from tailrace.client import Client
from tailrace.config import Settings, runner_of
from tailrace.config_loader import configured_settings, load_settings
from tailrace.errors import ConfigError, TailraceError
from tailrace.project import FILE_NAME, find_config
from tailrace_cli.commands.console import link_for
from tailrace_cli.dev.account_keeper import Passwords, keeping_accounts, passwords_with
from tailrace_cli.dev.edits import watching_edits
from tailrace_cli.dev.nats_config import services_with
from tailrace_cli.dev.nats_server import NatsServer
from tailrace_cli.dev.pids import end_leftovers
from tailrace_cli.dev.ports import LOOPBACK
from tailrace_cli.dev.postgres_roles import create_roles, url_as
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_cli.dev.process import Process
from tailrace_cli.dev.state import Identity, State, write_json
from tailrace_cli.dev.supervisor import Interrupted, Job, Supervisor, say
from tailrace_cli.services import READY, Service
from tailrace_schemas import names

DEV_READY = "Tailrace is ready"

_EXIT_SECONDS = 10
_ACCOUNTS_SECONDS = 10
_NOT_FOR_RUNNERS = re.compile(r"TAILRACE_(TOKEN|OPERATOR_TOKEN|TENANTS__.+__TOKEN|SERVICES.*)")


def dev(
    *,
    without: Annotated[tuple[Service, ...], Parameter(negative="", show_default=False)] = (),
    reload: bool = True,
) -> None:
    """Run the whole stack in this folder, with a private NATS and Postgres, until Ctrl-C.

    Data and credentials are kept in .tailrace/ and outlive restarts.

    Args:
        without: A service to leave out, so that you can run it with `tailrace serve`. Repeatable.
        reload: Replace the runners when the project's code, prompts or configuration change.
    """
    config = find_config()
    if config is None:
        raise ConfigError(
            f"There is no {FILE_NAME} in {Path.cwd()} or above it. `tailrace init` makes a project."
        )
    configured = configured_settings(config)
    _require_runnable(config, configured, without)
    state = State(config.parent)
    with state.held():
        end_leftovers(state.pids)
        identity = state.identity(configured.all_pools, configured.tenants)
        nats, postgres = prepare_servers(state, identity, configured)
        settings = load_settings(config)
        reloads = reload and "runner" not in without
        with (
            Supervisor(state.pids) as supervisor,
            watching_edits(config, supervisor.reload) if reloads else nullcontext(),
        ):
            try:
                supervisor.start(
                    [
                        Job(name, server.launch, server.ready_line, is_server=True)
                        for name, server in (("nats", nats), ("postgres", postgres))
                    ]
                )
                pgvector = settings.memory.vector_store == "pgvector"
                asyncio.run(create_roles(postgres.url, identity.role_passwords, pgvector=pgvector))
                for stage in _service_stages(config, state, settings, without):
                    supervisor.start(stage)
                with _keeping_accounts(state, identity, settings, nats) as current:
                    if "gateway" not in without:
                        current.wait(_ACCOUNTS_SECONDS)
                    _announce(state, settings, nats, without)
                    supervisor.watch()
            except Interrupted:
                state.connection.unlink(missing_ok=True)
                say("Stopping. Press Ctrl-C again to skip waiting for steps in flight.")


def _require_runnable(config: Path, settings: Settings, without: Sequence[Service]) -> None:
    if not settings.tenants:
        raise ConfigError(
            f"{config}: there are no tenants, so nobody could send a task. "
            "Add a line such as [tenants.acme]."
        )
    if not settings.all_pools and "runner" not in without:
        raise ConfigError(
            f'{config}: app is missing. Name the module that holds the agents: app = "agents".'
        )
    for key in ("nats_url", "postgres_url", "services"):
        if getattr(settings, key):
            raise ConfigError(
                f"`tailrace dev` runs its own servers, but {key} is set, by TAILRACE_{key.upper()} "
                f"or in {config}. Unset it, or use `tailrace serve` with that server."
            )
    if settings.gateway.port == 0:
        raise ConfigError(f"{config}: gateway.port is 0. Remove it, and a free port is chosen.")


def prepare_servers(
    state: State, identity: Identity, configured: Settings
) -> tuple[NatsServer, PostgresServer]:
    """Describe the servers, and record them where `load_settings` finds them."""
    nats = NatsServer(
        state.folder / "nats",
        port=identity.ports["nats"],
        passwords=passwords_with(identity.nats_passwords, identity.tenant_records),
        partitions=configured.storage.partitions,
        log=state.new_log("nats"),
    )
    postgres = PostgresServer(
        state.folder / "postgres",
        port=identity.ports["postgres"],
        password=identity.postgres_password,
        log=state.new_log("postgres"),
    )
    services = {
        name: {"nats_url": nats.service_url(name)} for name in services_with(configured.all_pools)
    }
    for name, password in identity.role_passwords.items():
        services[name]["postgres_url"] = url_as(name, password, postgres.url)
    recorded = {
        "nats_url": nats.url,
        "postgres_url": postgres.url,
        "services": services,
        "operator_token": identity.operator_token,
        "gateway": {"port": identity.ports["gateway"]},
        "tenants": {name: {"token": token} for name, token in identity.tokens.items()},
    }
    write_json(state.settings, recorded)
    return nats, postgres


def _service_stages(
    config: Path, state: State, settings: Settings, without: Sequence[Service]
) -> list[list[Job]]:
    def job(name: str, *arguments: str, ready_line: str | None = READY) -> Job:
        env = {**os.environ, "TAILRACE_CONFIG": str(config)}
        if "--pool" in arguments:
            env = {key: value for key, value in env.items() if not _NOT_FOR_RUNNERS.fullmatch(key)}
        if "gateway" in without:
            ready_line = ""  # It may be waiting for the gateway that is yet to be started.
        launch = partial(
            Process,
            name,
            # -P, or a file in the project named like a library would replace it in every service.
            [sys.executable, "-P", "-u", "-m", "tailrace_cli", *arguments],
            log=state.new_log(name),
            cwd=config.parent,
            env=env,
        )
        seconds = settings.runner.drain + _EXIT_SECONDS
        return Job(name, launch, ready_line, seconds, reloads="runner" in arguments)

    apart = (*without, "runner", "memory")
    shared = [service for service in get_args(Service) if service not in apart]
    jobs = [job("services", "serve", *shared)] if shared else []
    for pool in settings.all_pools:
        if "runner" not in without:
            jobs.append(job(runner_of(pool), "serve", "runner", "--pool", pool))
        elif "gateway" not in without:
            jobs.append(job(f"register-{pool}", "register", "--pool", pool, ready_line=None))
    # Memory has a process of its own, so that embedding stalls nothing. It starts last and is not
    # waited for, since the gateway holds an early request until it answers.
    return [jobs, [] if "memory" in without else [job("memory", "serve", "memory", ready_line="")]]


def _keeping_accounts(
    state: State, identity: Identity, settings: Settings, nats: NatsServer
) -> AbstractContextManager[threading.Event]:
    def write(passwords: Passwords) -> bool:
        changed = nats.set_passwords(passwords)
        if changed and state.connection.exists():
            _write_connection(state, settings, nats)
        return changed

    remember = partial(state.remember, identity)
    return keeping_accounts(settings, identity.nats_passwords, write, nats.reload, remember)


def _write_connection(state: State, settings: Settings, nats: NatsServer) -> None:
    """A tenant that the API made has no token here: its first key was shown when it was added."""
    tokens = {name: _revealed(tenant.token) for name, tenant in settings.tenants.items()}
    connection = {
        "gateway": _gateway_url(settings),
        "operator_token": _revealed(settings.operator_token),
        "tenants": {
            name: {"token": tokens.get(name), "nats_url": nats.tenant_url(name)}
            for name in filter(names.TENANT.fullmatch, nats.passwords)
        },
    }
    write_json(state.connection, connection)


def _announce(
    state: State, settings: Settings, nats: NatsServer, without: Sequence[Service]
) -> None:
    gateway = _gateway_url(settings)
    _write_connection(state, settings, nats)
    link = None if "gateway" in without else asyncio.run(_console_link(settings))
    say(
        f"{DEV_READY}{', without: ' + ', '.join(without) if without else ''}. Ctrl-C stops it.\n"
        f"  Gateway      {gateway}\n"
        f"  Console      {link or 'run `tailrace console` for a link'}\n"
        f"  Tenants      {', '.join(settings.tenants)}\n"
        f"  Credentials  {state.connection}"
    )


async def _console_link(settings: Settings) -> str | None:
    """The operator's. `gateway.url` may name a proxy that is not up, which must not stop this."""
    try:
        token = _revealed(settings.operator_token)
        async with Client(_gateway_url(settings), token, retry_for=0) as client:
            return client.url + (await link_for(client)).path
    except TailraceError:
        return None


def _gateway_url(settings: Settings) -> str:
    gateway = settings.gateway
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)
    return gateway.url or f"http://{f'[{host}]' if ':' in host else host}:{gateway.port}"


def _revealed(secret: SecretStr | None) -> str:
    assert secret is not None  # The dev folder supplies whatever the user does not.
    return secret.get_secret_value()
