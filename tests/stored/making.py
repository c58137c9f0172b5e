"""Makes this release's stored state. `scripts/keep-state` runs it; `make test` does not."""

import gzip
import hashlib
import io
import json
import socket
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
from msgspec import structs

from tailrace import Client
from tailrace.bus import connect
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.state import RunState
from tailrace.memory import Document, Fact
from tailrace.recorder import Recorder
from tailrace_cli.backup.archive import tail_of
from tailrace_cli.backup.saving import back_up
from tailrace_cli.backup.tables import migrations_of
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas import facts, names, proxied, routes
from tailrace_schemas.conversation import Reply, ToolCall, ToolSpec
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.events import FACT_TYPES
from tailrace_schemas.remembering import Term
from tailrace_schemas.spending import Charge, Held
from tailrace_schemas.trace import traceparent_for
from tests.backup.kit import ledger_agrees
from tests.stored.project import AGENTS, EXPECTED, RELEASES, settings_overrides  # noqa: F401
from tests.support.deployment import REPOSITORY
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

COMPOSED = names.run_id("composed")
ENDED = "completed", "failed", "cancelled"


@pytest.mark.no_replay("One of its journals is composed.")
async def test_make_it(stack, nats_server, tmp_path, monkeypatch):
    assert nats_server.version < (2, 10), "Use nats-server 2.9, whose backups every server takes."
    host = socket.gethostname()
    monkeypatch.setattr(socket, "gethostname", lambda: "runner")
    await stack.up(*AGENTS)
    await stack.start("memory")
    async with Client(stack.url, TOKENS["acme"]) as client:
        paths, token = await _keep_things(stack, client)
    waiting = await _run_agents(stack)
    await _compose_the_rest(stack)

    async def is_settled():
        usage, runs = await stack.ok("GET", "/v1/usage"), await _runs(stack)
        unfinished = {run["run_id"] for run in runs if run["status"] not in ENDED}
        is_whole = COMPOSED in {run["run_id"] for run in runs}
        return is_whole and not float(usage["held_usd"]) and unfinished == {*waiting.values()}

    await eventually(is_settled)
    events = {run["run_id"]: await stack.events(run["run_id"]) for run in await _runs(stack)}
    lacking = FACT_TYPES.keys() - {event["type"] for each in events.values() for event in each}
    assert not lacking, "Have an agent cause these, or add them to `_compose_the_rest`."
    paths += [f"/v1/runs/{run}" for run in events.keys() - waiting.values()]
    expected = {
        "token": token,
        "waiting": waiting,
        "entries": (await ledger_agrees(stack))["entries"],
        "answers": {path: await stack.ok("GET", path) for path in sorted(paths)},
        "events": events,
        "migrations": {
            schema: {
                name: hashlib.sha256(script.read_bytes()).hexdigest()
                for name, script in migrations_of(schema).items()
            }
            for schema in WITH_SCHEMAS
        },
    }
    await stack.down()
    await back_up(stack.settings, folder := tmp_path / "backup")
    (folder / EXPECTED).write_text(json.dumps(expected))
    _pack(folder, private=[REPOSITORY, tmp_path.parent, f"{Path.home()}/", f"{host}:"])


async def _runs(stack):
    return (await stack.ok("GET", "/v1/runs", limit=1000, children="true"))["runs"]


async def _keep_things(stack, client):
    """What is in no journal. Returns the paths that show it, and an API key."""
    await client.collection("handbook").add([Document("refunds", "Refunds take a week.")])
    ann = client.memory(user="ann")
    await ann.remember(Fact("Ann lives in Oslo.", "Ann", "lives in", "Oslo"))
    await ann.set_profile({"diet": "vegan"})
    await ann.set_working("basket", ["tea"])
    await client.vocabulary.define(Term("refund", "Money back.", ("rebate",)))
    await client.schedules.put("digest", "chat", "Sum up.", cron="@yearly")
    await stack.ok("POST", "/v1/schedules/digest/pause")
    room = await client.rooms.create(["chat"], {"ann": "owner"}, lead="chat")
    asked = await client.rooms.post(room.id, "Hello.", user="ann")
    assert [entry async for entry in client.rooms.answers(room.id, asked)]
    await stack.ok("PUT", "/v1/budgets", {"scope": "user", "name": "ann", "usd": "5"})
    rule = {"name": "no-tea", "guard": "content", "terms": ["oolong"], "action": "block"}
    await stack.ok("PUT", "/v1/guard/policy", {"rules": [rule]})
    await stack.ok("PUT", "/v1/consumers/shop", {})
    key = await stack.ok("POST", "/v1/keys", {"name": "shop", "roles": ["product"]})
    paths = ["/v1/collections", "/v1/vocabulary", "/v1/guard/policy", "/v1/keys"]
    return [*paths, f"/v1/rooms/{room.id}", "/v1/consumers"], key["token"]


