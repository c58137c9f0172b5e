"""A private Postgres."""

import os
import pwd
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tailrace.errors import ConfigError
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.ports import LOOPBACK
from tailrace_cli.dev.process import Process
from tailrace_cli.dev.server import Server

_ROLE = "tailrace"
_USUAL_PLACES = (
    "usr/lib/postgresql/{major}/bin",
    "opt/homebrew/opt/postgresql@{major}/bin",
    "usr/local/opt/postgresql@{major}/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql@{major}/bin",
)


class PostgresServer(Server):
    ready_line = "database system is ready to accept connections"

    def __init__(
        self,
        folder: Path,
        *,
        port: int,
        password: str,
        durable: bool = True,
        log: Path | None = None,
    ) -> None:
        """Unless `durable`, nothing is fsynced: for data that may be lost with the power."""
        super().__init__(folder, port, log)
        self._password = password
        self._durable = durable
        self._data = self.folder / "data"
        made_by = self._data / "PG_VERSION"
        self.programs = find_postgres(made_by.read_text().strip() if made_by.exists() else None)
        self._account = _unprivileged_account() if os.geteuid() == 0 else None

    @property
    def url(self) -> str:
        return self.database_url("postgres")

    def database_url(self, database: str) -> str:
        address = f"{LOOPBACK}:{self.port}"
        return f"postgresql://{_ROLE}:{self._password}@{address}/{database}?sslmode=disable"

    def launch(self) -> Process:
        if not self._data.exists():
            self._create()
        # After a `kill -9` this names a process id that may be another's by now, which would stop
        # the start. Postgres still refuses while any process holds the old shared memory.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        options: Mapping[str, object] = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": self._durable,
            "log_error_verbosity": "terse",  # An error's detail quotes the row.
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        self.process = self._run("postgres", lambda folder: ["-D", f"{folder}/data", *flags])
        return self.process

    def _create(self) -> None:
        # Made aside and then renamed, so that an interrupted first start leaves no half a database.
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        password_file = self.folder / "password"
        write_private(password_file, self._password)
        initdb = self._run(
            "initdb",
            lambda folder: [
                f"--pgdata={folder}/{draft.name}",
                f"--pwfile={folder}/{password_file.name}",
                f"--username={_ROLE}",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                *([] if self._durable else ["--no-sync"]),
            ],
        )
        try:
            if initdb.wait() != 0:
                raise initdb.failure("could not create the database")
        finally:
            initdb.kill()
            password_file.unlink()
        draft.rename(self._data)

    def _run(self, program: str, arguments: Callable[[str], list[str]]) -> Process:
        """`arguments` is given the path by which the program can reach the folder."""
        self._hand_over()
        descriptor = os.open(self.folder, os.O_RDONLY)
        # The other user may not be let through the folder's parents (/root, say). An open
        # descriptor leads straight in, and grants nothing else.
        folder = f"/proc/self/fd/{descriptor}" if self._account else str(self.folder)
        try:
            return Process(
                program,
                [self.programs / program, *arguments(folder)],
                log=self.log,
                stop_signal=signal.SIGINT,  # SIGTERM would wait for every client to leave.
                orphan_signal=signal.SIGINT,
                cwd="/",
                env={"LC_ALL": "C", "PATH": os.defpath},
                pass_fds=[descriptor],
                user=self._account and self._account.pw_uid,
                group=self._account and self._account.pw_gid,
                extra_groups=self._account and [],
            )
        finally:
            os.close(descriptor)

    def _hand_over(self) -> None:
        """All of it, every time: a copy of the project made by root belongs to root."""
        if self._account:
            owner = self._account.pw_uid, self._account.pw_gid
            os.chown(self.folder, *owner)
            for _, folders, files, parent in os.fwalk(self.folder):
                for name in (*folders, *files):
                    with suppress(FileNotFoundError):  # A killed server's workers tidy up.
                        os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)


def find_postgres(major: str | None = None) -> Path:
    """The folder of Postgres's programs: of version `major` if given and installed."""
    for folder in (*(_installed(major) if major else ()), *os.get_exec_path(), *_installed("*")):
        if all(shutil.which(program, path=folder) for program in ("postgres", "initdb")):
            return Path(folder).absolute()
    raise ConfigError(
        "Postgres is not installed. Run `sudo apt-get install postgresql` or "
        "`brew install postgresql@17`, or put the folder of its `initdb` on PATH."
    )


def _installed(major: str) -> Iterator[Path]:
    for place in _USUAL_PLACES:
        yield from sorted(
            Path("/").glob(place.format(major=major)),
            key=lambda folder: [int(number) for number in re.findall(r"\d+", str(folder))],
            reverse=True,
        )


def _unprivileged_account() -> pwd.struct_passwd:
    """Postgres refuses to run as root."""
    if sys.platform == "linux":
        for name in ("postgres", "nobody"):
            with suppress(KeyError):
                return pwd.getpwnam(name)
    raise ConfigError("Postgres cannot run as root. Run this as an ordinary user.")
