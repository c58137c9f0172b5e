"""What two tenants' products do with a deployment, using only nats-py and curl."""

import asyncio
import json
import subprocess
from contextlib import AsyncExitStack

import nats
import pytest

from tailrace_schemas.money import to_nanos
from tests.gateway.kit import Inbox, binary, kinds, publish, valid_event
from tests.support.stack import STRUCTURED, task_event
from tests.support.waiting import eventually

CONFIG = """
app = "agents"

[models.smart]
api = "openai-chat"
model = "{model}"
base_url = "{base_url}"
max_output_tokens = 512
price = {{ input = "3.00", output = "15.00" }}

[tenants.acme]
budget = {{ usd = "100", per = "month" }}

[tenants.globex]
"""


async def curl(deployment, path, headers=None, body=None, tenant="acme"):
    command = ["curl", "-sS", "--noproxy", "*", "-w", "\n%{http_code}", deployment.gateway + path]
    for name, value in (deployment.headers(tenant) | (headers or {})).items():
        command += ["-H", f"{name}: {value}"]
    command += ["-d", body] if body else []
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    answer, _, status = done.stdout.rpartition(b"\n")
    return int(status), json.loads(answer)


async def serve_products(deployment, agents, base_url, model):
    """Run four tasks of the agent `support`, one by each way in. Return results and usage."""
    deployment.write(config=CONFIG.format(base_url=base_url, model=model), agents=agents).dev()
    for name in ("shop", "warehouse"):
        made = deployment.cli("consumer", "add", name, "--tenant", "acme", "--json")
    stream = json.loads(made.stdout)["stream"]

    async with AsyncExitStack() as closing:

        async def connect(tenant):
            client = await nats.connect(deployment.nats_url(tenant))
            closing.push_async_callback(client.close)
            return client

        acme, globex, warehouse = [await connect(name) for name in ("acme", "globex", "acme")]
        await warehouse.jetstream().pull_subscribe_bind("warehouse", stream)
        await warehouse.close()
        shop = await acme.jetstream().pull_subscribe_bind("shop", stream)
        live = await Inbox.on(acme, "tailrace.results.support")
        progress = await Inbox.on(acme, "tailrace.progress.*")
        overheard = await Inbox.on(globex, ">")

        results = await _by_each_door(deployment, acme, live)
        assert [result["status"] for result in results] == ["completed"] * 4, results
        assert [result["context"] for result in results] == [{"n": n} for n in range(4)]
        assert await _consumed(shop) == results
        back = await connect("acme")
        late = await back.jetstream().pull_subscribe_bind("warehouse", stream)
        assert await _consumed(late) == results

        await eventually(lambda: kinds(progress.events).count("run.completed") == 4)
        for result in results:
            _check_progress(progress, result)
        assert overheard.messages == []
        await _check_other_tenant(deployment, globex, stream, results[0]["run_id"])

    _, usage = await curl(deployment, "/v1/usage")
    assert to_nanos(usage["spent_usd"]) == sum(to_nanos(result["cost_usd"]) for result in results)
    assert to_nanos(usage["held_usd"]) == 0
    return results, usage


async def _by_each_door(deployment, client, live):
    question = {"text": "Where is order A1?"}
    tasks = [task_event("support", question, user="ann", context={"n": n}) for n in range(4)]
    await publish(client, tasks[0], headers=None)
    await eventually(lambda: live.messages, timeout=180)
    headers, body = binary(tasks[1])
    await publish(client, body, headers)
    await eventually(lambda: live.messages[1:], timeout=180)

    results = [event["data"] for event in live.events]
    for headers, body in [(STRUCTURED, json.dumps(tasks[2])), binary(tasks[3])]:
        status, accepted = await curl(deployment, "/v1/tasks", headers, body)
        assert status == 202, accepted
        results.append((await curl(deployment, f"/v1/runs/{accepted['run_id']}?wait=60"))[1])
    assert [event["data"] for event in await live.take(4)] == results
    assert [result["task_id"] for result in results] == [task["id"] for task in tasks]
    return results


async def _consumed(consumer):
    results = []
    while (await consumer.consumer_info()).num_pending:
        [message] = await consumer.fetch(1, timeout=10)
        results.append(valid_event(message)["data"])
        await message.ack_sync()
    return results


def _check_progress(progress, result):
    subject = f"tailrace.progress.{result['run_id']}"
    events = [valid_event(message) for message in progress.messages if message.subject == subject]
    assert [event["ordinal"] for event in events] == list(range(1, len(events) + 1))
    assert {(event["tenant"], event["user"]) for event in events} == {("acme", "ann")}
    assert kinds(events)[0] == "run.accepted" and events[-1]["data"] == result


async def _check_other_tenant(deployment, client, stream, run):
    with pytest.raises(nats.errors.Error):
        stolen = await client.jetstream(timeout=0.5).pull_subscribe_bind("shop", stream)
        await stolen.consumer_info()
    with pytest.raises(nats.errors.Error):
        await stolen.fetch(1, timeout=0.5)
    for path in (f"/v1/runs/{run}", f"/v1/runs/{run}/events"):
        assert (await curl(deployment, path, tenant="globex"))[0] == 404
    assert (await curl(deployment, "/v1/runs", tenant="globex"))[1]["runs"] == []
    assert (await curl(deployment, "/v1/consumers", tenant="globex"))[1]["consumers"] == []
    assert to_nanos((await curl(deployment, "/v1/usage", tenant="globex"))[1]["spent_usd"]) == 0
