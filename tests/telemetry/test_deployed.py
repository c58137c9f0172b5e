"""Traces, metrics, health and logs of real processes."""

import asyncio
import json
import os
import re
import signal
import urllib.error
import urllib.request
from collections import Counter
from contextlib import suppress

import nats
import psutil
import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from tailrace import Client, TailraceError
from tailrace.memory import Document
from tailrace_schemas import subjects
from tests.memory import fake_embeddings
from tests.privacy.test_logs import MODEL_KEY, PLANTED, SECRET, TEXT, USER
from tests.support.collector import Collector, as_dict
from tests.support.deployment import Deployment
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import HttpError, call
from tests.support.stack import task_event
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
MODEL = """
[models.{alias}]
api = "openai-chat"
model = "m-{alias}"
base_url = "{url}"
api_key_env = "MODEL_KEY"
price = {{ input = "1", output = "1" }}
"""
CONFIG = """
app = "tests.telemetry.traced"
[runner]
ack_wait = 2
[tenants.acme.secrets]
bank = { file = "bank.txt" }
"""
EMBEDDINGS = """
[memory.embeddings]
api = "openai"
model = "fake-small"
base_url = "{url}"
api_key_env = "EMBEDDING_KEY"
price = "0.10"
"""
NAME = "Zebulon Quibble"
"""No pattern finds it, so it stays out of spans only if nothing puts it in."""


def script(conversation):
    turns = {
        "consult": [call("ask_other_models", question="Well?"), call("stock")],
        "count": [call("stock")],
        "stay": [
            call("ask_person", question=f"Is it for {NAME}?"),
            call("book", guest=NAME, nights=NAME),
            call("book", guest=NAME, nights=9),
            call("book", guest=NAME, nights=8),
            call("draft", text=f"Greet {NAME}."),
        ],
        "overbook": [call("book", guest=NAME), call("book", guest="Ada"), HttpError(400, "No.")],
        "blab": [call("blab", text=USER), call(USER), HttpError(400, f"{TEXT} {MODEL_KEY}")],
    }.get(conversation.prompt.split()[0], [])
    return turns[conversation.turn] if conversation.turn < len(turns) else f"Done, {NAME}."


class World:
    def __init__(self, deployment, collector):
        self.deployment, self.collector = deployment, collector
        self.env = collector.env | {"MODEL_KEY": MODEL_KEY, "TAILRACE_LOG_FORMAT": "json"}
        self.env["EMBEDDING_KEY"] = fake_embeddings.KEY
        self.hang = deployment.folder / "hang"

    async def serve(self, service):
        setattr(
            self, service, await asyncio.to_thread(self.deployment.serve, service, env=self.env)
        )

    async def hung(self, text, **options):
        """A run that is in the middle of `stock`, whose own span has been exported."""
        self.hang.touch()
        before = len(self.collector.named("query"))
        run = await self.client.submit("clerk", text, **options)
        await eventually(lambda: len(self.collector.named("query")) > before)
        return run

    async def tree(self, run, *awaited):
        """Its trace's (parent, child) names, once that is connected and has these."""

        def look():
            self.collector.root_of(run[4:])
            spans = [span for span in self.collector.trace(run[4:]) if span.parent]
            pairs = Counter((self.collector.parent_of(span).name, span.name) for span in spans)
            assert pairs >= Counter(awaited), pairs
            return pairs

        pairs = await eventually(look)
        assert [span.raw for span in self.collector.spans if NAME in str(span.raw)] == []
        return pairs

    async def first_span(self, run, name):
        def look():
            return [span for span in self.collector.trace(run[4:]) if span.name.startswith(name)]

        return (await eventually(look))[0]

    def log(self, name):
        [path] = self.deployment.state.rglob(f"{name}.log")
        return path.read_text()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def world(tmp_path_factory):
    with Collector() as collector, Deployment(tmp_path_factory.mktemp("traced")) as deployment:
        world = World(deployment, collector)
        embeddings = fake_embeddings.FakeEmbeddings()
        async with FakeOpenAI(script, api_key=MODEL_KEY) as provider, embeddings:
            models = [MODEL.format(alias=a, url=provider.base_url) for a in ("smart", "other")]
            deployment.write(CONFIG + "".join(models) + EMBEDDINGS.format(url=embeddings.base_url))
            (deployment.folder / "bank.txt").write_text(SECRET)
            await asyncio.to_thread(deployment.dev, without=["runner"], env=world.env)
            await world.serve("runner")
            async with Client(deployment.gateway, deployment.token()) as world.client:
                yield world


