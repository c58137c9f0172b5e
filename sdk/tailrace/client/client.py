"""The gateway's HTTP API, as methods."""

import math
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, Any, Unpack, overload
from urllib.parse import quote

from tailrace.client.answers import decode, output_parser
from tailrace.client.approving import Approvals
from tailrace.client.erasing import ErasureMethods
from tailrace.client.rooms import Rooms
from tailrace.client.runs import RunMethods
from tailrace.client.schedules import Schedules
from tailrace.client.task import TaskOptions, encode_task
from tailrace.client.transport import Patience
from tailrace.errors import Unavailable
from tailrace.memory.collection import Collection
from tailrace.memory.scoped import ScopedMemory, Vocabulary
from tailrace.outcome import Result
from tailrace.streaming import Discard, Text, TextReader
from tailrace_schemas.api import (
    AgentList,
    MessageList,
    RunList,
    SessionList,
    Submitted,
)
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.facts import RunResult, Status
from tailrace_schemas.identity import Token
from tailrace_schemas.retrieval import CollectionList, CollectionSummary

if TYPE_CHECKING:
    from tailrace.agent import Agent


class Client(RunMethods, ErasureMethods):
    """A deployment, as one tenant sees it. Use it with `async with`, or call `aclose`.

    With no arguments it reads TAILRACE_URL and TAILRACE_TOKEN, else finds `tailrace dev`.
    `tenant` picks among the dev tenants, or says for whom the operator's token acts.
    An outage is ridden out for `retry_for` seconds, and then raises Unavailable.
    """

    @overload
    async def run[Input, Output](
        self, agent: "Agent[Input, Output]", input: Input, **options: Unpack[TaskOptions]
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
        agent: "Agent[Any, Any] | str",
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
        self, agent: "Agent[Input, Output]", input: Input, **options: Unpack[TaskOptions]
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
        agent: "Agent[Any, Any] | str",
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
        self, agent: "Agent[Any, Any] | str", input: object, **options: Unpack[TaskOptions]
    ) -> str:
        """Return the run's id once the task is stored."""
        task_id = options.get("id")
        if task_id is None:
            task_id = str(uuid.uuid4())
        try:
            answer = await self._transport.fetch(
                "POST",
                "/v1/tasks",
                body=encode_task(agent, input, task_id, options),
                content_type=CONTENT_TYPE,
                patience=Patience(self.retry_for),
                repeatable=True,  # The same id is the same run.
            )
        except Unavailable as error:
            error.add_note(f"The task may be stored: send it again with id={task_id!r}.")
            raise
        return decode(answer, Submitted).run_id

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
    def approvals(self) -> Approvals:
        return Approvals(self)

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

    async def mint_token(
        self,
        user: str,
        *,
        roles: Sequence[str] = (),
        scopes: Sequence[str] = (),
        agents: Sequence[str] | None = None,
        expires_in: float | None = None,
    ) -> Token:
        """A token for one user's browser, with no more than this client holds.

        With neither roles nor scopes it gets the role `user`. It lasts 15 minutes, or `expires_in`
        seconds, and ends early if this client's key is revoked.
        """
        held = {"roles": roles, "scopes": scopes, "agents": agents}
        body = {"user": user, "expires_in": expires_in, **held}
        return await self.request("POST", "/v1/tokens", Token, body=body, repeatable=True)


@contextmanager
def _going_on(run_id: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        error.add_note(f"The run goes on: await it with result({run_id!r}).")
        raise
