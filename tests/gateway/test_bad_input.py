import asyncio
import json
import re
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel, ConfigDict, Field

from tailrace_schemas import subjects
from tailrace_schemas.task import MAX_TASK_BYTES
from tests.gateway.kit import (
    REPOSITORY,
    Inbox,
    Ticket,
    binary,
    echo,
    intake_drains,
    listed,
    publish,
)
from tests.guards.samples import KEY, VISA, noise
from tests.support.stack import task_event

CASES = REPOSITORY.parent / "shared/data/cloudevents/cases.jsonl"
BATCH = {"Content-Type": "application/cloudevents-batch+json"}


def written(id, input, agent="echo", **data):
    """A task whose input is this JSON text."""
    event = json.dumps(task_event(agent, "@", id=id, **data)).encode()
    return event.replace(b'"@"', input)


# The task's id, its body, the status, the code, and words that name the cause.
BAD = [
    ("cut", written("cut", b'"Hi."')[:-9], 400, "invalid_event", "not valid JSON"),
    ("", b"", 400, "invalid_event", "empty"),
    ("bytes", written("bytes", b'"\xff\xfe"'), 400, "invalid_event", "not valid JSON"),
    ("half", written("half", rb'"\ud800"'), 400, "invalid_event", "not valid JSON"),
    ("nan", written("nan", b"NaN"), 400, "invalid_event", "not valid JSON"),
    ("float", written("float", b"1e999"), 400, "invalid_event", "out of range"),
    ("digits", written("digits", b"9" * 50_000), 400, "invalid_event", "out of range"),
    ("who", written("who", b'""', "nobody"), 404, "unknown_agent", "no agent named 'nobody'"),
    ("wild", written("wild", b'""', "a.>"), 422, "invalid_task", "no agent can be named"),
    ("line", written("line", b'""', "echo\n"), 422, "invalid_task", "no agent can be named"),
    ("text", written("text", b"5"), 422, "invalid_input", '"string"'),
    ("fit", written("fit", b'{"subject": 1}', "typed"), 422, "invalid_input", "input.subject"),
    ("nul", written("nul", b'""', user="a\0b"), 422, "invalid_task", "user must be"),
    ("crlf", written("crlf", b'""', session="a\r\n"), 422, "invalid_task", "session must be"),
    ("usd", written("usd", b'""', budget={"usd": "-1"}), 422, "invalid_task", "budget"),
    ("time", written("time", b'""', timeout=1e30), 422, "invalid_task", "timeout"),
    ("typo", written("typo", b'""', "nobody", usr="a"), 422, "invalid_task", "'user'?"),
    ("big", written("big", b'"%b"' % (b"x" * MAX_TASK_BYTES)), 413, "too_large", "1048576"),
    ("deep", written("deep", b"[" * 200_000 + b"]" * 200_000), 413, "too_large", "64 levels"),
    ("ctx", written("ctx", b'""', context="x " * 40_000), 413, "too_large", "max_context_bytes"),
]


@pytest.fixture
async def up(stack):
    return await stack.up(echo(), echo("typed", input=Ticket))


async def test_http_names_the_cause_and_stores_nothing(up):
    for name, body, status, code, cause in BAD:
        answer = await up.offer(body)
        assert answer.problem == (status, code), name
        assert cause in answer.json["detail"], name
    await up.result(await up.submit("echo"))
    await listed(up, 1)


async def test_nats_gets_one_failed_result_that_names_the_cause(up, bus):
    client = await up.nats()
    inbox = await Inbox.on(client)
    for _, body, *_ in BAD:
        await publish(client, body)
    results = await inbox.by_task(len(BAD))
    for name, _, _, code, cause in BAD:
        assert (results[name]["status"], results[name]["error"]["code"]) == ("failed", code), name
        assert cause in results[name]["error"]["message"], name
    went_to = {json.loads(m.data)["data"]["task_id"]: m.subject for m in inbox.messages}
    assert went_to["fit"] == "tailrace.results.typed"
    assert {went_to[name] for name in ("", "who", "wild", "typo")} == {"tailrace.results._"}
    await intake_drains(bus)
    await listed(up, len(BAD), status="failed")


async def test_a_refused_task_can_be_corrected_and_sent_with_the_same_id(up):
    client = await up.nats()
    inbox = await Inbox.on(client)
    await publish(client, task_event("typed", {}, id="a", context={"order": 7}))
    [refused] = await inbox.take(1)
    assert refused["data"]["context"] == {"order": 7}
    await publish(client, task_event("typed", {"subject": "Hi."}, id="a"))
    assert (await inbox.take(2))[1]["data"]["status"] == "completed"


