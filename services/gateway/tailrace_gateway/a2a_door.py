"""`/a2a`. The A2A library reads the JSON-RPC, and each method is restated for the HTTP API."""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import a2a_pb2 as wire
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import Response

from tailrace.errors import AccessDenied, NotFound, TailraceError, Unavailable
from tailrace_gateway import a2a_messages
from tailrace_gateway.a2a_cards import agent_meant, card_for
from tailrace_gateway.a2a_listing import fits, runs_for
from tailrace_gateway.a2a_push_configs import PushConfigs
from tailrace_gateway.a2a_tasks import Update, Updates, context_of, has_halted, task_of
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.restating import agent_named, giving, respond, submit
from tailrace_gateway.routing import Call
from tailrace_gateway.stories import Story, following, story_of
from tailrace_gateway.watching import no_such_run
from tailrace_schemas import names
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, Invalid

log = logging.getLogger("tailrace.gateway")

# They would log each refused request with its text, which no guard has seen.
for _noisy in ("a2a.server", "a2a.compat", "a2a.utils"):
    logging.getLogger(_noisy).setLevel(logging.CRITICAL)

type Context = ServerCallContext


async def answer(call: Call) -> Response:
    body = await call.raw_body()
    decode(body, "the request", envelopes=4)  # It is stricter than the library.
    door = _Door(call, agent_meant(call))
    request = Request(call.request.scope, giving(body, call.request.receive))
    response = await JsonRpcDispatcher(door, enable_v0_3_compat=True).handle_requests(request)
    if door.over_http is not None:
        raise door.over_http
    return response


def _method[Params, Returns](
    handler: Callable[["_Door", Params], Awaitable[Returns]],
) -> Callable[["_Door", Params, Context], Coroutine[Any, Any, Returns]]:
    @functools.wraps(handler)
    async def checked(door: "_Door", params: Params, _: Context) -> Returns:
        with door.serving(params):
            return await handler(door, params)

    return checked


