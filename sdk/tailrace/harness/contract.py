"""What every adapter is given, and what it must give back."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from yarl import URL

from tailrace.config import Settings
from tailrace.errors import RunError
from tailrace.harness.programs import command_for
from tailrace.proxy import ModelAccess, ProxiedModel
from tailrace.sandbox import HOME, SERVICE_URL, Folders, Process, Service, sandbox_for
from tailrace.shapes import Shape
from tailrace_schemas.routes import Route

type Json = dict[str, Any]
type Adapter = Callable[["Turn"], Awaitable[str]]
"""Does the turn and returns the harness's last message, or raises HarnessFailed."""

_EXCERPT = 2000
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class HarnessFailed(RunError):
    """The harness did not finish its turn. What it had changed by then is on the branch."""


@dataclass(slots=True, kw_only=True)
class Turn:
    """One invocation of a harness."""

    route: Route
    tenant: str
    settings: Settings
    instructions: str
    prompt: str
    answer: Shape[Any] | None
    folders: Folders
    access: ModelAccess
    seconds: float
    signs: int = 0
    """How many signs of work it has given."""

    @property
    def model(self) -> ProxiedModel:
        return self.access.models[self.route.model]

    @property
    def inside(self) -> ModelAccess:
        """The model proxy, as the sandbox sees it."""
        return replace(self.access, url=SERVICE_URL + self._service[1])

    @property
    def _service(self) -> tuple[str, str]:
        url = URL(self.access.url)
        return str(url.origin()), url.path.rstrip("/")

    def put(self, name: str, text: str) -> str:
        """Write a file in the harness's home, before it starts. Returns its path in the sandbox."""
        path = self.folders.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, errors="replace")
        return f"{HOME}/{name}"

    @asynccontextmanager
    async def start(
        self, arguments: Sequence[str], env: Mapping[str, str]
    ) -> AsyncIterator[Process]:
        """Run the harness's program in the sandbox."""
        settings = self.settings
        program = settings.harness.all_programs[self.route.harness].command
        origin, prefix = self._service
        command = replace(
            command_for(settings, [*program, *arguments], self.tenant, self.folders),
            profile=self.route.permission_profile,
            env={"DO_NOT_TRACK": "1", **env},
            service=Service(origin, [f"{prefix}/v1/"]),  # And nothing else of the gateway.
            network=True,
            # Later than the turn's own limit, which can say more of what happened.
            limits=settings.sandbox.limits.model_copy(update={"seconds": self.seconds + 60}),
        )
        async with sandbox_for(settings).start(command) as process:
            yield process

    async def next_event(self, process: Process) -> Json | None:
        """The next line that is a JSON object, or None at the end of the output."""
        while line := await process.stdout.readline():
            self.signs += 1
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                return _decode(line)
        return None

    async def converse(
        self, arguments: Sequence[str], env: Mapping[str, str], read: "Reader"
    ) -> str:
        """For a program that takes its prompt on standard input and prints a line an event."""
        async with self.start(arguments, env) as process:
            with suppress(ConnectionError):  # Its exit says why it did not read.
                await process.write(self.prompt.encode(errors="replace"))
                await process.close_stdin()
            heard = Heard()
            while (event := await self.next_event(process)) is not None:
                read(heard, event)
            if heard.is_done and heard.error is None and (await process.wait()).ok:
                return heard.message
            raise await self.failure(process, heard.error)

    async def failure(self, process: Process, error: str | None = None) -> HarnessFailed:
        """Once the program has closed its output."""
        ended = await process.wait()
        complaint = (await process.stderr.read())[-_EXCERPT:].decode(errors="replace").strip()
        said = (error or complaint or "It gave no result.")[:_EXCERPT]
        return HarnessFailed(" ".join([f"{self.route.harness} {ended}: {said}", *ended.refused]))


@dataclass(slots=True)
class Heard:
    """What a program's events have said so far."""

    message: str = ""
    error: str | None = None
    is_done: bool = False


type Reader = Callable[[Heard, Json], None]