@pytest.mark.settings(tenants={"acme": {"rate": {"tasks": 1, "per": "hour"}, "max_queued": 1}})
async def test_bad_tasks_delay_no_good_one(up, bus):
    client = await up.nats()
    inbox = await Inbox.on(client)
    for _ in range(200):
        await publish(client, b"{")
    await publish(client, task_event("echo", id="good"))
    assert (await inbox.by_task(201))["good"]["status"] == "completed"
    await intake_drains(bus)


async def test_a_backlog_of_oversized_tasks_does_not_cut_the_gateway_off(up, bus, nats_server):
    await up.stop("gateway")
    client = await up.nats()
    inbox = await Inbox.on(client)
    for _ in range(60):
        await publish(client, b" " * (4_000_000))
    await up.start("gateway")
    assert {event["data"]["error"]["code"] for event in await inbox.take(60)} == {"too_large"}
    await intake_drains(bus)
    assert "slow consumer" not in nats_server.log.read_text().lower()


@pytest.mark.skipif(not CASES.exists(), reason="the shared CloudEvents cases are absent")
async def test_the_cloudevents_cases_are_judged_as_the_spec_judges_them(up):
    cases = [json.loads(line) for line in CASES.read_text().split("\n") if line]
    assert cases
    for case in cases:
        answer = await up.http("POST", "/v1/tasks", case["body"].encode(), headers=case["headers"])
        if case["mode"] == "batch" and json.loads(case["body"]) == []:
            assert (answer.status, answer.json) == (202, {"run_ids": []})
        else:
            expected = (422, "invalid_task") if case["valid"] else (400, "invalid_event")
            assert answer.problem == expected, case["name"]


async def test_an_id_in_a_header_must_be_percent_encoded(up):
    run = await up.submit("echo", id="é 1")
    headers, body = binary(task_event("echo", id="%C3%A9%201"))
    assert await up.ok("POST", "/v1/tasks", body, headers=headers) == {"run_id": run}
    raw = await up.http("POST", "/v1/tasks", body, headers=headers | {"ce-id": "é 1"})
    assert raw.problem == (400, "invalid_event")


async def test_no_header_of_a_nats_sender_stops_the_door(up, bus, nats_server):
    inbox = await Inbox.on(await up.nats())
    blocks = [
        b"NATS/1.0\r\n\r\n",
        b"NATS/1.0 503\r\n\r\n",
        b"NATS/1.0 100 Idle Heartbeat\r\n\r\n",
        b"NATS/1.0 408 Request Timeout\r\n\r\n",
        b"NATS/1.0 \xff\xfe\r\n\r\n",
        b"NATS/1.0 \r\n\r\n",
        b"NATS/1.0\r\nStatus: 100\r\nDescription: FlowControl Request\r\n\r\n",
        b"NATS/1.0\r\nno colon\r\n: no name\r\n\xff\x00: \xfe\r\n\r\n",
        b"NATS/1.0\r\nreply_to: out.globex.results.x\r\ntenant: globex\r\n\r\n",
        b"NATS/1.0\r\nce-specversion: 1.0\r\nce-id: \x00\xff\r\nce-source: %\r\n\r\n",
        b"NATS/1.0\r\ntraceparent: " + b"0" * 30_000 + b"\r\n\r\n",
    ]
    address = urlsplit(nats_server.tenant_url("acme"))
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    hello = {"user": address.username, "pass": address.password, "headers": True, "verbose": False}
    writer.write(b"CONNECT %b\r\n" % json.dumps(hello).encode())
    for block in blocks:
        for body in (b"", json.dumps(task_event("echo")).encode()):
            sizes = len(block), len(block + body)
            writer.write(b"HPUB tailrace.tasks %d %d\r\n%b\r\n" % (*sizes, block + body))
    writer.write(b"PING\r\n")
    await reader.readuntil(b"PONG")
    writer.close()

    assert len(await inbox.take(2 * len(blocks))) == 2 * len(blocks)
    await intake_drains(bus)
    assert (await up.result(await up.submit("echo")))["status"] == "completed"


async def test_text_stays_text(up):
    text = "a\0b\r\n\x1b[2J\u2028\\u0000'); DROP TABLE runs; -- *.> é😀"
    label = "\\u0000'\"%_\\ *.> é😀\u2028"
    run = await up.submit("echo", text, id=label, user=label, context={text: text})
    result = await up.result(run)
    assert (result["output"], result["context"], result["task_id"]) == (text, {text: text}, label)
    assert (await up.events(run))[-1]["data"] == result
    [row] = await listed(up, 1, user=label, status="completed")
    assert (row["user"], row["task_id"]) == (label, label)
    assert (await up.offer(task_event("echo", id="a\0"))).problem == (400, "invalid_event")