async def get(log, path):
    url = re.findall(r"Metrics and health: (http://[\d.:]+)", log)[-1] + path

    def fetch():
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as answer:
            return answer.status, answer.read().decode()

    return await asyncio.to_thread(fetch)


async def total(log, name, **labels):
    families = text_string_to_metric_families((await get(log, "/metrics"))[1])
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def test_a_run_with_a_child_and_a_crash_is_one_trace(world):
    collector, traceparent = world.collector, f"00-{TRACE}-{CALLER}-01"
    run = await world.hung("consult", user="ada", session="s", traceparent=traceparent)
    await eventually(lambda: collector.named("guard output"))  # The child's: a kill could lose it.
    world.runner.kill()
    world.hang.unlink()
    await world.serve("runner")
    result = await world.client.result(run)
    await eventually(
        lambda: len(collector.named("query")) == len(collector.named("guard output")) == 2
    )
    root = await eventually(lambda: collector.root_of(TRACE))

    assert {span.trace for span in collector.spans} == {TRACE}
    assert (root.name, root.parent) == ("invoke_agent clerk", CALLER)
    assert root.attributes["tailrace.cost"] == float(result.cost_usd) > 0
    [child] = [span for span in collector.named("invoke_agent clerk") if span is not root]
    assert collector.parent_of(child) is root
    assert [collector.parent_of(span) for span in collector.named("chat m-other")] == [child]
    assert {(span.service.removeprefix("tailrace-"), span.name) for span in collector.spans} >= {
        ("gateway", "accept task"),
        ("gateway", "wait queue"),
        ("gateway", "wait children"),
        ("guardrail", "guard input"),
        ("ledger", "reserve budget"),
        ("runner", "execute_tool ask_other_models"),
        ("runner", "query"),
    }
    [tool] = collector.named("execute_tool stock")
    assert tool in map(collector.parent_of, collector.named("guard tool_result"))
    assert [collector.parent_of(span) for span in collector.named("query")] == [tool, tool]
    assert [event.name for event in tool.raw.events] == ["interrupted", "attempt"]
    resumes = [span.attributes.get("error.type") for span in collector.named("resume")]
    assert resumes == ["runner_lost", None]

    chats = collector.named("chat m-smart")
    assert [chat.attributes["tailrace.step"] for chat in chats] == [1, 2, 3]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m-smart",
        "gen_ai.response.finish_reasons": ["tool_calls"],
        "gen_ai.agent.name": "clerk",
        "gen_ai.conversation.id": "s",
        "user.id": "ada",
        "tailrace.tenant": "acme",
        "tailrace.run.id": run,
        "tailrace.cost.currency": "USD",
        "tailrace.cache.status": "miss",
    }
    said = chats[0].attributes
    assert {key: said.get(key) for key in expected} == expected
    assert said["gen_ai.agent.version"] and said["tailrace.prompt.version"]
    calls = [*chats, *collector.named("chat m-other")]
    tokens = sum(span.attributes["gen_ai.usage.input_tokens"] for span in calls)
    assert tokens == result.usage.input_tokens > 0

    lines = [json.loads(line) for line in world.runner.output().splitlines()]
    [line] = [line for line in lines if line["message"] == "counting"]
    ids = {"run_id": run, "tenant": "acme", "trace_id": TRACE, "span_id": tool.id, "shelf": 7}
    assert ids.items() <= line.items()


async def test_nothing_planted_is_in_a_span_or_a_metric(world):
    collector, who = world.collector, {"user": USER, "session": USER, "context": {"a": TEXT}}
    run = await world.client.submit("clerk", f"blab {TEXT}", id=USER, **who)
    with pytest.raises(TailraceError):
        await world.client.result(run)
    # On a busy machine a run can change hands, or the gateway's lead, and a span then comes twice.
    own, root, call = [
        await world.first_span(run, name)
        for name in ("blab", "invoke_agent clerk", "execute_tool blab")
    ]

    assert (root.parent, root.attributes["error.type"]) == ("", "model_rejected")
    assert (own.parent, call.parent) == (call.id, root.id)
    assert "ValueError" in call.raw.status.message
    assert as_dict(own.raw.events[1].attributes)["exception.type"] == "ValueError"
    assert (own.attributes["n"], own.attributes["card"][:9]) == (7, "[REDACTED")
    sent = b"".join(body for _, body in collector.requests).decode(errors="replace")
    for log in world.runner.output(), world.log("services"):
        sent += log + (await get(log, "/metrics"))[1]
    assert [planted for planted in (*PLANTED, "hunter2") if planted in sent] == []


