"""The sandbox as a native agent's tools: read, search, edit and shell."""

import hashlib
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from tailrace.config import Settings
from tailrace.config.sandbox import ProfileName
from tailrace.context import ToolContext
from tailrace.errors import (
    ConfigError,
    InvalidInput,
    TailraceError,
    ToolFailed,
    ToolRetry,
    Unavailable,
)
from tailrace.sandbox.choosing import sandbox_for
from tailrace.sandbox.contract import PROFILES, Command, Finished, Sandbox, run
from tailrace.sandbox.repository import Repository
from tailrace.sandbox.session import source_of
from tailrace.sandbox.workspace import Workspace, open_workspace
from tailrace.tools import Tool

type Source = Repository | Callable[[ToolContext[Any]], Repository | Awaitable[Repository]]

_SHOWN_BYTES = 30_000
_OVERHEAD_SECONDS = 600
"""What a call may take besides its command: to clone, to start a pod and to push."""
_INTERRUPTED = "The call was interrupted, and its output is lost. Check what it changed."


@dataclass(slots=True)
class _Desk:
    """What the calls of one claim share."""

    settings: Settings
    sandbox: Sandbox
    workspace: Workspace
    results: dict[str, str] = field(default_factory=dict)
    """Of writes that have begun here and are not yet saved."""


class _Calls:
    def __init__(self, source: Source | Workspace, profile: ProfileName, seconds: float) -> None:
        self._source, self._profile, self._seconds = source, profile, seconds

    async def look(
        self, ctx: ToolContext[Any], argv: list[str], stdin: bytes = b"", network: bool = False
    ) -> Finished:
        return await self._run(ctx, await self._desk(ctx), "read-only", argv, stdin, network)

    async def change(
        self,
        ctx: ToolContext[Any],
        message: str,
        argv: list[str],
        describe: Callable[[Finished], str],
        stdin: bytes = b"",
        network: bool = False,
    ) -> str:
        """Make a change once, and have it on the branch before the journal hears of it."""
        desk = await self._desk(ctx)
        key = hashlib.sha256(ctx.idempotency_key.encode()).hexdigest()[:32]
        if key not in desk.results:
            if await desk.workspace.has_saved(key):
                return _INTERRUPTED
            desk.results[key] = _INTERRUPTED
            try:
                finished = await self._run(ctx, desk, "workspace-write", argv, stdin, network)
            except (ToolFailed, ToolRetry):
                del desk.results[key]
                raise
            desk.results[key] = describe(finished)
        try:
            await desk.workspace.checkpoint(message, key=key)
        except InvalidInput as error:
            return f"{desk.results.pop(key)}\n[The changes are not saved yet. {error}]"
        return desk.results.pop(key)

    async def _run(
        self,
        ctx: ToolContext[Any],
        desk: _Desk,
        profile: ProfileName,
        argv: list[str],
        stdin: bytes,
        network: bool,
    ) -> Finished:
        limits = desk.settings.sandbox.limits
        async with _nothing_happens_on_error():
            command = Command(
                argv,
                tenant=ctx.tenant,
                folders=desk.workspace.folders,
                profile=profile,
                network=network,
                limits=limits.model_copy(update={"seconds": min(limits.seconds, self._seconds)}),
            )
            return await run(desk.sandbox, command, stdin)

    async def _desk(self, ctx: ToolContext[Any]) -> _Desk:
        if ctx.claim is None:
            raise ToolFailed("The sandbox's tools work only in a run.")
        number = ctx.claim.number
        async with _nothing_happens_on_error():
            return await ctx.claim.keep(self, lambda: self._open(ctx, number))

    @asynccontextmanager
    async def _open(self, ctx: ToolContext[Any], claim: int) -> AsyncIterator[_Desk]:
        settings = ctx.settings or Settings()
        sandbox = sandbox_for(settings)
        if isinstance(self._source, Workspace):  # Whoever opened it also closes it.
            yield _Desk(settings, sandbox, self._source)
            return
        found = self._source if isinstance(self._source, Repository) else self._source(ctx)
        async with open_workspace(
            settings,
            await found if inspect.isawaitable(found) else found,
            tenant=ctx.tenant,
            run_id=ctx.run_id,
            claim=claim,
            writable=self._profile == "workspace-write",
        ) as workspace:
            yield _Desk(settings, sandbox, workspace)


