"""The client's methods for a run that exists: awaiting it, reading it and steering it."""

import math
import time
import uuid
from collections.abc import AsyncGenerator
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec

from tailrace.client.answers import decode, output_parser
from tailrace.client.base import BaseClient
from tailrace.client.following import events_at
from tailrace.client.task import Amount, run_budget
from tailrace.client.transport import LONGEST_WAIT, Patience
from tailrace.errors import NotFound, StillRunning
from tailrace.outcome import Result
from tailrace_schemas import names
from tailrace_schemas.api import (
    Continuation,
    Fork,
    Prompt,
    Resolution,
    RunPending,
    Submitted,
)
from tailrace_schemas.events import RESULT_TYPES, Event
from tailrace_schemas.facts import Fact, RunResult, TextDelta
from tailrace_schemas.stepping import Advance, Position

if TYPE_CHECKING:
    from tailrace.agent import Agent
    from tailrace.replay import Recording


class RunMethods(BaseClient):
    @overload
    async def result[Output](
        self,
        run_id: str,
        output: "Agent[Any, Output] | type[Output]",
        *,
        timeout: float | None = None,
    ) -> Result[Output]: ...
    @overload
    async def result(self, run_id: str, *, timeout: float | None = None) -> Result[Any]: ...
    async def result(
        self,
        run_id: str,
        output: "Agent[Any, Any] | type[Any] | None" = None,
        *,
        timeout: float | None = None,
    ) -> Result[Any]:
        """Await a run, even one that waits for a person. After `timeout`, raise StillRunning."""
        parse = output_parser(output)
        return Result.of(
            await self._ending(run_id, math.inf if timeout is None else timeout), parse
        )

    async def _ending(self, run_id: str, timeout: float) -> RunResult:
        give_up_at = time.monotonic() + timeout
        while True:
            left = max(0.0, give_up_at - time.monotonic())
            state = await self._state(
                "GET",
                _path(run_id),
                query={"wait": round(min(left, LONGEST_WAIT), 3)},
                retry_for=min(left, self.retry_for),
            )
            if isinstance(state, RunResult):
                return state
            if time.monotonic() >= give_up_at:
                raise StillRunning(state)

    async def status(self, run_id: str, *, wait: float = 0) -> RunResult | RunPending:
        """The run as it is, after up to `wait` seconds for it to end or come to need a person."""
        return await self._state("GET", _path(run_id), query={"wait": min(wait, LONGEST_WAIT)})

    @overload
    def events(self, run_id: str, *, follow: bool = True) -> AsyncGenerator[Event[Fact]]: ...
    @overload
    def events(self, run_id: str, *, text: bool) -> AsyncGenerator[Event[Fact | TextDelta]]: ...
    def events(
        self, run_id: str, *, follow: bool = True, text: bool = False
    ) -> AsyncGenerator[Event[Any]]:
        """The run's journal, each event once: to its result, or without `follow` as it is now.

        With `text`, the deltas of a task that has `stream` come among the events.
        """
        path, patience = _path(run_id, "events"), Patience(self.retry_for)
        return events_at(self._transport, path, patience, follow=follow, text=text)

    async def prompt(self, run_id: str, step: int, request: int | None = None) -> Prompt:
        """What the run sent to its model: the step's last request, or the one with this number."""
        query = {"step": step, "request": request}
        return await self.request("GET", _path(run_id, "prompt"), Prompt, query=query)

    async def export(self, run_id: str) -> "Recording":
        """The run as it is now, with all the runs below it: what `tailrace.replay` takes."""
        from tailrace.replay import Recording

        path, patience = _path(run_id, "export"), Patience(self.retry_for)
        data = await self._transport.fetch("GET", path, patience=patience, repeatable=True)
        return Recording.parse(data, f"The recording of {run_id}")

    async def position(self, run_id: str, *, wait: float = 0) -> Position:
        """Where the run stands, after waiting up to `wait` seconds while it is `working`."""
        query = {"wait": min(wait, LONGEST_WAIT)}
        return await self.request("GET", _path(run_id, "position"), Position, query=query)

    async def advance(self, paused: Position) -> None:
        """Let a stepped run take one step from there. Asking again does nothing."""
        path, body = _path(paused.run_id, "advance"), Advance(paused.ordinal)
        await self.request("POST", path, NoneType, body=body, repeatable=True)

    async def cancel(self, run_id: str, *, timeout: float = 60) -> RunResult:
        """End the run, and wait for any undoing. The result's `effects` say what it had done."""
        state = await self._state("POST", _path(run_id, "cancel"), repeatable=True)
        return state if isinstance(state, RunResult) else await self._ending(run_id, timeout)

    async def resolve(
        self,
        run_id: str,
        outcome: Literal["happened", "not_happened", "fail"],
        result: object = None,
    ) -> RunResult | RunPending:
        """Say what became of a write whose outcome is unknown; `result` is what it returned."""
        return await self._state("POST", _path(run_id, "resolve"), body=Resolution(outcome, result))

    async def move(self, run_id: str) -> RunResult | RunPending:
        """Let a run that no runner is compatible with go on with the agent as now defined."""
        return await self._state("POST", _path(run_id, "move"))

    async def fail(self, run_id: str) -> RunResult:
        """End the run as failed, undoing nothing, so that it can be continued later."""
        return await self.request("POST", _path(run_id, "fail"), RunResult, repeatable=True)

    async def continue_run(self, run_id: str, *, budget: Amount | None = None) -> str:
        """Start a run that carries on a failed one and repeats no effect. Return its id."""
        path, body = _path(run_id, "continue"), Continuation(run_budget(budget))
        # A run has one continuation, so asking again finds the same one.
        return (await self.request("POST", path, Submitted, body=body, repeatable=True)).run_id

    async def fork(
        self,
        run_id: str,
        step: int | None = None,
        *,
        message: str | None = None,
        model: str | None = None,
        instructions: str | None = None,
        budget: Amount | None = None,
    ) -> str:
        """Start a run with this one's past, up to just before the model's turn `step`."""
        body = Fork(step, message, model, instructions, run_budget(budget), str(uuid.uuid4()))
        path = _path(run_id, "fork")
        return (await self.request("POST", path, Submitted, body=body, repeatable=True)).run_id

    async def _state(self, method: str, path: str, **options: Any) -> RunResult | RunPending:
        answer = bytes(await self.request(method, path, msgspec.Raw, **options))
        if decode(answer, _HasStatus).status in RESULT_TYPES:
            return decode(answer, RunResult)
        return decode(answer, RunPending)


class _HasStatus(msgspec.Struct):
    status: str


def _path(run_id: str, *rest: str) -> str:
    if not names.RUN.fullmatch(run_id):
        raise NotFound(f"{run_id!r} is not a run's id, which is run_ and 32 hex digits.")
    return "/".join(["/v1/runs", run_id, *rest])
