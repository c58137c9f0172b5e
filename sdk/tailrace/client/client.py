"""The gateway's HTTP API, as methods."""

import math
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from types import NoneType
from typing import Any, Literal, Self, Unpack, overload
from urllib.parse import quote

import msgspec

from tailrace.agent import Agent
from tailrace.client.address import locate
from tailrace.client.answers import decode, output_parser
from tailrace.client.approving import Approvals
from tailrace.client.erasing import erase_tenant, erase_user
from tailrace.client.exporting import export
from tailrace.client.following import events_at
from tailrace.client.rooms import Rooms
from tailrace.client.schedules import Schedules
from tailrace.client.task import Amount, TaskOptions, encode, encode_task, run_budget
from tailrace.client.tokens import mint_token
from tailrace.client.transport import LONGEST_WAIT, Patience, Query, Transport
from tailrace.errors import NotFound, StillRunning, Unavailable
from tailrace.memory.collection import Collection
from tailrace.memory.scoped import ScopedMemory, Vocabulary
from tailrace.outcome import Result
from tailrace.streaming import Discard, Text, TextReader
from tailrace_schemas import names
from tailrace_schemas.api import (
    AgentList,
    Continuation,
    Fork,
    MessageList,
    Prompt,
    Resolution,
    RunList,
    RunPending,
    SessionList,
    Submitted,
)
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.events import CONTENT_TYPE, RESULT_TYPES, Event
from tailrace_schemas.facts import Fact, RunResult, Status, TextDelta
from tailrace_schemas.memory import CollectionList, CollectionSummary
from tailrace_schemas.stepping import Advance, Position


