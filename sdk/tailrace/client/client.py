"""The gateway's HTTP API, as methods."""

import math
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal, Self, Unpack, overload

import msgspec

from tailrace.agent import Agent
from tailrace.client.address import locate
from tailrace.client.erasing import erase_tenant, erase_user
from tailrace.client.sse import SseParser
from tailrace.client.task import Amount, TaskOptions, encode, encode_task, run_budget
from tailrace.client.tokens import mint_token
from tailrace.client.transport import LONGEST_WAIT, Patience, Query, Transport
from tailrace.errors import InvalidOutput, NotFound, TailraceError, Unavailable
from tailrace.memory.collection import Collection
from tailrace.outcome import Result
from tailrace.shapes import Misfit, Shape
from tailrace_schemas import names
from tailrace_schemas.api import AgentList, Continuation, Resolution, RunList, RunPending, Submitted
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.events import CONTENT_TYPE, FACT_TYPES, RESULT_TYPES, Event, opened
from tailrace_schemas.facts import Fact, RunResult, Status
from tailrace_schemas.memory import CollectionList, CollectionSummary


class StillRunning(Unavailable):
    """The wait for a result timed out. The run goes on, and can be awaited again."""

    def __init__(self, pending: RunPending) -> None:
        super().__init__(
            f"Run {pending.run_id} is still {pending.status}. {pending.reason}".strip()
        )
        self.pending = pending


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
        self._transport = Transport(locate(url, token, tenant))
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
        parse = _parser(output if isinstance(agent, str) else agent)
        run_id = await self.submit(agent, input, **options)
        try:
            return Result.of(await self._ending(run_id, math.inf), parse)
        except Unavailable as error:
            error.add_note(f"The run goes on: await it with result({run_id!r}).")
            raise

    async def submit(
        self, agent: Agent[Any, Any] | str, input: object, **options: Unpack[TaskOptions]
    ) -> str:
        """Return the run's id once the task is stored."""
        task_id = options.get("id")
        if task_id is None:
            task_id = str(uuid.uuid4())
        name = agent if isinstance(agent, str) else agent.name
        try:
            answer = await self._transport.fetch(
                "POST",
                "/v1/tasks",
                query=None,
                body=encode_task(name, input, task_id, options),
                content_type=CONTENT_TYPE,
                patience=Patience(self.retry_for),
                repeatable=True,  # The same id is the same run.
            )
        except Unavailable as error:
            error.add_note(f"The task may be stored: send it again with id={task_id!r}.")
            raise
        return _decode(answer, Submitted).run_id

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
        parse = _parser(output)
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

    async def events(self, run_id: str, *, follow: bool = True) -> AsyncGenerator[Event[Fact]]:
        """The run's journal, each event once: to its result, or without `follow` as it is now."""
        path = _path(run_id, "events")
        patience = Patience(self.retry_for)
        resume: dict[str, str] = {}
        while True:
            parser = SseParser()
            try:
                async with self._transport.open(
                    "GET", path, {"follow": str(follow).lower()}, resume
                ) as response:
                    async for chunk in response.content.iter_any():
                        patience.renew()
                        for data in parser.feed(chunk):
                            event = _decode(data, Event[msgspec.Raw])
                            resume = {"Last-Event-ID": str(event.ordinal)}
                            if event.type in FACT_TYPES:  # A newer gateway may know more types.
                                yield opened(event)
                            if event.type in RESULT_TYPES.values():
                                return
                if not follow:
                    return
                raise Unavailable(f"The gateway ended the events of {run_id} before its result.")
            except Unavailable as error:
                await patience.wait_out(error)

    async def cancel(self, run_id: str) -> RunResult:
        """End the run. The result's `effects` say what it had done."""
        return await self.request("POST", _path(run_id, "cancel"), RunResult, repeatable=True)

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
        """End the run as failed, so that it can be continued later."""
        return await self.request("POST", _path(run_id, "fail"), RunResult, repeatable=True)

    async def continue_run(self, run_id: str, *, budget: Amount | None = None) -> str:
        """Start a run that carries on a failed one and repeats no effect. Return its id."""
        path, body = _path(run_id, "continue"), Continuation(run_budget(budget))
        # A run has one continuation, so asking again finds the same one.
        return (await self.request("POST", path, Submitted, body=body, repeatable=True)).run_id

    async def runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        user: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> RunList:
        """One page of runs, newest first. Pass its `next` as `after` for the following one."""
        query = {"status": status, "agent": agent, "user": user, "limit": limit, "after": after}
        return await self.request("GET", "/v1/runs", RunList, query=query)

    async def agents(self) -> list[AgentSpec]:
        return (await self.request("GET", "/v1/agents", AgentList)).agents

    def collection(self, name: str) -> Collection:
        """The tenant's collection of documents of this name, which need not exist yet."""
        return Collection(self, name)

    async def collections(self) -> list[CollectionSummary]:
        return (await self.request("GET", "/v1/collections", CollectionList)).collections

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
        return _decode(answer or b"null", returns)

    async def _state(self, method: str, path: str, **options: Any) -> RunResult | RunPending:
        answer = bytes(await self.request(method, path, msgspec.Raw, **options))
        if _decode(answer, _HasStatus).status in RESULT_TYPES:
            return _decode(answer, RunResult)
        return _decode(answer, RunPending)


class _HasStatus(msgspec.Struct):
    status: str


def _path(run_id: str, *rest: str) -> str:
    if not names.RUN.fullmatch(run_id):
        raise NotFound(f"{run_id!r} is not a run's id, which is run_ and 32 hex digits.")
    return "/".join(["/v1/runs", run_id, *rest])


def _decode[Answer](answer: bytes, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(answer, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TailraceError(f"The gateway's answer is not what was expected: {error}") from error


def _parser(output: Agent[Any, Any] | type[Any] | None) -> Callable[[Any], Any]:
    if output is None:
        return lambda value: value
    shape = output.output if isinstance(output, Agent) else Shape(output, "The output")

    def parse(value: object) -> Any:
        try:
            return shape.parse(value)
        except Misfit as misfit:
            raise InvalidOutput(f"The output does not fit the type asked for: {misfit}") from None

    return parse
