"""The official client, against a deployment's `/a2a`."""

import base64
import itertools
import json
import uuid
from contextlib import AsyncExitStack

import asyncpg
import httpx2
import pytest
from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
from a2a.helpers import new_data_part
from a2a.types import a2a_pb2 as wire
from a2a.utils import errors
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from google.protobuf.json_format import MessageToDict

from tailrace_cli.dev.ports import free_port
from tests.identity.kit import Holder, bearer
from tests.kit.probe import printed_by
from tests.mcp_tools.servers import PIXEL
from tests.memory.conftest import provider, settings_overrides  # noqa: F401
from tests.peers.agents import BOSS, CURIOUS, ECHO, TYPED, VIEWER, paying, speaking_between_waits
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

CARD = "/.well-known/agent-card.json"
TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.fixture
async def connect(stack):
    async with AsyncExitStack() as closing:

        async def connected(agent, token=TOKENS["acme"], *, hooks=(), version="1.0", **config):
            headers = (bearer(token) if token else {}) | {"traceparent": TRACE}
            http = httpx2.AsyncClient(headers=headers, timeout=60, event_hooks={"request": hooks})
            await closing.enter_async_context(http)
            card = await A2ACardResolver(http, f"{stack.url}/a2a/{agent}").get_agent_card()
            del card.supported_interfaces[1 if version == "1.0" else 0]
            config = ClientConfig(httpx_client=http, **{"streaming": False} | config)
            return ClientFactory(config).create(card)

        yield connected


def request(said, about=None, push=None, **fields):
    if not isinstance(said, wire.Part):
        said = wire.Part(text=said) if isinstance(said, str) else new_data_part(said)
    fields = {"message_id": uuid.uuid4().hex} | fields
    return wire.SendMessageRequest(
        message=wire.Message(role=wire.ROLE_USER, parts=[said], **fields),
        metadata=about and {"tailrace/task": about},
        configuration=push and wire.SendMessageConfiguration(task_push_notification_config=push),
    )


async def send(client, *arguments, **fields):
    [answer] = [each async for each in client.send_message(request(*arguments, **fields))]
    return answer.task


def state_of(task):
    return wire.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def output_of(task):
    assert state_of(task) == "completed", task
    [part] = task.artifacts[0].parts
    return MessageToDict(part.data) if part.HasField("data") else part.text