async def _run_agents(stack):
    """Returns the runs that are left waiting."""
    for agent in ("planner", "diarist", "chat"):
        await stack.result(await stack.submit(agent, "Refunds?", user="ann", session=agent))
    await stack.result(regretted := await stack.submit("regretful"))
    await stack.result(
        (await stack.ok("POST", f"/v1/runs/{regretted}/fork", {"step": 1}))["run_id"]
    )

    nagging = await stack.submit("nagger")

    async def has_escalated():
        return any("escalated" in event["type"] for event in await stack.events(nagging))

    await eventually(has_escalated)
    await stack.ok("POST", f"/v1/runs/{nagging}/cancel")
    await stack.reaches(resolved := await stack.submit("wirer"), "outcome_unknown")
    await stack.ok("POST", f"/v1/runs/{resolved}/resolve", {"outcome": "happened"})

    waiting = {agent: await stack.submit(agent) for agent in ("signer", "wirer")}
    await stack.reaches(waiting["signer"], "waiting")
    await stack.reaches(waiting["wirer"], "outcome_unknown")
    await stack.result(resolved)
    await stack.ok("POST", "/v1/switches", {"agent": "chat"}, who="operator")
    return waiting | {
        "chat": await stack.submit("chat", "Still there?", user="ann", session="chat")
    }


async def _compose_the_rest(stack):
    """One journal with the facts that take a crash, a long history or a coding agent to cause.

    It is large enough to be stored as a payload.
    """
    away = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, "The provider is away.")
    route = routes.Route("native", "native", "smart", "read-only")
    routing = routes.Routing(
        "review", "pr_review", "fail", "missing", "native", route, "coding-strong", "read-only",
        60.0, {"native": "available"}, (routes.Rejection("codex", "missing"),),
    )  # fmt: skip
    held = Held(f"{COMPOSED}.1", "0.01", "model", "scripted")
    charge = Charge(held.id, "0.002", "model", "scripted")
    second = structs.replace(held, id=f"{COMPOSED}.2")
    look = ToolSpec("look", "Look.", {"type": "object"}, "read")
    limits = facts.Limits(9, 9, 2, 3)
    past = [
        facts.RunAccepted(task_id="composed", task_source="/tests", pool="default", input="Hi."),
        facts.RunClaimed("runner:1", 1, 1, "1", 60.0),
        facts.RunIsolated(alone=True),
        facts.GuardRuled("input", "redact", "tenant@1", "contacts", ("email",)),
        facts.RunStarted("a", "Help.", "Hi.", (look,), None, limits, "1", fallbacks=("b",)),
        facts.ModelRequested(1, held),
        facts.ModelFailed(away, charge),
        facts.ModelSwitched("b", away),
        facts.ModelReplied(Reply("tool_calls", calls=(ToolCall("c1", "look", "{}"),)), 5),
        proxied.ProxyRequested(0, "b", second, {"messages": proxied.Piece(("Hi.",))}),
        proxied.ProxyAnswered(structs.replace(charge, hold=second.id), 5, Reply("end", "Hello.")),
        routes.RouteDecided(routing, None, None),
        facts.MemoryForgotten(),
        facts.EmbeddingCounted("0"),
        facts.ToolFinished(0, "look", "ok", "sky " * 200_000, False, quarantined=True),
        facts.ValuesExtracted(0, "A blue sky.", ok=True),
        facts.ResultsStored((facts.StoredResult(2, "r1", 6, " (cut)"),), 1000),
        facts.HistoryCompacted(3, "It looked."),
        facts.ModelReplied(Reply("end", "?"), 5),
        facts.OutputRejected("Answer in words."),
        facts.MessageAdded("Be brief.", "ann"),
        facts.RunReleased("model_step", None),
        facts.RunAdvanced("ann"),
        facts.RunMoved("ann"),
    ]
    async with connect(stack.settings, "test") as bus:
        state = RunState("acme", "", COMPOSED, "chat", traceparent_for(COMPOSED, None))
        recorder = Recorder(JetStreamJournal(bus), state)
        for fact in past:
            recorder.record(fact)
        recorder.end(output="Blue.")
        await recorder.commit()


def _pack(folder, private):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for file in sorted(folder.iterdir()):
            data = text = file.read_bytes()
            if file.suffix == ".gz":
                text = gzip.decompress(data)
            elif file.suffix == ".s2":
                text = tail_of(file, 1 << 30)
            assert not [each for each in private if str(each).encode() in text], file.name
            entry = tarfile.TarInfo(file.name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    RELEASES.mkdir(exist_ok=True)
    kept = RELEASES / f"{version('tailrace')}.tar.gz"
    kept.write_bytes(gzip.compress(packed.getvalue(), mtime=0))
