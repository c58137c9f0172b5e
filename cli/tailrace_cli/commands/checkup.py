"""What `tailrace doctor` finds, and the checks that need no server."""

import sys
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tailrace.config import ModelConfig, Settings
from tailrace.errors import TailraceError
from tailrace.hosting import hosting
from tailrace.logs import redacted
from tailrace.residents import Residents
from tailrace.secret_store import read_secret
from tailrace_cli.dev.nats_server import find_nats_server
from tailrace_cli.dev.postgres_server import find_postgres

type Verdict = Literal["ok", "warning", "failed", "skipped"]


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str


@dataclass
class Checkup:
    findings: list[Finding] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    """Of the agents in the project's code."""

    def note(self, check: str, verdict: Verdict, detail: str) -> None:
        self.findings.append(Finding(check, verdict, redacted(detail)))

    @contextmanager
    def trying(self, check: str) -> Iterator[None]:
        """A failure is noted, and the other checks go on."""
        try:
            yield
        except TailraceError as error:
            self.note(check, "failed", error.message)


def check_programs(checkup: Checkup) -> None:
    """Those that `tailrace dev` runs."""
    for check, find in (("nats-server", find_nats_server), ("postgres", find_postgres)):
        with checkup.trying(check):
            checkup.note(check, "ok", f"Installed: {find()}")


async def check_project(checkup: Checkup, settings: Settings, root: Path) -> None:
    """All that a runner checks as it starts, but for lifespans, which may reach anything."""
    sys.path.insert(0, str(root))
    if not settings.all_pools:
        checkup.note("agents", "warning", 'No module is named. To host agents, set app = "agents".')
    elif not settings.tenants:
        checkup.note("tenants", "warning", "`tailrace dev` needs one, such as [tenants.acme].")
    async with aclosing(Residents()) as residents:
        with redirect_stdout(sys.stderr):  # The project's code may print as it is imported.
            for alias, config in settings.models.items():
                with checkup.trying(check := f"model {alias}"):
                    residents.model(alias, settings)
                    checkup.note(check, "ok", _described(config))
            for pool in settings.all_pools:
                _check_agents(checkup, settings, pool, residents)
    # A shared one is read as a tenant that has none of its own would read it.
    stranger = "x" * 48
    owners = {name: each.secrets for name, each in settings.tenants.items()}
    for tenant, secrets in {stranger: settings.secrets, **owners}.items():
        for name in secrets:
            with checkup.trying(check := f"secret {name} of {tenant}".replace(stranger, "all")):
                read_secret(settings, tenant, name)
                checkup.note(check, "ok", "It is set.")


def _check_agents(checkup: Checkup, settings: Settings, pool: str, residents: Residents) -> None:
    with checkup.trying(f"code of {pool}"):
        agents = import_module("tailrace_runner.app").load_agents(settings, pool)
        for name, agent in agents.items():
            with checkup.trying(check := f"agent {name}"):
                checkup.versions[name] = agent.spec_under(settings.pins).version
                alias = hosting(agent, agent.model, settings, residents).alias
                checkup.note(check, "ok", f"Version {checkup.versions[name]}, on {alias}.")


def _described(config: ModelConfig) -> str:
    if config.api == "scripted":
        return f"Scripted by {config.model}; it needs no key."
    price = config.price
    known = f"${price.input} in and ${price.output} out per million" if price else "a known price"
    return f"{config.model} by {config.api}, at {known}. No key is missing; none was tried."
