"""The peers and the stand-in model: scripts from outside this project, in their own environment."""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.measure import Figures
from bench.stack import ROOT
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_cli.dev.process import Process

DURABLE_PEERS = ("dbos_loop", "langgraph_postgres")
DEFAULT_SCRIPTS = ROOT.parent / "shared/bench"

_ENVIRONMENT = ROOT / ".cache/peers"
_PACKAGES = (
    "aiohttp uvloop msgspec psutil openai[aiohttp] dbos langchain langchain-openai "
    "langgraph-checkpoint-postgres psycopg[binary,pool]"
)
"""Unpinned, so that the comparison is with what a user would install today."""


@contextmanager
def model_server(scripts: Path) -> Iterator[str]:
    if not (scripts / "model_server.py").exists():
        sys.exit(f"{scripts} has no model_server.py. Name the peers' folder with --scripts.")
    port = free_port()
    with TemporaryDirectory() as scratch:
        command = [sys.executable, scripts / "model_server.py", str(port)]
        server = Process("the model server", command, log=Path(scratch, "log"))
        try:
            while not _listens(port):
                if server.exit_code is not None:
                    sys.exit(server.output())
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.stop()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def install_peers() -> None:
    uv = ROOT / "scripts/uv"
    if not _ENVIRONMENT.exists():
        print(f"Installing the peers in {_ENVIRONMENT.relative_to(ROOT)}", file=sys.stderr)
        subprocess.run([uv, "venv", "-q", "-p", sys.executable, _ENVIRONMENT], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", _ENVIRONMENT, *_PACKAGES.split()], check=True)
    listed = subprocess.check_output([uv, "pip", "freeze", "-q", "-p", _ENVIRONMENT], text=True)
    named = re.findall(r"^(?:dbos|langgraph|openai)==.*", listed, re.MULTILINE)
    print(f"The peers: {', '.join(named)}", file=sys.stderr)


def measure_peer(
    scripts: Path, peer: str, model_url: str, *, steps: int, runs: int, concurrency: int
) -> Figures:
    """On a Postgres of its own, set up just as the one that `tailrace dev` starts."""
    with (
        TemporaryDirectory() as scratch,
        PostgresServer(Path(scratch), port=free_port(), password="bench") as postgres,
    ):
        options = {
            "model-url": model_url,
            "postgres": postgres.url,
            "pids": postgres.process.pid,
            "steps": steps,
            "runs": runs,
            "concurrency": concurrency,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [_ENVIRONMENT / "bin/python", scripts.resolve() / "peers.py", peer, *flags]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=scratch).stdout
    found = json.loads(printed.splitlines()[-1])
    return Figures(found["runs_per_s"], found["cpu_ms_per_run"], found["p50_ms"])
