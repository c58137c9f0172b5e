"""A sandbox on the runner's own machine, made of Linux namespaces by bubblewrap."""

import asyncio
import os
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tailrace.config import Settings
from tailrace.sandbox.contract import HOME, MB, WORKSPACE, Command, NoSandbox, Process
from tailrace.sandbox.link import Link, writing_to
from tailrace.sandbox.session import Session, limits_of, supervisor_argv

_USER = "1000"
_GRACE_SECONDS = 5
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc holds the machine's own settings and keys.
_FROM_ETC = ("alternatives", "ld.so.cache", "ssl/certs", "ssl/openssl.cnf", "pki/ca-trust")
_OWN_FILES = {
    "/etc/passwd": f"agent:x:{_USER}:{_USER}::{HOME}:/bin/sh\n",
    "/etc/group": f"agent:x:{_USER}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
}


class Bubblewrap:
    def __init__(self, settings: Settings) -> None:
        program = shutil.which("bwrap")
        if program is None:
            raise NoSandbox(
                "There is no sandbox, so nothing may run. Install bubblewrap (Linux only), or "
                "configure [sandbox.kubernetes]."
            )
        self._settings, self._program = settings, program
        self._python = Path(sys.executable).resolve()

    @asynccontextmanager
    async def start(self, command: Command) -> AsyncIterator[Process]:
        options = self._options(command)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = await self._spawn(options, theirs)
            reader, writer = await asyncio.open_connection(sock=ours)

            async def kill() -> None:
                # Asked this way, bwrap outlives every process inside, so its end means theirs.
                writer.transport.abort()
                try:
                    await asyncio.wait_for(child.wait(), _GRACE_SECONDS)
                except TimeoutError:
                    with suppress(ProcessLookupError):
                        child.kill()
                    await child.wait()

            async def why_not() -> str:
                assert child.stderr is not None
                await kill()
                return (await child.stderr.read(2000)).decode(errors="replace").strip()

            session = Session(self._settings, command, Link(reader, writing_to(writer)), kill)
            # A backstop between two samples. The kernel counts it for each user namespace.
            # The kernel exempts a runner that is root from this backstop.
            backstop = {"RLIMIT_NPROC": 2 * limits_of(self._settings, command).processes + 8}
            try:
                async with session.running(backstop, why_not):
                    yield session
            finally:
                await kill()

    async def _spawn(
        self, options: list[str], channel: socket.socket
    ) -> asyncio.subprocess.Process:
        files = {path: _holding(text) for path, text in _OWN_FILES.items()}
        try:
            for path, descriptor in files.items():
                options += ["--ro-bind-data", str(descriptor), path]
            return await asyncio.create_subprocess_exec(
                # If the machine runs out of memory between two samples, the sandbox goes first.
                *("/usr/bin/choom", "-n", "1000", "--"),
                *(self._program, *options, "--remount-ro", "/", "--"),
                *supervisor_argv(str(self._python)),
                stdin=channel.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=tuple(files.values()),
                env={},
            )
        finally:
            for descriptor in files.values():
                os.close(descriptor)

    def _options(self, command: Command) -> list[str]:
        scratch = str(limits_of(self._settings, command).file_mb * MB)
        options = [
            *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
            *("--uid", _USER, "--gid", _USER, "--hostname", "sandbox"),
            *("--die-with-parent", "--as-pid-1", "--new-session"),
            # If the runner is root, its user id alone may write the kernel's settings.
            *("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"),
            *("--size", scratch, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
            *("--size", scratch, "--tmpfs", "/tmp"),
        ]
        for path in (*_SYSTEM, *(f"/etc/{name}" for name in _FROM_ETC)):
            options += ["--ro-bind-try", path, path]
        for mount in self._mounts(command):
            options += ["--ro-bind", str(mount), str(mount)]
        files = str(command.folders.files)
        options += {
            "no-tools": ["--dir", WORKSPACE],
            "read-only": ["--ro-bind", files, WORKSPACE],
            "workspace-write": ["--bind", files, WORKSPACE],
        }[command.profile]
        return [*options, "--bind", str(command.folders.home), HOME, "--chdir", WORKSPACE]

    def _mounts(self, command: Command) -> list[Path]:
        given = [*map(Path, self._settings.sandbox.mounts), *command.mounts]
        workspaces = Path(self._settings.sandbox.folder).resolve()
        for mount in given:
            if not (mount.is_absolute() and mount.exists()):
                raise NoSandbox(f"The mount {mount} is not the absolute path of anything.")
        own = (self._python, Path(sys.base_prefix).resolve() / sys.platlibdir)
        for mount in (*given, *own, *map(Path, _SYSTEM)):
            if workspaces.is_relative_to(real := mount.resolve()) or real.is_relative_to(
                workspaces
            ):
                raise NoSandbox(
                    f"{mount} would show other runs' workspaces. Keep sandbox.folder apart from it."
                )
        return [*(path for path in own if not path.is_relative_to("/usr")), *given]


def _holding(text: str) -> int:
    """A descriptor from which the text can be read."""
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(text)
    return reading
