"""The runner's end of a link to a supervisor: the same for every kind of sandbox."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any

from tailrace.config import Settings
from tailrace.config.sandbox import SandboxLimits
from tailrace.egress import EgressPolicy
from tailrace.sandbox.contract import HOME, MB, PROXY_PORT, SERVICE_PORT, Command, Exit, NoSandbox
from tailrace.sandbox.link import MAX_CONNECTIONS, Link, Stream, read_line
from tailrace.sandbox.proxy import Proxy

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


def source_of(module: str) -> str:
    return files("tailrace.sandbox").joinpath(f"{module}.py").read_text()


@cache
def supervisor_argv(python: str) -> tuple[str, ...]:
    """It is sent as source, so that a sandbox needs nothing of Tailrace's installed."""
    lines = source_of("supervisor").splitlines()
    own = "\n".join(line for line in lines if not line.startswith("from tailrace."))
    return python, "-I", "-S", "-c", f"{source_of('link')}\n{own}\nmain()"


def limits_of(settings: Settings, command: Command) -> SandboxLimits:
    return command.limits or settings.sandbox.limits


class Session:
    """A Process. It takes nothing that comes over the link on trust."""

    def __init__(
        self, settings: Settings, command: Command, link: Link, kill: Callable[[], Awaitable[None]]
    ) -> None:
        self._settings, self._command, self._link, self._kill = settings, command, link, kill
        self._limits = limits_of(settings, command)
        self._room = self._limits.output_mb * MB
        self.stdout = asyncio.StreamReader(self._room)
        self.stderr = asyncio.StreamReader(self._room)
        hosts = settings.sandbox.network.get(command.profile, ()) if command.network else ()
        self._proxy = Proxy(EgressPolicy.of(settings, command.tenant), hosts, command.service)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._connections = 0
        self._overflowed = False

    async def write(self, data: bytes) -> None:
        await self._link.stdin.write(data)

    async def close_stdin(self) -> None:
        await self._link.stdin.end()

    async def wait(self) -> Exit:
        await asyncio.wait([self._ending])  # Which a cancelled waiter does not cancel.
        return Exit("lost") if self._ending.cancelled() else self._ending.result()

    @asynccontextmanager
    async def running(
        self, rlimits: dict[str, int], why_not: Callable[[], Awaitable[str]]
    ) -> AsyncIterator["Session"]:
        try:
            self._spawn(self._link.serve(self._opened))
            self._spawn(self._send_order(rlimits))
            if await self._link.control.read(1) != b"+":
                raise NoSandbox(f"The sandbox did not start, so nothing ran: {await why_not()}")
            self._ending = self._spawn(self._follow())
            yield self
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send_order(self, rlimits: dict[str, int]) -> None:
        order = {
            "argv": list(self._command.argv),
            "env": self._environment(),
            "ports": [PROXY_PORT, SERVICE_PORT],
            "memory": self._limits.memory_mb * MB,
            "processes": self._limits.processes,
            "rlimits": {"RLIMIT_FSIZE": self._limits.file_mb * MB, "RLIMIT_CORE": 0, **rlimits},
        }
        with suppress(BrokenPipeError):  # The wait for its answer reports it.
            await self._link.control.write(json.dumps(order).encode() + b"\n")

    def _environment(self) -> dict[str, str]:
        config = self._settings.sandbox
        # Even with no host allowed, so that a program is told why and the refusal is on record.
        proxy = f"http://127.0.0.1:{PROXY_PORT}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        return {
            "PATH": ":".join((*config.path, *_SYSTEM_PATH)),
            "HOME": HOME,
            "LANG": "C.UTF-8",
            "TERM": "dumb",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **{name: os.environ[name] for name in config.pass_env if name in os.environ},
            **self._command.env,
        }

    def _opened(self, stream: Stream, port: int) -> None:
        # The supervisor queues connections past the limit. Some that it has closed may linger.
        if self._connections >= 2 * MAX_CONNECTIONS:
            raise ConnectionAbortedError("The sandbox opened too many connections.")
        self._connections += 1
        self._spawn(self._connect(stream, port))

    async def _connect(self, stream: Stream, port: int) -> None:
        try:
            await self._proxy.serve(stream, to_service=port == SERVICE_PORT)
        finally:
            self._connections -= 1

    async def _follow(self) -> Exit:
        verdict = self._spawn(read_line(self._link.control, 100))
        outputs = [
            self._spawn(self._collect(self._link.stdout, self.stdout)),
            self._spawn(self._collect(self._link.stderr, self.stderr)),
        ]
        try:
            await asyncio.wait([verdict], timeout=self._limits.seconds)
            said = verdict.result().strip() if verdict.done() else None
            await self._kill()
            await asyncio.wait(outputs)
        finally:
            self.stdout.feed_eof()
            self.stderr.feed_eof()
        refused = tuple(self._proxy.refused)
        if self._overflowed:
            return Exit("output", refused=refused)
        match said:
            case None:
                return Exit("time", refused=refused)
            case b'"memory"':
                return Exit("memory", refused=refused)
            case b'"processes"':
                return Exit("processes", refused=refused)
        return Exit("exited", int(said), refused) if said.isdigit() else Exit("lost", None, refused)

    async def _collect(self, stream: Stream, into: asyncio.StreamReader) -> None:
        while data := await stream.read():
            kept = data[: self._room]
            self._room -= len(kept)
            into.feed_data(kept)
            if len(kept) < len(data):
                self._overflowed = True
                await self._kill()
                break
        into.feed_eof()
