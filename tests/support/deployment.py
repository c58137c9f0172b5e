"""A project folder run by the real `tailrace` command, as separate processes."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil
import pytest

from tailrace_cli.dev.command import DEV_READY
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_cli.dev.process import Process
from tailrace_cli.dev.state import Identity, write_json
from tailrace_cli.services import READY

TAILRACE = Path(sys.executable).with_name("tailrace")
REPOSITORY = Path(__file__).parents[2]


class Deployment:
    """
    deployment.write(config=TOML, agents=SOURCE)
    deployment.dev(without=["runner"])
    runner = deployment.serve("runner")
    runner.kill()    # or .signal(SIGSTOP), .stop(), .output(), .exit_code
    """

    def __init__(self, folder, *, command=TAILRACE):
        self.folder = folder
        self.state = folder / ".tailrace"
        self.command = command
        # With the repository on its path, an agents module can import `tests.support`.
        self.env = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
        self.processes = []
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, config=None, **modules):
        """Write tailrace.toml, and a Python module for each other argument."""
        if config is not None:
            (self.folder / "tailrace.toml").write_text(config)
        for name, source in modules.items():
            (self.folder / f"{name}.py").write_text(source)
        return self

    def spawn(self, *arguments, env=None):
        """Start `tailrace ARGUMENTS` without waiting for it."""
        process = Process(
            f"tailrace {' '.join(arguments)}",
            [self.command, *arguments],
            log=self.folder / f"{len(self.processes)}-{arguments[0]}.log",
            cwd=self.folder,
            env=self.env | (env or {}),
        )
        self.processes.append(process)
        return process

    def dev(self, *, without=(), env=None, initdb=False):
        """Start `tailrace dev`, and return its process once it is ready.

        A first start is given a copy of an empty Postgres, unless it is to run `initdb` itself,
        and ports that no other worker can take while it is down.
        """
        if not initdb and not self.state.exists():
            folder, password = _empty_postgres()
            self.state.mkdir(mode=0o700)
            shutil.copytree(folder.name, self.state / "postgres")
            ports = {server: free_port() for server in ("nats", "postgres", "gateway")}
            identity = Identity(ports=ports, postgres_password=password)
            write_json(self.state / "identity.json", identity)
        process = self.spawn("dev", *(f"--without={service}" for service in without), env=env)
        process.wait_for(DEV_READY)
        return process

    def serve(self, *services, pool=None, env=None):
        """Start `tailrace serve`, and return its process once it is ready."""
        process = self.spawn("serve", *services, *(["--pool", pool] if pool else []), env=env)
        process.wait_for(READY)
        return process

    def cli(self, *arguments, check=True, env=None, **options):
        """Run `tailrace ARGUMENTS` to its end, and return the CompletedProcess."""
        done = subprocess.run(
            [self.command, *arguments],
            cwd=self.folder,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=90,
            **options,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    @property
    def connection(self):
        return json.loads((self.state / "connection.json").read_text())

    @property
    def gateway(self):
        return self.connection["gateway"]

    def token(self, tenant="acme"):
        return self.connection["tenants"][tenant]["token"]

    def headers(self, tenant="acme"):
        return {"Authorization": f"Bearer {self.token(tenant)}"}

    def nats_url(self, tenant="acme"):
        return self.connection["tenants"][tenant]["nats_url"]

    @property
    def pids(self):
        """Of what `tailrace dev` runs: dev, nats, postgres, services, runner-<pool>."""
        recorded = json.loads((self.state / "pids.json").read_text())
        return {name: process["pid"] for name, process in recorded.items()}

    def survivors(self):
        """Every live process that works in the folder, whoever its parent now is."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] and Path(process.info["cwd"]).is_relative_to(self.folder)
        ]

    def replay_runs(self, gateway, tokens):
        """Every run of these tenants must replay identically, if the gateway is there to ask."""
        if tokens := [token for token in tokens if _has_runs(gateway, token)]:
            done = subprocess.run(
                [sys.executable, "-m", "tests.support.replay_deployment", gateway, *tokens],
                cwd=self.folder,
                env=self.env | {"PYTHONPATH": f"{self.env['PYTHONPATH']}{os.pathsep}{REPOSITORY}"},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            print(done.stdout)

    def close(self):
        """End every process, and print its log: pytest shows that if the test failed."""
        for process in reversed(self.processes):
            process.stop(grace=10)
        for process in self.processes:
            print(f"--- {process.name} (exit code {process.exit_code})\n{process.output()}")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            is_up = any(each.exit_code is None for each in self.processes)
            if kind is None and is_up and (self.state / "connection.json").exists():
                self.replay_runs(self.gateway, map(self.token, self.connection["tenants"]))
        finally:
            self.close()


@cache
def _empty_postgres():
    """Its folder, which lasts as long as this process, and its password."""
    folder, password = TemporaryDirectory(prefix="tailrace-postgres-"), secrets.token_hex()
    with PostgresServer(Path(folder.name), port=free_port(), password=password, durable=False):
        return folder, password


def _has_runs(gateway, token):
    connection = HTTPConnection(urlsplit(gateway).netloc, timeout=5)
    try:
        connection.request("GET", "/v1/runs?limit=1", headers={"Authorization": f"Bearer {token}"})
        return bool(json.load(connection.getresponse()).get("runs"))
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path / "project") as deployment:
        yield deployment