async def test_a_card_shows_nothing_without_a_credential(stack):
    await stack.up(ECHO, TYPED)
    real, absent = [await stack.http("GET", f"/a2a/{n}{CARD}", who=None) for n in ("echo", "none")]
    assert real.status == 200 and real.body.replace(b"echo", b"none") == absent.body
    assert (await stack.ok("GET", f"/a2a/echo{CARD}"))["description"] == "Says it all again."
    assert (await stack.http("GET", f"/a2a/none{CARD}")).problem == (404, "unknown_agent")

    assert (await stack.http("GET", CARD)).problem == (404, "unknown_agent")
    limited = await Holder(stack, TOKENS["acme"]).mint("ann", agents=["echo"])
    assert (await limited.ok("GET", CARD))["name"] == "echo"
    assert (await limited.http("GET", f"/a2a/typed{CARD}")).status == 403
    await stack.stop("gateway")
    await stack.start("gateway", gateway={"default_agent": "typed"})
    card = await stack.ok("GET", CARD)
    assert json.loads(card["capabilities"]["extensions"][0]["params"]["input"])["$defs"]["Line"]
    assert b"typed" not in (await stack.http("GET", CARD, who=None)).body


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_tasks_are_runs_behind_two_gateways(stack, connect, version):
    await stack.up(ECHO, TYPED)
    ports = itertools.cycle([stack.settings.gateway.port, other := free_port()])
    await stack.start("gateway 2", gateway={"port": other})

    async def in_turn(request):
        request.url = request.url.copy_with(port=next(ports))

    echo, typed = [await connect(n, hooks=[in_turn], version=version) for n in ("echo", "typed")]
    secret = "AKIA" + "IOSFODNN7EXAMPL2"
    first, again = [await send(echo, f"Use {secret}.", message_id="once") for _ in "12"]
    assert first == again == await echo.get_task(wire.GetTaskRequest(id=first.id))
    events = await stack.events(first.id)
    assert secret not in f"{events} {first}" and events[0]["traceparent"] == TRACE
    assert first.metadata["tailrace/result"]["cost_usd"] == events[-1]["data"]["cost_usd"] != "0"
    later = await send(echo, "More.", context_id=first.context_id)
    assert output_of(later) == f"{output_of(first)} More."

    order, huge = {"lines": [{"cents": 5}]}, {"lines": [{"cents": 2**53 + 1}]}
    assert output_of(await send(typed, order)) == order
    assert json.loads(output_of(await send(typed, json.dumps(huge)))) == huge
    poor = await send(echo, "Hi.", {"budget": "0.000001"})
    assert state_of(poor) == "failed"
    assert poor.metadata["tailrace/result"]["error"]["code"] == "budget_exceeded"

    for client, said, fields, error in [
        (typed, huge, {}, errors.InvalidParamsError),
        (typed, "Not JSON.", {}, errors.InvalidParamsError),
        (echo, wire.Part(raw=b"x"), {}, errors.ContentTypeNotSupportedError),
        (echo, "Hi.", {"context_id": "a\0"}, errors.InvalidParamsError),
        (echo, "Hi.", {"task_id": first.id}, errors.UnsupportedOperationError),
        (echo, "Hi.", {"task_id": "run_*.>\0"}, errors.TaskNotFoundError),
        (typed, order, {"task_id": first.id}, errors.TaskNotFoundError),
    ]:
        with pytest.raises(error):
            await send(client, said, **fields)
    with pytest.raises(errors.TaskNotCancelableError):
        await echo.cancel_task(wire.CancelTaskRequest(id=first.id))

    async def is_listed():
        page = await echo.list_tasks(wire.ListTasksRequest(context_id=first.context_id))
        return [task.id for task in page.tasks] == [later.id, first.id]

    if version == "1.0":
        await eventually(is_listed)


async def test_files_fill_the_fields_that_take_them(stack, connect):
    await stack.up(VIEWER)
    client = await connect("viewer")
    modes = (await stack.ok("GET", f"/a2a/viewer{CARD}"))["defaultInputModes"]
    assert {"image/png", "application/pdf"} <= set(modes)
    photo = wire.Part(raw=base64.b64decode(PIXEL), media_type="image/png", filename="a.png")
    receipt = wire.Part(raw=b"%PDF-1.4", media_type="application/pdf")

    async def sent(said, *files):
        asked = request(said)
        asked.message.parts.extend(files)
        [answer] = [each async for each in client.send_message(asked)]
        return answer.task

    for said in ("true", {"story": "true"}):
        output = output_of(await sent(said, photo, receipt, photo))
        assert '"true"' in output and output.endswith("image/png image/png application/pdf")
    for files, error in [
        ([receipt, receipt], errors.InvalidParamsError),
        ([wire.Part(raw=b"x", media_type="audio/wav")], errors.ContentTypeNotSupportedError),
        ([wire.Part(url=stack.url, media_type="image/png")], errors.ContentTypeNotSupportedError),
    ]:
        with pytest.raises(error):
            await sent("Hi.", *files)


async def test_a_list_is_filtered_before_it_is_paged(stack, connect):
    await stack.up(CURIOUS, BOSS)
    client = await connect("boss")
    tasks = [await send(client, "Hi.") for _ in range(4)]
    await send(client, "Red.", task_id=tasks[0].id)
    await client.cancel_task(wire.CancelTaskRequest(id=tasks[3].id))

    async def pages(**wanted):
        found, token = [], ""
        while not found or token:
            asked = wire.ListTasksRequest(page_size=1, page_token=token, **wanted)
            page = await client.list_tasks(asked)
            found.append(([task.id for task in page.tasks], page.total_size))
            token = page.next_page_token
        return found

    for wanted, numbers in [
        ({"status": wire.TASK_STATE_COMPLETED}, [0]),
        ({"status": wire.TASK_STATE_CANCELED}, [3]),
        ({"status": wire.TASK_STATE_INPUT_REQUIRED}, [2, 1]),
        ({"context_id": tasks[1].context_id}, [1]),
    ]:

        async def has_caught_up(wanted=wanted, numbers=numbers):
            return await pages(**wanted) == [([tasks[n].id], len(numbers)) for n in numbers]

        await eventually(has_caught_up)
    for state in (wire.TASK_STATE_WORKING, wire.TASK_STATE_SUBMITTED, wire.TASK_STATE_REJECTED):
        assert await pages(status=state) == [([], 0)]
    with pytest.raises(errors.InvalidParamsError):
        await pages(context_id="a\0")