class Client:
    """A deployment, as one tenant sees it. Use it with `async with`, or call `aclose`.

    With no arguments it reads TAILRACE_URL and TAILRACE_TOKEN, else finds `tailrace dev`.
    `tenant` picks among the dev tenants, or says for whom the operator's token acts.
    An outage is ridden out for `retry_for` seconds, and then raises Unavailable.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        tenant: str | None = None,
        retry_for: float = 30,
    ) -> None:
        address = locate(url, token, tenant)
        self.url = address.url
        self._transport = Transport(address)
        self.retry_for = retry_for

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._transport.aclose()

    @overload
    async def run[Input, Output](
        self, agent: Agent[Input, Output], input: Input, **options: Unpack[TaskOptions]
    ) -> Result[Output]: ...
    @overload
    async def run[Output](
        self, agent: str, input: object, *, output: type[Output], **options: Unpack[TaskOptions]
    ) -> Result[Output]: ...
    @overload
    async def run(
        self, agent: str, input: object, **options: Unpack[TaskOptions]
    ) -> Result[Any]: ...
    async def run(
        self,
        agent: Agent[Any, Any] | str,
        input: object,
        *,
        output: type[Any] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Result[Any]:
        """Submit a task and await its result. A run that fails raises its typed error."""
        parse = output_parser(output if isinstance(agent, str) else agent)
        run_id = await self.submit(agent, input, **options)
        with _going_on(run_id):
            return Result.of(await self._ending(run_id, math.inf), parse)

    @overload
    def stream[Input, Output](
        self, agent: Agent[Input, Output], input: Input, **options: Unpack[TaskOptions]
    ) -> AsyncGenerator[Text | Discard | Result[Output]]: ...
    @overload
    def stream[Output](
        self, agent: str, input: object, *, output: type[Output], **options: Unpack[TaskOptions]
    ) -> AsyncGenerator[Text | Discard | Result[Output]]: ...
    @overload
    def stream(
        self, agent: str, input: object, **options: Unpack[TaskOptions]
    ) -> AsyncGenerator[Text | Discard | Result[Any]]: ...
    async def stream(
        self,
        agent: Agent[Any, Any] | str,
        input: object,
        *,
        output: type[Any] | None = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncGenerator[Text | Discard | Result[Any]]:
        """`run`, giving the model's text as it is written, and last the result."""
        parse, reader = output_parser(output if isinstance(agent, str) else agent), TextReader()
        options["stream"] = True
        run_id = await self.submit(agent, input, **options)
        with _going_on(run_id):
            async with aclosing(self.events(run_id, text=True)) as events:
                async for event in events:
                    for piece in reader.read(event):
                        yield piece
        assert isinstance(event.data, RunResult)  # Nothing else ends a followed stream.
        yield Result.of(event.data, parse)

    async def submit(
        self, agent: Agent[Any, Any] | str, input: object, **options: Unpack[TaskOptions]
    ) -> str:
        """Return the run's id once the task is stored."""
        task_id = options.get("id")
        if task_id is None:
            task_id = str(uuid.uuid4())
        try:
            answer = await self._transport.fetch(
                "POST",
                "/v1/tasks",
                query=None,
                body=encode_task(agent, input, task_id, options),
                content_type=CONTENT_TYPE,
                patience=Patience(self.retry_for),
                repeatable=True,  # The same id is the same run.
            )
        except Unavailable as error:
            error.add_note(f"The task may be stored: send it again with id={task_id!r}.")
            raise
        return decode(answer, Submitted).run_id

    @overload
    async def result[Output](
        self,
        run_id: str,
        output: Agent[Any, Output] | type[Output],
        *,
        timeout: float | None = None,
    ) -> Result[Output]: ...
    @overload
    async def result(self, run_id: str, *, timeout: float | None = None) -> Result[Any]: ...
    async def result(
        self,
        run_id: str,
        output: Agent[Any, Any] | type[Any] | None = None,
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
        """The run as it is, after waiting up to `wait` seconds for it to end or need a person."""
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

    @property
    def approvals(self) -> Approvals:
        return Approvals(self)

    async def runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        user: str | None = None,
        children: bool = False,
        parent: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> RunList:
        """One page of runs, newest first. Pass its `next` as `after` for the following one."""
        query = {"status": status, "agent": agent, "user": user, "limit": limit, "after": after}
        query |= {"children": str(children).lower(), "parent": parent}
        return await self.request("GET", "/v1/runs", RunList, query=query)

    async def sessions(
        self, *, user: str | None = None, limit: int | None = None, after: str | None = None
    ) -> SessionList:
        """One page of sessions, the one with the latest task first."""
        query = {"user": user, "limit": limit, "after": after}
        return await self.request("GET", "/v1/sessions", SessionList, query=query)

    async def messages(
        self,
        session: str,
        *,
        user: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> MessageList:
        """One page of a session's inputs and outputs, oldest first. `limit` counts runs."""
        path = f"/v1/sessions/{quote(session, safe='', errors='replace')}/messages"
        query = {"user": user, "limit": limit, "after": after}
        return await self.request("GET", path, MessageList, query=query)

    async def agents(self) -> list[AgentSpec]:
        return (await self.request("GET", "/v1/agents", AgentList)).agents

    def collection(self, name: str) -> Collection:
        """The tenant's collection of documents of this name, which need not exist yet."""
        return Collection(self, name)

    def memory(
        self, *, user: str | None = None, agent: str | None = None, project: str | None = None
    ) -> ScopedMemory:
        """The memory of one user, agent or project. A user's own credential need name none."""
        return ScopedMemory(self, {"user": user, "agent": agent, "project": project})

    @property
    def rooms(self) -> Rooms:
        return Rooms(self, self._transport)

    @property
    def schedules(self) -> Schedules:
        return Schedules(self, self._transport)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self)

    async def collections(self) -> list[CollectionSummary]:
        return (await self.request("GET", "/v1/collections", CollectionList)).collections

    export = export
    mint_token = mint_token
    erase_user = erase_user
    erase_tenant = erase_tenant

    async def request[Answer](
        self,
        method: str,
        path: str,
        returns: type[Answer],
        *,
        query: Query | None = None,
        body: object = None,
        repeatable: bool = False,
        retry_for: float | None = None,
    ) -> Answer:
        """Call any endpoint, and decode its JSON as `returns` (`NoneType` for no content).

        A POST that may have arrived is not sent again, unless it is `repeatable`.
        """
        answer = await self._transport.fetch(
            method,
            path,
            query=query,
            body=None if body is None else encode(body),
            content_type="application/json",
            patience=Patience(self.retry_for if retry_for is None else retry_for),
            repeatable=repeatable or method.upper() != "POST",
        )
        return decode(answer or b"null", returns)

    async def _state(self, method: str, path: str, **options: Any) -> RunResult | RunPending:
        answer = bytes(await self.request(method, path, msgspec.Raw, **options))
        if decode(answer, _HasStatus).status in RESULT_TYPES:
            return decode(answer, RunResult)
        return decode(answer, RunPending)


class _HasStatus(msgspec.Struct):
    status: str


@contextmanager
def _going_on(run_id: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        error.add_note(f"The run goes on: await it with result({run_id!r}).")
        raise


def _path(run_id: str, *rest: str) -> str:
    if not names.RUN.fullmatch(run_id):
        raise NotFound(f"{run_id!r} is not a run's id, which is run_ and 32 hex digits.")
    return "/".join(["/v1/runs", run_id, *rest])