def sandbox_tools(
    repository: Source | Workspace,
    *,
    profile: ProfileName = "read-only",
    network: bool = False,
    authorize: Callable[..., Any] | None = None,
    seconds: float = 300,
) -> list[Tool[..., Any]]:
    """Tools on the run's own workspace. Each change is pushed to the branch `tailrace/RUN`.

    `network` gives `shell` the profile's allowlist. `authorize` is the rule for every tool that
    writes; they need one, since what they read is untrusted. `seconds` limits each command.
    """
    if profile not in PROFILES:
        raise ConfigError(f"sandbox_tools: profile is one of {', '.join(PROFILES)}.")
    if profile == "no-tools":
        return []
    calls, can_write = _Calls(repository, profile, seconds), profile == "workspace-write"

    async def read(
        ctx: ToolContext[Any],
        path: str = ".",
        first_line: Annotated[int, Field(ge=1)] = 1,
        lines: Annotated[int, Field(ge=1, le=2000)] = 400,
    ) -> str:
        """Read a file of the repository, with line numbers, or list a folder."""
        call = json.dumps({"path": path, "first_line": first_line, "lines": lines}).encode()
        return _answer(await calls.look(ctx, _file_tool("read"), call))

    async def search(ctx: ToolContext[Any], pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find lines in the repository.

        Args:
            pattern: An extended regular expression.
            path: The file or folder to search.
            glob: Only files with such a name, like *.py.
        """
        argv = ["grep", "-rnIHE", f"--include={glob}", f"--regexp={pattern}", "--", path]
        found = await calls.look(ctx, argv)
        if found.stdout:  # Even if there was more, or some file could not be read.
            return _shown(found.stdout)
        return "[No match.]" if found.exit.code == 1 else _answer(found)

    async def edit(ctx: ToolContext[Any], path: str, old: str, new: str) -> str:
        """Replace text that occurs exactly once in a file. With `old` empty, create the file."""
        call = json.dumps({"path": path, "old": old, "new": new}).encode()
        return await calls.change(ctx, "Edit a file", _file_tool("edit"), _answer, call)

    async def shell(ctx: ToolContext[Any], command: str) -> str:
        """Run a bash command in the repository's folder, which has no .git.

        Only files last from one command to the next: no variable or background process does.
        """
        argv = ["bash", "-c", "--", f"exec 2>&1; {command}"]
        if can_write:
            return await calls.change(ctx, "Run a command", argv, _report, network=network)
        return _report(await calls.look(ctx, argv, network=network))

    timeout = seconds + _OVERHEAD_SECONDS
    tools: list[Tool[..., Any]] = [
        Tool(read, effect="read", timeout=timeout),
        Tool(search, effect="read", timeout=timeout),
        *([Tool(edit, effect="idempotent", timeout=timeout)] if can_write else []),
        # No checkpoint can tell what a command did over the network.
        Tool(
            shell,
            effect="write" if network else "idempotent" if can_write else "read",
            timeout=timeout,
        ),
    ]
    for each in tools:
        if authorize is not None and each.effect != "read":
            each.authorize(authorize)
    return tools


@asynccontextmanager
async def _nothing_happens_on_error() -> AsyncIterator[None]:
    try:
        yield
    except Unavailable as error:
        raise ToolRetry(error.message) from error
    except TailraceError as error:
        raise ToolFailed(error.message) from error


def _file_tool(action: str) -> list[str]:
    script = 'exec "$SANDBOX_PYTHON" -I -S -c "$@"'
    return ["sh", "-c", script, "sh", source_of("file_tools"), action]


def _answer(finished: Finished) -> str:
    if not finished.exit.ok:
        raise ToolFailed(_shown(finished.stderr).strip() or f"The call {finished.exit}.")
    return _shown(finished.stdout)


def _report(finished: Finished) -> str:
    notes = " ".join((f"The command {finished.exit}.", *finished.exit.refused))
    return f"{_shown(finished.stdout + finished.stderr)}\n[{notes}]".lstrip("\n")


def _shown(output: bytes) -> str:
    if len(output) > _SHOWN_BYTES:
        half, cut = _SHOWN_BYTES // 2, len(output) - _SHOWN_BYTES
        output = b"%s\n[%d bytes left out.]\n%s" % (output[:half], cut, output[-half:])
    return output.decode(errors="replace")