async def test_a_task_is_only_its_owners_and_can_be_streamed(stack, connect):
    slow, (speak, finish) = speaking_between_waits()
    await stack.up(slow)
    acme = Holder(stack, TOKENS["acme"])
    ann, bob = await acme.mint("ann"), await acme.mint("bob")
    client = await connect("slow", ann.token, polling=True)
    kept, dropped = [await send(client, "Hi.") for _ in "12"]

    with pytest.raises(A2AClientError, match="401"):
        await send(await connect("slow", None), "Hi.")
    for token in (TOKENS["globex"], bob.token):
        stranger = await connect("slow", token, streaming=True)
        for asking in (
            stranger.get_task(wire.GetTaskRequest(id=kept.id)),
            stranger.cancel_task(wire.CancelTaskRequest(id=kept.id)),
            anext(stranger.subscribe(wire.SubscribeToTaskRequest(id=kept.id))),
            send(stranger, "Yes.", task_id=kept.id),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await asking
        assert not (await stranger.list_tasks(wire.ListTasksRequest())).tasks
    observer = await connect("slow", (await acme.key(roles=["observer"])).token)
    for asking in (
        send(observer, "Hi."),
        observer.cancel_task(wire.CancelTaskRequest(id=kept.id)),
        client.get_task(wire.GetTaskRequest(id=kept.id, tenant="globex")),
    ):
        with pytest.raises(A2AClientError, match="403"):
            await asking

    assert state_of(await client.cancel_task(wire.CancelTaskRequest(id=dropped.id))) == "canceled"
    assert f"POST /v1/runs/{dropped.id}/cancel" in [entry["act"] for entry in await acme.audit()]

    streaming = await connect("slow", ann.token, streaming=True)
    subscribed = streaming.subscribe(wire.SubscribeToTaskRequest(id=kept.id))
    streams = [subscribed, streaming.send_message(request("Hi."))]
    assert [(await anext(stream)).HasField("task") for stream in streams] == [True, True]
    speak.set()
    for stream in streams:  # The runs cannot end yet, which would replace their text at once.
        pieces = []
        while "".join(each.artifact.parts[0].text for each in pieces) != "Nearly there.":
            if (update := await anext(stream)).HasField("artifact_update"):
                pieces.append(update.artifact_update)
        assert [each.append for each in pieces] == [False, *[True] * (len(pieces) - 1)]
    finish.set()
    for stream in streams:
        *_, whole, ended = [each async for each in stream]
        assert state_of(ended.status_update) == "completed"
        assert (whole.artifact_update.last_chunk, whole.artifact_update.append) == (True, False)
        assert whole.artifact_update.artifact.parts[0].text == "All done now."


async def test_questions_and_approvals_are_input_required(stack, connect):
    (payer, paid), (strict, _) = paying(), paying("strict", by_user=False)
    await stack.up(CURIOUS, BOSS, payer, strict)
    for name in ("curious", "boss"):
        client = await connect(name)
        asking = await send(client, "Hi.")
        assert state_of(asking) == "input_required"
        assert asking.status.message.parts[0].text == "Which?"
        assert "Red." in output_of(await send(client, "Red.", task_id=asking.id))

    async def asked_by(client):
        *_, last = [each async for each in client.send_message(request("Hi."))]
        assert state_of(last.status_update) == "input_required"
        approval = MessageToDict(last.status_update.status.message.parts[1].data)["approval"]
        assert approval["arguments"] == {"amount": 5}
        return last.status_update.task_id, {"approval": approval["id"], "decision": "approve"}

    ann = await Holder(stack, TOKENS["acme"]).mint("ann")
    client, other = [await connect(n, ann.token, streaming=True) for n in ("payer", "strict")]
    (task, decision), (guarded, beyond) = await asked_by(client), await asked_by(other)
    for said in ("approve", json.dumps(decision), beyond, decision | {"decision": "maybe"}):
        with pytest.raises(errors.InvalidParamsError):
            await send(client, said, task_id=task)
    edited = request(decision | {"arguments": {"amount": 4}}, task_id=task)
    *_, last = [each async for each in client.send_message(edited)]
    assert (state_of(last.status_update), paid) == ("completed", [4])

    with pytest.raises(A2AClientError, match="403"):
        await send(other, beyond, task_id=guarded)
    watching = other.subscribe(wire.SubscribeToTaskRequest(id=guarded))
    assert state_of((await anext(watching)).task) == "input_required"
    approver = await Holder(stack, TOKENS["acme"]).key(roles=["approver"])
    await approver.ok("POST", f"/v1/approvals/{beyond['approval']}", {"decision": "deny"})
    assert state_of([each async for each in watching][-1].status_update) == "completed"


@pytest.mark.settings(egress={"allow": ["127.0.0.1"], "deny": ["refused.test"]})
async def test_push_outlives_a_restart_and_ends_with_its_credential_or_user(stack, connect):
    heard = []

    async def hear(request):
        task = (await request.json())["task"]
        proof = request.headers["X-A2A-Notification-Token"], request.headers["Authorization"]
        heard.append((task["id"], task["status"]["state"], *proof))
        return web.Response()

    async def kept():
        database = await asyncpg.connect(stack.settings.postgres_url.get_secret_value())
        async with AsyncExitStack() as closing:
            closing.push_async_callback(database.close)
            return {row["run"] for row in await database.fetch("SELECT run FROM gateway.a2a_push")}

    app = web.Application()
    app.router.add_post("/", hear)
    await stack.up(CURIOUS, BOSS)
    await stack.start("memory")
    acme = Holder(stack, TOKENS["acme"])
    key = await acme.key(roles=["product"])
    client, revoked = await connect("boss", polling=True), await connect("boss", key.token)
    async with Server(app) as receiver:
        proof = wire.AuthenticationInfo(scheme="Bearer", credentials="c")
        config = {"url": str(receiver.make_url("/")), "token": "t", "authentication": proof}
        push = wire.TaskPushNotificationConfig(**config)
        for wrong in ({"url": "https://refused.test/"}, {"url": "file:///x"}, {"token": "a\nb"}):
            with pytest.raises(errors.InvalidParamsError):
                await send(client, "Hi.", push=wire.TaskPushNotificationConfig(**config | wrong))

        task = await send(client, "Hi.", push=push)
        lapsed, erased = (
            await send(revoked, "Hi.", push=push),
            await send(client, "Hi.", {"user": "ann"}),
        )
        added = await client.create_task_push_notification_config(
            wire.TaskPushNotificationConfig(task_id=erased.id, **config)
        )
        which = wire.GetTaskPushNotificationConfigRequest(task_id=erased.id, id=added.id)
        assert await client.get_task_push_notification_config(which) == added and not added.token
        with pytest.raises(errors.TaskNotFoundError):
            await (await connect("boss", TOKENS["globex"])).get_task_push_notification_config(which)
        await eventually(lambda: len(heard) == 3)
        assert {each[1:] for each in heard} == {("TASK_STATE_INPUT_REQUIRED", "t", "Bearer c")}

        await acme.revoke(key)
        await acme.ok("DELETE", "/v1/users/ann")
        assert await kept() == {task.id, lapsed.id}
        await stack.stop("gateway")
        await stack.start("gateway")
        for each in (lapsed, task):
            await send(client, "Red.", task_id=each.id)

        async def is_over():
            return not await kept() and len(heard) > 3

        await eventually(is_over)
        assert heard[3:] == [(task.id, "TASK_STATE_COMPLETED", "t", "Bearer c")]


def test_nothing_starts_with_the_libraries():
    program = (
        "import sys, tailrace.a2a, tailrace_gateway.server;"
        "print('a2a' in sys.modules or 'ag_ui' in sys.modules)"
    )
    assert printed_by(program) == ["False"]
