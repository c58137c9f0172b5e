"""A real `tailrace dev` in a scratch folder, with the reference agent and a budget."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tailrace_cli.dev.command import DEV_READY
from tailrace_cli.dev.process import Process
from tailrace_cli.services import READY

ROOT = Path(__file__).parents[1]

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


@contextmanager
def dev_stack(
    model_url: str,
    model: str,
    nats_server: str | None,
    tenants: Sequence[str] = ("acme",),
    app: str = "bench.workload",
    variables: Mapping[str, str] = {},
) -> Iterator[Stack]:
    with TemporaryDirectory(prefix="tailrace-bench-") as scratch:
        folder = Path(scratch)
        config = _CONFIG.format(app=app, model=model, model_url=model_url)
        config += "".join(_TENANT.format(name=name) for name in tenants)
        (folder / "tailrace.toml").write_text(config)
        env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        env |= {"PYTHONPATH": str(ROOT), **variables}
        if nats_server:
            env["TAILRACE_NATS_SERVER"] = nats_server
        command = [Path(sys.executable).with_name("tailrace"), "dev"]
        dev = Process("tailrace dev", command, log=folder / "dev.log", cwd=folder, env=env)
        try:
            dev.wait_for(DEV_READY)
            _wait_for_memory(folder / ".tailrace/logs/memory.log")
            connection = json.loads((folder / ".tailrace/connection.json").read_text())
            yield Stack(dev.pid, folder, connection["gateway"], connection["tenants"])
        except BaseException:
            print(dev.output(), file=sys.stderr)
            raise
        finally:
            dev.stop()


def _wait_for_memory(log: Path) -> None:
    """`tailrace dev` does not, and the CPU of its start would be counted against the first runs."""
    deadline = time.monotonic() + 120
    while not (log.exists() and READY in log.read_text()):
        if time.monotonic() > deadline:
            raise TimeoutError("The memory service did not start.")
        time.sleep(0.05)
