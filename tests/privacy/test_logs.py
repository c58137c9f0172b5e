"""Planted secrets and identifiers reach no log of a real deployment."""

import asyncio
import json
import re

import aiohttp
import nats

from tailrace import Client, TailraceError
from tailrace_schemas import subjects
from tests.guards.samples import KEY
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import HttpError, call
from tests.support.stack import STRUCTURED, task_event

SECRET, MODEL_KEY = "open sesame wide", "swordfish-in-the-pond"
USER = "ada.lovelace@example.com"
IDENTIFIERS = ["4242424242424242", "DE89370400440532013000", "+1 415 867 5309", "93.184.216.34"]
TEXT = ", ".join([USER, KEY, *IDENTIFIERS, "SSN 536-22-8726"])
PLANTED = ["sesame", "swordfish", "lovelace", KEY, "536-22-8726", *IDENTIFIERS]
WAYS = ["arguments", "a number", "a library", "a group", "a traceback", "a print", "an error"]
WAYS += ["a warning", "a callback", "a thread", "an exception"]

CONFIG = """
app = "tests.privacy.careless"
[models.smart]
api = "openai-chat"
model = "m"
base_url = "{url}"
api_key_env = "MODEL_KEY"
price = {{ input = "1", output = "1" }}
[tenants.acme.secrets]
bank = {{ file = "bank.txt" }}
"""


def script(conversation):
    ending = json.loads(conversation.prompt)["text"].split()[0]
    if ending == "reject":
        return HttpError(400, f"Cannot take {TEXT} with the key {MODEL_KEY}")
    return call("blab", text=USER, ending=ending) if conversation.turn == 0 else TEXT


async def send_bad_tasks(deployment):
    events = [task_event("careless", {TEXT: TEXT}, id=USER, user=USER), task_event(USER, TEXT)]
    events += [task_event("careless", **{USER: 1}), task_event("careless") | {"type": TEXT}]
    bodies = [TEXT.encode(), *(json.dumps(event).encode() for event in events)]
    tenant = await nats.connect(deployment.nats_url())
    results = await tenant.subscribe("tailrace.results.*")
    async with aiohttp.ClientSession(deployment.gateway, headers=deployment.headers()) as http:
        for body in bodies:
            await tenant.jetstream().publish(subjects.TASKS, body, headers={"About": TEXT})
            assert json.loads((await results.next_msg(30)).data)["data"]["status"] == "failed"
            assert (await http.post("/v1/tasks", data=body, headers=STRUCTURED)).status >= 400
        await http.get(f"/v1/runs/{USER}", params={"user": TEXT})
        await http.get("/v1/runs", params={"user": USER, "after": TEXT, "agent": TEXT})
        await http.get("/v1/runs", headers={"Authorization": f"Bearer {KEY}"})
    await tenant.close()


async def test_nothing_planted_is_logged(deployment):
    (deployment.folder / "bank.txt").write_text(SECRET + "\n")
    env = {"MODEL_KEY": MODEL_KEY, "TAILRACE_LOG_LEVEL": "debug"}
    async with FakeOpenAI(script, api_key=MODEL_KEY) as provider:
        deployment.write(CONFIG.format(url=provider.base_url))
        dev = await asyncio.to_thread(deployment.dev, without=["memory"], env=env)
        journals, failed = "", []
        async with Client(deployment.gateway, deployment.token()) as client:
            for ending in "return", "fail", "raise", "reject", "crash":
                who = {"user": USER, "session": f"{ending} {USER}", "context": {"about": TEXT}}
                run = await client.submit("careless", {"text": f"{ending} {TEXT}"}, **who)
                journals += str([event async for event in client.events(run)])
                try:
                    await client.result(run)
                except TailraceError:
                    failed.append(ending)
        await send_bad_tasks(deployment)
    await asyncio.to_thread(dev.stop, grace=20)

    assert failed == ["reject", "crash"]
    assert not re.search("sesame|swordfish", journals)
    logs = {path.stem: path.read_text() for path in deployment.folder.rglob("*.log")}
    assert {"nats", "postgres", "services", "runner-default", "own", "0-dev"} <= logs.keys()
    assert [way for way in WAYS if f"as {way}" not in logs["runner-default"]] == []
    assert [(name, it) for name, log in logs.items() for it in PLANTED if it in log] == []
    assert "as a line\n  CRITICAL forged \\x1b[2J" in logs["runner-default"]
