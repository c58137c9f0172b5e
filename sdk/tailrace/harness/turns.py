"""One turn of a harness, whichever it is: its workspace, its model, its limits and its commit."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

from pydantic import BaseModel

from tailrace.config import Settings
from tailrace.context import ToolContext
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError, RequestError, ToolRetry
from tailrace.harness.briefing import Briefing
from tailrace.harness.contract import Adapter, HarnessFailed, Turn
from tailrace.harness.scratch import Scratch
from tailrace.harness.task import CodingTask
from tailrace.sandbox import (
    HOME,
    GitFailed,
    Repository,
    Workspace,
    empty_folders,
    open_workspace,
)
from tailrace.tasks import first_of
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.routes import AdapterName, Route

CHECKPOINT_SECONDS = 30.0

_MODULES: dict[AdapterName, str] = {
    "native": "native",
    "claude-code": "claude_code",
    "codex": "codex",
    "acp": "acp_client",
}
_DIFF = "branch.diff"
_SUBJECT_CHARS = 72


class Report(BaseModel):
    text: str
    """The harness's last message, or what went wrong."""
    error: ErrorCode | None = None
    is_stale: bool = False
    """The router would no longer choose this route, so nothing was done."""
    branch: str | None = None
    commit: str | None = None
    changed: bool = False


async def take_turn(
    ctx: ToolContext[Any],
    task: CodingTask,
    repository: Repository | None,
    route: Route,
    seconds: float,
    briefing: Briefing,
) -> Report:
    """What the proxy raises passes through: a budget, a guard or the stop switch decides that."""
    writes = route.permission_profile == "workspace-write"
    key = names.digest(ctx.run_id, "turn")
    try:
        async with _workspace(ctx, task, repository, writes) as workspace:
            began_at = workspace.head
            try:
                said = await _invoke(ctx, task, route, seconds, briefing, workspace, key)
            except Exception:
                if writes:  # It has been paid for, and another run can go on from it.
                    with suppress(RequestError, GitFailed):
                        await workspace.checkpoint("Save unfinished work", key=key)
                raise
            if writes:
                await workspace.checkpoint(_subject(task), key=key)
            if repository is None:
                return Report(text=said)
            # A try that was cut short may have done all that there was to do.
            changed = writes and (workspace.head != began_at or await workspace.has_saved(key))
            branch = workspace.branch if changed or workspace.resumed else None
            return Report(text=said, branch=branch, commit=workspace.head, changed=changed)
    except (HarnessFailed, RequestError, ConfigError) as error:
        return Report(text=error.message, error=error.code)


@asynccontextmanager
async def _workspace(
    ctx: ToolContext[Any], task: CodingTask, repository: Repository | None, writes: bool
) -> AsyncIterator[Workspace]:
    assert ctx.claim is not None
    settings = ctx.settings or Settings()
    async with AsyncExitStack() as stack:
        if repository is None:
            yield Scratch(await stack.enter_async_context(empty_folders(settings)))
            return
        opening = open_workspace(
            settings,
            repository,
            tenant=ctx.tenant,
            run_id=ctx.run_id,
            claim=ctx.claim.number,
            branch=task.branch or (None if writes else repository.base),
            writable=writes,
        )
        try:
            workspace = await stack.enter_async_context(opening)
        except GitFailed as error:
            raise ToolRetry(error.message) from error
        if not (writes or workspace.resumed):  # Or a review would pass the base in its place.
            raise RequestError(
                f"The repository has no branch {workspace.branch}.", code=ErrorCode.NOT_FOUND
            )
        yield workspace


async def _invoke(
    ctx: ToolContext[Any],
    task: CodingTask,
    route: Route,
    seconds: float,
    briefing: Briefing,
    workspace: Workspace,
    key: str,
) -> str:
    assert ctx.recorder is not None
    settings, state = ctx.settings or Settings(), ctx.recorder.state
    permissions = route.permission_profile
    adapter: Adapter = import_module(f"{__package__}.{_MODULES[route.adapter]}").run
    # The workspace has no .git, so this is how a harness learns what the branch has changed.
    diff = await workspace.diff() if workspace.resumed and permissions != "no-tools" else ""
    instructions = briefing.instructions(
        settings.harness, permissions, ctx.project, f"{HOME}/{_DIFF}" if diff else None
    )
    async with ctx.model_proxy(route.model) as access:
        turn = Turn(
            route=route,
            tenant=ctx.tenant,
            settings=settings,
            instructions=ctx.without_secrets(instructions),
            prompt=briefing.prompt(state.recalled.text if state.recalled else None, task.prompt),
            answer=briefing.answer,
            folders=workspace.folders,
            access=access,
            seconds=seconds,
        )
        if diff:
            turn.put(_DIFF, diff)
        beside = [_watch(turn, state)]
        if permissions == "workspace-write":
            beside.append(workspace.checkpoint_every(CHECKPOINT_SECONDS, key=key))
        try:
            said = await first_of(adapter(turn), *beside)
        except HarnessFailed as error:
            message = error.message.replace(access.token, "[secret]")
            raise HarnessFailed(message, code=error.code) from None
    return said.replace(access.token, "[secret]")


async def _watch(turn: Turn, state: RunState) -> NoReturn:
    """A model call in flight is a sign of work, since it has limits of its own."""
    clock, stall, name = asyncio.get_running_loop(), turn.settings.harness.stall, turn.route.harness
    seen, seen_at = (0, 0), clock.time()
    end = seen_at + turn.seconds
    while (now := clock.time()) < end:
        if state.proxied or seen != (turn.signs, state.ordinal):
            seen, seen_at = (turn.signs, state.ordinal), now
        elif now - seen_at >= stall:
            message = f"{name} stalled: it showed no sign of work for {stall:g} s (harness.stall)."
            raise HarnessFailed(message, code=ErrorCode.DEADLINE_EXCEEDED)
        await asyncio.sleep(min(stall / 20, end - now))
    message = f"{name} did not finish within its route's timeout of {turn.seconds:g} s."
    raise HarnessFailed(message, code=ErrorCode.DEADLINE_EXCEEDED)


def _subject(task: CodingTask) -> str:
    """From the task, which the door has guarded; the harness's own words have not been yet."""
    return task.prompt.strip().partition("\n")[0][:_SUBJECT_CHARS]