async def test_a_refused_task_is_not_quoted_in_its_span(world):
    tenant = await nats.connect(world.deployment.nats_url())
    results = await tenant.subscribe("tailrace.results.*")
    event = task_event("clerk", **{f"{'x ' * 24}{USER}": 1})  # The error cuts it before `.com`.
    await tenant.jetstream().publish(subjects.TASKS, json.dumps(event).encode())
    result = json.loads((await results.next_msg(30)).data)["data"]
    await tenant.close()
    assert "lovelace" in result["error"]["message"]
    root = await world.first_span(result["run_id"], "invoke_agent")
    assert root.attributes["error.type"] == "invalid_task" and "lovelace" not in str(root.raw)


async def test_people_and_proxied_calls_are_spans_that_quote_nobody(world):
    client, run = world.client, await world.client.submit("host", f"stay {NAME}")

    async def asked():
        pending = (await client.approvals.pending(run=run)).approvals
        return pending and pending[0].id

    await client.approvals.answer(await eventually(asked), f"Yes, {NAME}.")
    await client.approvals.deny(await eventually(asked), f"Not {NAME}.")
    await client.approvals.approve(await eventually(asked), arguments={"guest": NAME})
    await client.result(run)
    await world.tree(run, ("execute_tool draft", "chat m-other"))

    spans = world.collector.trace(run[4:])
    waits = [(s.name, s.attributes.get("tailrace.approval.status")) for s in spans]
    assert [wait for wait in waits if wait[1]] == [
        ("wait question", "answered"),
        ("wait approval", "denied"),
        ("wait approval", "approved"),
    ]
    errors = [span.attributes.get("error.type") for span in spans]
    assert list(filter(None, errors)) == ["invalid", "denied"]
    [proxied] = [span.attributes for span in spans if span.name == "chat m-other"]
    assert proxied["gen_ai.provider.name"] == "openai" and proxied["tailrace.cost"] > 0


async def test_each_undo_is_a_span_and_a_fork_hangs_under_its_origin(world):
    run = await world.client.submit("host", f"overbook {NAME}")
    with pytest.raises(TailraceError):
        await world.client.result(run)
    pairs = await world.tree(run, *[("execute_tool undo_book", "unbook")] * 2)
    for name in "execute_tool book", "execute_tool undo_book":
        assert pairs["invoke_agent host", name] == 2

    await world.client.result(run := await world.client.submit("clerk", "count"))
    await world.client.result(fork := await world.client.fork(run, message=f"And {NAME}?"))
    await world.tree(run, ("invoke_agent clerk", "invoke_agent clerk"))

    def its_own_spans():  # Batches may arrive in any order.
        own = [s for s in world.collector.spans if s.attributes.get("tailrace.run.id") == fork]
        own.sort(key=lambda span: span.name)
        assert [s.name for s in own] == [
            "chat m-smart",
            "claim",
            "invoke_agent clerk",
            "wait queue",
        ]
        return own

    _, _, root, _ = own = await eventually(its_own_spans)
    assert {span.trace for span in own} == {run[4:]}
    assert root.attributes["tailrace.run.origin"] == run


async def test_a_rooms_turn_names_its_room(world):
    room = await world.client.rooms.create(["host"], {"ann": "owner"})
    await world.client.rooms.post(room.id, f"@host hello, {NAME}", user="ann")

    def turn():
        runs = world.collector.named("invoke_agent host")
        in_room = [s.attributes for s in runs if s.attributes.get("tailrace.room.id") == room.id]
        return in_room and in_room[0]["tailrace.run.id"]

    await world.tree(await eventually(turn), ("invoke_agent host", "gateway hear"))


async def test_memory_retrieval_and_their_embeddings_are_in_the_runs_trace(world):
    await world.client.collection("manuals").add([Document("kettle", f"{NAME} descales it.")])
    await world.client.memory(user="ann").remember(f"Ann knows {NAME}.")
    ingested = await eventually(lambda: world.collector.named("embeddings fake-small"))
    assert {span.parent for span in ingested} == {""}

    run = await world.client.submit("librarian", f"Who is {NAME}?", user="ann")
    await world.client.result(run)
    await world.tree(
        run,
        ("invoke_agent librarian", "retrieval manuals"),
        ("invoke_agent librarian", "memory remember"),
        ("retrieval manuals", "embeddings fake-small"),
        ("retrieval manuals", "reserve budget"),
        ("memory recall", "embeddings fake-small"),
    )
    spans = {span.name: span.attributes for span in world.collector.trace(run[4:])}
    assert spans["retrieval manuals"]["tailrace.memory.found"] == 1
    assert spans["memory recall"]["tailrace.memory.found"] == 1
    assert spans["embeddings fake-small"]["tailrace.cost"] > 0