class _Door(RequestHandler):
    def __init__(self, call: Call, agent: str) -> None:
        self._call, self._agent = call, agent
        self._push = PushConfigs(call)
        self.over_http: TailraceError | None = None
        """A refusal for which A2A has no error, but relies on HTTP's status."""

    @contextmanager
    def serving(self, params: Any) -> Iterator[None]:
        try:
            validate_proto_required_fields(params)
            if params.tenant not in ("", self._call.tenant):
                raise AccessDenied("The request's tenant is not the credential's.")
            yield
        except (TailraceError, Invalid) as error:
            code, message = error.info.code, without_secrets(error.info.message)
            kind: type[errors.A2AError] = errors.InvalidParamsError
            if code is ErrorCode.NOT_FOUND:
                kind = errors.TaskNotFoundError
            elif isinstance(error, AccessDenied | Unavailable):
                kind, self.over_http = errors.InternalError, error
            elif code.http_status >= 500:
                kind = errors.InternalError
            raise kind(message, {"code": code.value}) from None
        except errors.A2AError:
            raise
        except Exception:
            log.exception("An A2A request failed")
            raise errors.InternalError("The gateway failed; see its log.") from None

    @_method
    async def on_message_send(self, params: wire.SendMessageRequest) -> wire.Task:
        story = await self._sent(params, stream=False)
        if not (params.configuration.return_immediately or has_halted(story)):
            # The task exists, so whatever cuts the wait short, the caller is told its id.
            with suppress(TimeoutError, Unavailable):
                async with (
                    asyncio.timeout(self._call.query.wait),
                    aclosing(following(self._call, story)) as news,
                ):
                    async for _ in news:
                        if has_halted(story):
                            break
        return apply_history_length(task_of(story), params.configuration)

    async def on_message_send_stream(
        self, params: wire.SendMessageRequest, context: Context
    ) -> AsyncGenerator[Event]:
        with self.serving(params):
            story = await self._sent(params, stream=True)
            # A stream has the same shape however far the run has got before it is first read.
            yield (told := apply_history_length(_as_begun(story), params.configuration))
            updates = Updates(story, told)
            if params.message.task_id:
                updates.skip(story.past)
            for update in updates.after([] if params.message.task_id else story.past):
                yield update
            if not has_halted(story):
                async with aclosing(self._updates(story, updates)) as rest:
                    async for update in rest:
                        yield update

    async def on_subscribe_to_task(
        self, params: wire.SubscribeToTaskRequest, context: Context
    ) -> AsyncGenerator[Event]:
        with self.serving(params):
            story = await self._open_story(params.id)
            yield (told := task_of(story))
            updates = Updates(story, told)
            updates.skip(story.past)
            async with aclosing(self._updates(story, updates)) as rest:
                async for update in rest:
                    yield update

    @_method
    async def on_get_task(self, params: wire.GetTaskRequest) -> wire.Task:
        validate_history_length(params)
        return apply_history_length(task_of(await self._story(params.id)), params)

    @_method
    async def on_list_tasks(self, params: wire.ListTasksRequest) -> wire.ListTasksResponse:
        validate_history_length(params)
        runs, listed = await runs_for(self._call, self._agent, params)
        for run in runs:
            with suppress(NotFound):  # The index trails the journal.
                task = task_of(await self._story(run))
                if not params.include_artifacts:
                    del task.artifacts[:]
                if fits(task, params):
                    listed.tasks.append(apply_history_length(task, params))
        return listed

    @_method
    async def on_cancel_task(self, params: wire.CancelTaskRequest) -> wire.Task:
        run = (await self._story(params.id)).run
        await respond(self._call, "POST", "/v1/runs/{id}/cancel", run)
        story = await self._story(run)
        if story.result is not None and story.result.status != "cancelled":
            raise errors.TaskNotCancelableError(f"The task has already {story.result.status}.")
        return task_of(story)

    @_method
    async def on_get_extended_agent_card(
        self, _: wire.GetExtendedAgentCardRequest
    ) -> wire.AgentCard:
        return await card_for(self._call)

    @_method
    async def on_create_task_push_notification_config(
        self, params: wire.TaskPushNotificationConfig
    ) -> wire.TaskPushNotificationConfig:
        self._push.require_fit(params)
        return await self._push.add(await self._story(params.task_id), params)

    @_method
    async def on_get_task_push_notification_config(
        self, params: wire.GetTaskPushNotificationConfigRequest
    ) -> wire.TaskPushNotificationConfig:
        for config in await self._push.of(await self._story(params.task_id)):
            if config.id == params.id:
                return config
        raise NotFound("The task has no such push configuration.")

    @_method
    async def on_list_task_push_notification_configs(
        self, params: wire.ListTaskPushNotificationConfigsRequest
    ) -> wire.ListTaskPushNotificationConfigsResponse:
        configs = await self._push.of(await self._story(params.task_id))
        return wire.ListTaskPushNotificationConfigsResponse(configs=configs)

    @_method
    async def on_delete_task_push_notification_config(
        self, params: wire.DeleteTaskPushNotificationConfigRequest
    ) -> None:
        await self._push.remove(await self._story(params.task_id), params.id)

    async def _sent(self, params: wire.SendMessageRequest, *, stream: bool) -> Story:
        message, options = params.message, params.configuration
        validate_history_length(options)
        if wants_push := options.HasField("task_push_notification_config"):
            self._push.require_fit(options.task_push_notification_config)
        run = await (self._reply(message) if message.task_id else self._start(params, stream))
        story = await self._story(run)
        if wants_push:
            await self._push.add(story, options.task_push_notification_config)
        return story

    async def _start(self, params: wire.SendMessageRequest, stream: bool) -> str:
        call, message = self._call, params.message
        call.caller.require("runs:read")  # Before a run begins that it could not be told of.
        agent = await agent_named(call, self._agent)
        task = {
            "agent": agent.name,
            "input": a2a_messages.input_in(message, agent),
            "session": message.context_id or names.digest(agent.name, message.message_id),
            "stream": stream,
        }
        about = MessageToDict(message.metadata) | MessageToDict(params.metadata)
        return await submit(call, f"/a2a/{agent.name}", message.message_id, task, about)

    async def _reply(self, message: wire.Message) -> str:
        story = await self._open_story(message.task_id)
        if message.context_id not in ("", context_of(story)):
            raise errors.InvalidParamsError("The contextId is not the task's.")
        approval, decision = a2a_messages.decision_in(message, story)
        await respond(self._call, "POST", "/v1/approvals/{id}", approval, body=decision)
        return story.run

    async def _updates(self, story: Story, updates: Updates) -> AsyncGenerator[Update]:
        """Until the task ends, or asks something that this stream's reader has not yet seen."""
        seen = {asked.id for asked in story.asked}
        async with aclosing(following(self._call, story)) as news:
            async for events in news:
                for update in updates.after(events):
                    yield update
                if any(asked.id not in seen for asked in story.asked):
                    return

    async def _story(self, run: str) -> Story:
        story = await story_of(self._call, run[:64])
        if story.first.agent != self._agent:
            raise no_such_run(run)
        return story

    async def _open_story(self, run: str) -> Story:
        story = await self._story(run)
        if story.result is not None:
            raise errors.UnsupportedOperationError(f"The task has ended as {story.result.status}.")
        return story


def _as_begun(story: Story) -> wire.Task:
    task = task_of(Story(story.past[:1]))
    task.status.ClearField("message")
    if story.last.claim:
        task.status.state = wire.TASK_STATE_WORKING
    return task
