"""A private nats-server."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tailrace.errors import ConfigError
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.nats_config import DEFAULT_PARTITIONS, Cluster, accounts, nats_config, user_of
from tailrace_cli.dev.ports import LOOPBACK
from tailrace_cli.dev.process import Process
from tailrace_cli.dev.server import Server

# Debian's is off an ordinary user's PATH.
_USUAL_PLACES = ("/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin")
_OLDEST = (2, 9)


class NatsServer(Server):
    ready_line = "Server is ready"

    def __init__(
        self,
        folder: Path,
        *,
        port: int,
        passwords: Mapping[str, str],
        partitions: int = DEFAULT_PARTITIONS,
        cluster: Cluster | None = None,
        log: Path | None = None,
    ) -> None:
        """`passwords` has one for each user: see `nats_config.users`."""
        super().__init__(folder, port, log)
        self.binary = find_nats_server()
        self.version = _version(self.binary)
        self.config = nats_config(
            version=self.version,
            listen=f"{LOOPBACK}:{port}",
            store_dir=".",
            passwords=passwords,
            partitions=partitions,
            cluster=cluster,
        )
        self.passwords = passwords
        self._partitions = partitions
        self._file = self.folder / "nats.json"

    @property
    def url(self) -> str:
        """The gateway's, which may do anything in the services' account."""
        return self.service_url("gateway")

    def service_url(self, service: str) -> str:
        return self.tenant_url(user_of(service))

    def tenant_url(self, tenant: str) -> str:
        return f"nats://{tenant}:{self.passwords[tenant]}@{LOOPBACK}:{self.port}"

    def set_passwords(self, passwords: Mapping[str, str]) -> bool:
        """Whether that changes any account. It takes effect at a reload or a restart."""
        if passwords == self.passwords:
            return False
        self.passwords = passwords
        self.config["accounts"] = accounts(passwords, self._partitions)
        self._write_config()
        return True

    def reload(self) -> None:
        self.process.signal(signal.SIGHUP)

    def _write_config(self) -> None:
        write_private(self._file, json.dumps(self.config, indent=2))

    def launch(self) -> Process:
        self._write_config()
        self.process = Process(
            "nats",
            [self.binary, "--config", self._file],
            log=self.log,
            stop_signal=signal.SIGINT,
            orphan_signal=signal.SIGINT,
            cwd=self.folder,
        )
        return self.process


def find_nats_server() -> Path:
    if named := os.environ.get("TAILRACE_NATS_SERVER"):
        found = shutil.which(named)
        problem = f"TAILRACE_NATS_SERVER is {named!r}, which is not a program. Correct or unset it."
    else:
        found = shutil.which("nats-server", path=":".join([*os.get_exec_path(), *_USUAL_PLACES]))
        problem = (
            "nats-server is not installed. Run `sudo apt-get install nats-server` or "
            "`brew install nats-server`, or name a binary in TAILRACE_NATS_SERVER."
        )
    if not found:
        raise ConfigError(problem)
    return Path(found).absolute()


@cache
def _version(binary: Path) -> tuple[int, ...]:
    said = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"nats-server: v(\d+)\.(\d+)\.(\d+)", said)
    version = tuple(map(int, match.groups())) if match else ()
    if version < _OLDEST:
        raise ConfigError(
            f"{binary} is not nats-server 2.9 or later. Name one in TAILRACE_NATS_SERVER."
        )
    return version