async def test_a_trace_that_the_product_does_not_sample_has_no_spans(world):
    unsampled = f"00-{'ab' * 16}-{CALLER}-00"
    await world.client.result(await world.client.submit("clerk", "count", traceparent=unsampled))
    await world.client.result(later := await world.client.submit("clerk", "count"))
    await eventually(lambda: "query" in [s.name for s in world.collector.trace(later[4:])])
    await eventually(lambda: world.collector.root_of(later[4:]))
    assert world.collector.trace("ab" * 16) == []


async def test_every_service_has_metrics_and_the_gateways_port_has_none(world):
    services, runner = world.log("services"), world.runner.output()
    done = {"name": "tailrace_runs_total", "tenant": "acme", "status": "completed"}
    before = await total(services, **done)
    run = await world.hung("count")
    assert await total(services, "tailrace_open_runs", status="running") == 1
    assert await total(runner, "tailrace_runner_slots", state="used") == 1
    world.hang.unlink()
    await world.client.result(run)
    assert await total(services, **done) == before + 1
    await eventually(lambda: total(services, "tailrace_cost_usd_total", item="m-smart"))
    assert await total(services, "tailrace_tokens_total", type="input")
    assert await total(services, "tailrace_holds_total", decision="granted")
    assert await total(services, "tailrace_guard_verdicts_total", stage="input", action="allow")
    assert await total(services, "tailrace_http_seconds_count", route="/v1/tasks", status="202")
    assert await total(runner, "tailrace_model_seconds_bucket", le="+Inf", model="m-smart")
    assert await total(runner, "tailrace_tool_seconds_count", tool="stock", outcome="ok")
    assert (await get(f"Metrics and health: {world.deployment.gateway}", "/metrics"))[0] == 404


async def test_a_new_leader_goes_on_with_a_trace(world):
    run = await world.hung("count")
    await eventually(lambda: "chat m-smart" in [s.name for s in world.collector.trace(run[4:])])
    os.kill(world.deployment.pids["services"], signal.SIGKILL)
    await eventually(lambda: world.log("services").count("Ready:") == 2, timeout=60)
    world.hang.unlink()
    await world.client.result(run)
    [root] = await eventually(
        lambda: [s for s in world.collector.trace(run[4:]) if s.name == "invoke_agent clerk"]
    )

    def has_each_step_once():
        # What the old leader sent after it last saved its place comes again, with the same ids.
        steps = {s.id: s.name for s in world.collector.trace(run[4:]) if s.parent == root.id}
        counts = Counter(steps.values())
        assert (counts["chat m-smart"], counts["execute_tool stock"], counts["claim"]) == (2, 1, 1)
        return True

    await eventually(has_each_step_once)


async def test_an_outage_or_a_drain_ends_readiness_but_not_liveness(world):
    runner, services = world.runner.output(), world.log("services")
    assert await get(runner, "/readyz") == await get(services, "/readyz") == (200, "ok\n")
    os.kill(world.deployment.pids["nats"], signal.SIGSTOP)
    try:
        assert await get(services, "/readyz") == (503, "NATS is not answering\n")
        assert await get(services, "/healthz") == (200, "ok\n")
    finally:
        os.kill(world.deployment.pids["nats"], signal.SIGCONT)
    assert await get(services, "/readyz") == (200, "ok\n")

    postmaster = psutil.Process(world.deployment.pids["postgres"])
    postmaster.suspend()
    frozen = [postmaster]
    try:
        for backend in postmaster.children():
            with suppress(psutil.NoSuchProcess):
                backend.suspend()
                frozen.append(backend)
        assert await get(services, "/readyz") == (503, "Postgres is not answering\n")
        assert await get(services, "/healthz") == await get(runner, "/readyz") == (200, "ok\n")
    finally:
        for process in reversed(frozen):
            process.resume()

    async def is_ready():
        return await get(services, "/readyz") == (200, "ok\n")

    await eventually(is_ready)

    await world.hung("count")
    world.runner.ask_to_stop()
    await eventually(lambda: "Draining" in world.runner.output())
    assert await get(runner, "/readyz") == (503, "draining\n")
    assert await get(runner, "/healthz") == (200, "ok\n")
    world.hang.unlink()
    assert await asyncio.to_thread(world.runner.wait, 30) == 0
