"""A real `tailrace dev` in a scratch folder, with the reference agent and a budget."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tailrace.config import Settings
from tailrace.config_loader import load_settings
from tailrace_cli.dev.command import DEV_READY
from tailrace_cli.dev.process import Process
from tailrace_cli.services import READY

ROOT = Path(__file__).parents[1]
TAILRACE = Path(sys.executable).with_name("tailrace")

_CONFIG = """
app = "{app}"

[models.smart]
api = "openai-chat"
model = "{model}"
base_url = "{model_url}"
max_output_tokens = 1024
price = {{ input = "3.00", output = "15.00" }}
"""
_TENANT = """
[tenants.{name}]
budget = {{ usd = "1000000", per = "month" }}
"""


@dataclass
class Stack:
    pid: int
    folder: Path
    gateway: str
    tenants: dict[str, dict[str, str]]
    ready_after: float
    """Seconds from its launch."""

    def settings(self, service: str = "gateway") -> Settings:
        return load_settings(self.folder / "tailrace.toml").for_service(service)

    def process(self, name: str) -> psutil.Process:
        """nats, postgres, services, memory or runner-default."""
        pids = json.loads((self.folder / ".tailrace/pids.json").read_text())
        return psutil.Process(pids[name]["pid"])


@contextmanager
def dev_stack(
    model_url: str,
    model: str,
    nats_server: str | None,
    tenants: Sequence[str] = ("acme",),
    app: str = "bench.workload",
    variables: Mapping[str, str] = {},
    more_config: str = "",
) -> Iterator[Stack]:
    """`more_config` goes on from the table of the model."""
    with TemporaryDirectory(prefix="tailrace-bench-") as scratch:
        folder = Path(scratch)
        write_config(folder, model_url, model, tenants, app, more_config)
        with dev_in(folder, nats_server, variables) as stack:
            yield stack


def write_config(
    folder: Path,
    model_url: str,
    model: str,
    tenants: Sequence[str] = ("acme",),
    app: str = "bench.workload",
    more_config: str = "",
) -> Path:
    config = _CONFIG.format(app=app, model=model, model_url=model_url) + more_config
    config += "".join(_TENANT.format(name=name) for name in tenants)
    (path := folder / "tailrace.toml").write_text(config)
    return path


@contextmanager
def dev_in(
    folder: Path,
    nats_server: str | None,
    variables: Mapping[str, str] = {},
    without: Sequence[str] = (),
) -> Iterator[Stack]:
    env = _environment(variables)
    if nats_server:
        env["TAILRACE_NATS_SERVER"] = nats_server
    began = time.perf_counter()
    command = [TAILRACE, "dev", *(f"--without={service}" for service in without)]
    dev = Process("tailrace dev", command, log=folder / "dev.log", cwd=folder, env=env)
    try:
        dev.wait_for(DEV_READY)
        ready_after = time.perf_counter() - began
        _wait_for_memory(folder / ".tailrace/logs/memory.log")
        connection = json.loads((folder / ".tailrace/connection.json").read_text())
        yield Stack(dev.pid, folder, connection["gateway"], connection["tenants"], ready_after)
    except BaseException:
        print(dev.output(), file=sys.stderr)
        raise
    finally:
        dev.stop()


@contextmanager
def served(folder: Path, service: str, variables: Mapping[str, str] = {}) -> Iterator[int]:
    """One more replica, beside the `tailrace dev` in that folder. Yields its process's id."""
    command, log = [TAILRACE, "serve", service], folder / f"{service}.log"
    replica = Process(service, command, log=log, cwd=folder, env=_environment(variables))
    try:
        replica.wait_for(READY)
        yield replica.pid
    finally:
        replica.stop()


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    untraced = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    return untraced | {"PYTHONPATH": str(ROOT), **variables}


def newest_debian_nats() -> str | None:
    fetched = subprocess.run(
        [ROOT / "scripts/debian-nats", "sid"], stdout=subprocess.PIPE, text=True
    )
    if fetched.returncode:
        print("No current nats-server could be fetched: name one (see --help).", file=sys.stderr)
        return None
    return fetched.stdout.strip()


def version_of(nats_server: str | Path) -> str:
    return subprocess.check_output([nats_server, "-v"], text=True).split()[-1].lstrip("v")


def _wait_for_memory(log: Path) -> None:
    """`tailrace dev` does not, and the CPU of its start would be counted against the first runs."""
    deadline = time.monotonic() + 120
    while not (log.exists() and READY in log.read_text()):
        if time.monotonic() > deadline:
            raise TimeoutError("The memory service did not start.")
        time.sleep(0.05)
