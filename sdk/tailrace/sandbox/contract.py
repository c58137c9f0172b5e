"""What a sandbox is asked to run, and what comes of it."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, Protocol, get_args

from yarl import URL

from tailrace.config.sandbox import ProfileName, SandboxLimits
from tailrace.errors import ConfigError, InvalidInput

PROFILES: tuple[ProfileName, ...] = get_args(ProfileName.__value__)

# As a command sees them.
WORKSPACE = "/workspace"
HOME = "/home/agent"
PROXY_PORT, SERVICE_PORT = 47128, 47129
SERVICE_URL = f"http://127.0.0.1:{SERVICE_PORT}"

MB = 1024 * 1024
# No escape and no dot segment, so that no server can read it as another path.
PLAIN_PATH = re.compile(r"(/[\w:@~-][\w.:@~-]*)+/?", re.ASCII)

type Ending = Literal["exited", "time", "memory", "processes", "output", "lost"]


class NoSandbox(ConfigError):
    """No sandbox could be made, so nothing ran."""


@dataclass(frozen=True, slots=True)
class Service:
    """Some paths of one HTTP server, which a command reaches at SERVICE_URL.

    The egress policy does not judge it, so it must never come from a tenant or a model.
    """

    origin: str
    paths: Sequence[str]
    """One that ends in / stands for all under it."""

    def __post_init__(self) -> None:
        url = URL(self.origin)
        if url.scheme not in ("http", "https") or not url.host or url.path_qs != "/" or url.user:
            raise ConfigError('A service\'s origin has no path or user: "http://gateway:8080".')
        if not self.paths or not all(map(PLAIN_PATH.fullmatch, self.paths)):
            raise ConfigError('A service needs a list of plain paths, like ["/v1/proxy/"].')

    def offers(self, path: str) -> bool:
        return PLAIN_PATH.fullmatch(path) is not None and any(
            path.startswith(each) if each.endswith("/") else path == each for each in self.paths
        )


@dataclass(frozen=True, slots=True)
class Folders:
    """All of the runner's disk that a command can change. A workspace has them as `folders`."""

    files: Path
    home: Path


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    _: KW_ONLY
    tenant: str
    """Whose egress policy applies."""
    folders: Folders
    profile: ProfileName
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """It travels over the sandbox's own stream, so no process list or manifest shows it."""
    network: bool = True
    """Whether it may reach the hosts on its profile's allowlist."""
    service: Service | None = None
    mounts: Sequence[Path] = ()
    """Read-only, besides `sandbox.mounts`. A Job's image must hold them itself."""
    limits: SandboxLimits | None = None
    """In place of `sandbox.limits`."""

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise InvalidInput(f"A permission profile is one of {', '.join(PROFILES)}.")
        if isinstance(self.argv, str) or not self.argv:
            raise InvalidInput('A command is a list of words, like ["make", "test"].')
        words = [*self.argv, *self.env, *self.env.values()]
        if any("\0" in word for word in words):
            raise InvalidInput("A command and its environment cannot hold a NUL character.")
        if any(not name or "=" in name for name in self.env):
            raise InvalidInput("A variable's name cannot be empty or hold =.")
        if sum(len(word) + 4 for word in words) > MB:
            raise InvalidInput("The command is above 1 MiB. Send long text on standard input.")


@dataclass(frozen=True, slots=True)
class Exit:
    ending: Ending
    """`exited`, the limit that stopped the command, or `lost` if the sandbox itself went away."""
    code: int | None = None
    """If it exited: its status, or 128 plus the signal's number."""
    refused: tuple[str, ...] = ()
    """Why the proxy refused requests: the first 20 different reasons."""

    @property
    def ok(self) -> bool:
        return self.code == 0

    def __str__(self) -> str:
        if self.ending == "exited":
            return f"exited with status {self.code}"
        if self.ending == "lost":
            return "lost its sandbox"
        return f"was stopped at its limit on {self.ending}"


@dataclass(frozen=True, slots=True)
class Finished:
    exit: Exit
    stdout: bytes
    stderr: bytes


class Process(Protocol):
    """Output is kept until it is read, up to the limit, so an unread stream blocks nothing."""

    @property
    def stdout(self) -> asyncio.StreamReader:
        """A line may be as long as the output limit."""

    @property
    def stderr(self) -> asyncio.StreamReader: ...

    async def write(self, data: bytes) -> None:
        """To standard input. Raises ConnectionError once the command no longer reads it."""

    async def close_stdin(self) -> None: ...

    async def wait(self) -> Exit: ...


class Sandbox(Protocol):
    def start(self, command: Command) -> AbstractAsyncContextManager[Process]:
        """Run it in a sandbox of its own, or raise NoSandbox. Leaving the block ends all in it."""


async def run(sandbox: Sandbox, command: Command, stdin: bytes = b"") -> Finished:
    """Run a command to its end."""
    async with sandbox.start(command) as process:
        with suppress(ConnectionError):  # It need not read its input.
            await process.write(stdin)
            await process.close_stdin()
        return Finished(
            await process.wait(), await process.stdout.read(), await process.stderr.read()
        )