async def test_no_agent_version_can_stop_the_index(stack):
    await stack.up(echo(version="1\0"))
    await stack.submit("echo")
    await listed(stack, 1, status="completed")


async def test_control_characters_in_a_path_or_a_query_are_refused(up):
    for odd in ("%00", "a%0D%0Ab", "*", "%3E", "a.b", "a%20b", "%FF", "x" * 5000):
        for method, path in [
            ("GET", f"/v1/runs/{odd}?wait=1"),
            ("GET", f"/v1/runs/{odd}/events"),
            *(("POST", f"/v1/runs/{odd}/{verb}") for verb in ("cancel", "move", "continue")),
            ("PUT", f"/v1/consumers/{odd}"),
            ("DELETE", f"/v1/consumers/{odd}"),
            ("GET", f"/{odd}"),
        ]:
            assert (await up.http(method, path)).problem[0] in (400, 404), (method, path)
    for query in [
        {"user": "a\0"},
        {"agent": "a\0"},
        {"after": "20300101T000000.000000Z_\0"},
        {"after": "00010101T000000+2359_run"},
        {"limit": "9" * 30},
        {"status": "gone"},
        {"tenant": "globex"},
    ]:
        assert (await up.http("GET", "/v1/runs", **query)).problem == (400, "invalid_request")


async def test_huge_integers_keep_every_digit(up):
    huge = 10**400 + 1
    result = await up.result(await up.submit("typed", {"subject": "", "count": huge}, context=huge))
    assert (json.loads(result["output"])["count"], result["context"]) == (huge, huge)
    assert (await up.offer(task_event("typed", {"subject": huge}))).problem[1] == "invalid_input"


async def test_a_schema_that_only_python_can_read_is_left_to_the_runner(stack):
    class Code(BaseModel):
        code: str = Field(pattern=re.compile(r"(?a)\N{DIGIT ONE}+\Z"))

    await stack.up(echo(input=Code))
    assert (await stack.result(await stack.submit("echo", {"code": "11"})))["error"] is None
    refused = await stack.result(await stack.submit("echo", {"code": "2"}))
    assert refused["error"]["code"] == "invalid_input"


async def test_a_secret_is_neither_echoed_nor_stored(stack, bus, nats_server, caplog):
    class Strict(Ticket):
        model_config = ConfigDict(extra="forbid")
        notes: dict[str, int] | None = None

    await stack.up(echo(), echo("typed", input=Strict))
    short = "ghp" + "_" + noise(36)
    bad = [
        task_event("typed", {"subject": [KEY], "count": VISA}, context=KEY),
        task_event("typed", {"subject": "", KEY: 1}),
        task_event("typed", {"subject": "", "notes": {KEY: "x"}}),
        task_event("echo", **{short: 1}),
        task_event(short),
        task_event(short, user=""),
        task_event("echo") | {"type": short},
    ]
    said = [(await stack.offer(event)).body for event in bad]
    client = await stack.nats()
    inbox = await Inbox.on(client)
    for event in [*bad, task_event("echo", f"Use {KEY} and {VISA}.", context={"key": KEY})]:
        await publish(client, event)
    await inbox.take(len(bad) + 1)

    said += [message.data for message in inbox.messages] + [caplog.text.encode()]
    journals = [*nats_server.folder.glob("**/streams/JOURNAL_*/msgs/*.blk")]
    assert journals
    for text in [*said, *(file.read_bytes() for file in journals)]:
        assert noise(20).encode() not in text and VISA.encode() not in text, text
    await intake_drains(bus)
    assert (await bus.stream_state(subjects.intake_stream("acme")))["bytes"] == 0


async def test_a_batch_may_be_larger_than_a_task_and_names_its_bad_member(up):
    tasks = [task_event("echo", "x " * 200_000) for _ in range(3)]
    runs = (await up.ok("POST", "/v1/tasks", tasks, headers=BATCH))["run_ids"]
    assert [(await up.result(run))["task_id"] for run in runs] == [task["id"] for task in tasks]
    refused = await up.http("POST", "/v1/tasks", [tasks[0], task_event("nobody")], headers=BATCH)
    assert refused.problem == (404, "unknown_agent") and "index 1" in refused.json["detail"]
    assert (await up.http("POST", "/v1/tasks", tasks * 4, headers=BATCH)).problem[0] == 413
