"""Every subject that the services use, tried with every credential that has no right to it."""

import asyncio
import gc
import inspect
import json
import re
from contextlib import suppress
from importlib import import_module

import asyncpg
import nats
import pytest

from tailrace import Agent, tool
from tailrace.bus.calls import Method
from tailrace.config import runner_of
from tailrace.models.scripted import ScriptedModel, call
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas import subjects
from tests.support.stack import task_event
from tests.support.waiting import eventually

HARMFUL = {"Nats-Rollup": "all", "Nats-Msg-Id": "1", "Nats-Expected-Stream": "JOURNAL_0"}
OPERATIONS = ["INFO", "PURGE", "DELETE", "UPDATE", "MSG.GET", "MSG.DELETE", "SNAPSHOT"]

# Written apart from the server's configuration: what each may send, of the subjects of acme and
# of the default pool.
SERVICE = r"_INBOX\.|_R_\.|chunk\.TRANSIT\.|\$JS\.API\.STREAM\.(MSG\.GET\.(KV_SEAL|OBJ_TRANSIT)|PURGE\.OBJ_TRANSIT|INFO\.JOURNAL_0)$"  # noqa: E501
MAY_SEND = {
    "globex": r"(in|lookup)\.globex\.|\$JS\..*\.RESULTS_globex\.",
    "runner-billing": r"journal\.|chunk\.|pool\.billing\.|\$JS\..*\.WORK_billing\.billing",
    "guardrail": rf"{SERVICE}|changed\.policies",
    "ledger": rf"{SERVICE}|call\.ledger\.hurry|outbox\.[^.]+\.alerts|\$JS\.API\."
    r"(STREAM\.(INFO|MSG\.GET)|CONSUMER\.(CREATE|MSG\.NEXT))\.(JOURNAL|OBJ_PAYLOADS)",
    "memory": rf"{SERVICE}|call\.(ledger\.(reserve|settled)|guardrail\.check)|journal\.|"
    r"\$JS\.API\.STREAM\.(PURGE|MSG\.GET)\.JOURNAL",
}


@tool(key=lambda order: order, trusted=True)
async def refund(order: str) -> str:
    """Refund."""
    return "Refunded. " * 100_000


AGENT = Agent("clerk", model=ScriptedModel([call("refund", order="1"), "Done."]), tools=[refund])


@pytest.fixture
async def connect():
    clients = []

    async def ignore(_):
        pass

    async def connect(url):
        clients.append(await nats.connect(url, allow_reconnect=False, error_cb=ignore))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


async def overhear(client, *wanted):
    heard = []

    async def note(message):
        heard.append(message.subject)

    for subject in wanted:
        await client.subscribe(subject, cb=note)
    await client.flush()
    await client.flush()  # The first can overtake what was queued before it.
    return heard


async def contents(bus):
    listed = (await bus.api("STREAM.LIST"))["streams"]
    return {s["config"]["name"]: (s["state"]["messages"], s["state"]["last_seq"]) for s in listed}


async def subjects_in_use(stack, bus, spy):
    """Those of a day's work, and every operation on every stream."""
    heard = await overhear(spy, ">")
    await stack.up(AGENT)
    await stack.ok("PUT", "/v1/consumers/shop", {})
    event = json.dumps(task_event("clerk", stream=True)).encode()
    await (await stack.nats()).jetstream().publish(subjects.TASKS, event)
    await eventually(lambda: subjects.outbox_result("acme", "clerk") in heard)
    await stack.ok("GET", "/v1/usage")
    await stack.stop("runner")
    await stack.submit("clerk")
    await eventually(lambda: heard.count(subjects.work("default")) == 2)
    await stack.down()
    used = set(heard)
    assert {"in", "out", "journal", "chunk", "work", "call", "pool", "$KV", "$JS"} <= {
        subject.split(".")[0] for subject in used
    }
    for stream in await contents(bus):
        used |= {f"$JS.API.STREAM.{operation}.{stream}" for operation in OPERATIONS}
        used |= {f"$JS.API.CONSUMER.CREATE.{stream}", f"$JS.API.DIRECT.GET.{stream}"}
    used.add("$JS.API.CONSUMER.MSG.NEXT.RESULTS_acme.shop")
    return heard, {re.sub(r"^(_INBOX|_R_)\..*", r"\1.any", subject) for subject in used}


def subjects_declared():
    """Also those that no ordinary run uses, such as the model proxy's, rooms' and memory's."""
    for service in WITH_SCHEMAS:
        import_module(f"tailrace_{service}.server")
    calls = {each.subject for each in gc.get_objects() if type(each) is Method}
    known = {"tenant": "acme", "pool": "default", "partition": 0}
    made = {
        str(make(*(known.get(name, "0") for name in inspect.signature(make).parameters)))
        for _, make in inspect.getmembers(subjects, inspect.isfunction)
        if make is not subjects.partition_of
    }
    assert {"call.memory.recall", "proxy.default.0"} <= calls | made
    from_pools = {subjects.from_pool("default", each) for each in calls}
    return calls | from_pools | {each for each in made if "." in each}


def with_wildcards(used):
    odd = (re.sub("acme|default", token, s) for s in used for token in ("*", "acme.globex"))
    return {*used, *odd, *(s.split(".")[0] + ".>" for s in used)}


async def test_no_wrong_credential_hears_or_changes_anything(stack, bus, nats_server, connect):
    strangers, overheard = {}, {}
    for name in MAY_SEND:
        url = nats_server.tenant_url(name) if name == "globex" else nats_server.service_url(name)
        strangers[name] = await connect(url)
        wide = (">", "_INBOX.>", "journal.>", "work.>", "out.>", "in.>", "pool.>", "call.>")
        overheard[name] = await overhear(await connect(url), *wide)
    heard, used = await subjects_in_use(stack, bus, spy := await connect(nats_server.url))
    assert overheard == {name: [] for name in strangers}
    used |= (declared := subjects_declared())
    for subject in declared:
        await spy.publish(subject)
    for last in subjects.live("globex", "last"), subjects.evict("billing"):
        await spy.publish(last)
    await eventually(lambda: overheard["globex"] and overheard["runner-billing"])
    heard_by_anyone = {subject for each in overheard.values() for subject in each}
    assert heard_by_anyone == {"tailrace.last", "evict.billing"}

    before = await contents(bus)
    for name, stranger in strangers.items():
        await spy.flush()
        heard.clear()
        for subject in with_wildcards(used):
            if not re.match(MAY_SEND[name], subject):
                await stranger.publish(subject, b'{"seq": 1}', "_INBOX.thief", HARMFUL)
        # Once this has come through, all that went before it has been dealt with.
        last = {"globex": "$JS.API.STREAM.NAMES", "runner-billing": "pool.billing.last"}
        await stranger.publish(last.get(name, "_INBOX.last"))
        await eventually(lambda: any(s.endswith((".last", ".NAMES")) for s in heard))
        allowed = rf"{MAY_SEND[name]}|_R_\.|_INBOX\.|\$JS\.EVENT"
        assert [subject for subject in heard if not re.match(allowed, subject)] == [], name
    assert await contents(bus) == before


async def test_no_reply_subject_or_header_reaches_a_stream(stack, bus, nats_server, connect):
    _, used = await subjects_in_use(stack, bus, await connect(nats_server.url))
    stored = ("journal.", "work.", "in.", "outbox.", "$KV.", "chunk.", "$JS.API.STREAM.PURGE")
    targets = sorted(subject for subject in used if subject.startswith(stored))
    await stack.start("gateway", pools={"billing": {"app": "unused"}})
    await stack.ok("PUT", "/v1/consumers/theirs", {}, who="globex")
    await stack.stop("gateway")
    before = await contents(bus)
    tenant = await connect(nats_server.tenant_url("globex"))
    pool = await connect(nats_server.service_url(runner_of("billing")))
    doors = [
        (tenant, subjects.TASKS, b""),
        (tenant, "$JS.API.CONSUMER.MSG.NEXT.RESULTS_globex.theirs", b'{"no_wait": true}'),
        (tenant, "$JS.ACK.RESULTS_globex.theirs.1.1.1.1.0", b"+NXT"),
        (pool, "$JS.API.CONSUMER.MSG.NEXT.WORK_billing.billing", b'{"no_wait": true}'),
        *((pool, f"$JS.ACK.WORK_billing.billing.1.{n}.1.1.0", b"+ACK") for n in (1, 2)),
        (pool, "$JS.ACK.WORK_billing.billing.1.1.1.1.0", b"+NXT"),
        (pool, "journal.0.acme.run.guess", b""),
        (pool, "chunk.PAYLOADS.guess.0", b""),
    ]
    for client, subject, payload in doors:
        for reply in targets:
            await client.publish(subject, payload, reply)
            await client.publish(subject, payload, reply, HARMFUL)
    answer = await tenant.request(subjects.TASKS, b"", headers={"Nats-Rollup": "all"})
    assert b"rollup not permitted" in answer.data
    for subject in ("journal.0.acme.run.guess", "chunk.PAYLOADS.guess.0"):
        for rollup in ("all", "sub"):
            answer = await pool.request(subject, b"", headers={"Nats-Rollup": rollup})
            assert b"rollup not permitted" in answer.data

    after = await contents(bus)
    assert after.pop("INTAKE_globex") == (len(targets), len(targets))
    assert after.pop("JOURNAL_0")[0] - before["JOURNAL_0"][0] in (len(targets), len(targets) + 1)
    assert after.pop("OBJ_PAYLOADS")[0] == before["OBJ_PAYLOADS"][0] + 1
    assert after == {name: before[name] for name in after}


async def test_a_wildcard_in_a_pools_subject_replaces_no_payload(stack, bus, nats_server, connect):
    await stack.up(AGENT)
    run = await stack.submit("clerk")
    await stack.result(run)
    events = await stack.events(run)
    pool = await connect(nats_server.service_url(runner_of("billing")))
    for subject in ("chunk.PAYLOADS.*.0", "chunk.PAYLOADS.*.*", "chunk.PAYLOADS.*.>") * 3:
        with suppress(nats.errors.Error, TimeoutError):
            await pool.request(subject, b"overwritten", timeout=0.2)
    assert await stack.events(run) == events


async def test_no_credential_is_refused(nats_server, connect):
    for login in ("", "GATEWAY:wrong@", "CORE:@", "acme:password-of-globex@"):
        with pytest.raises(nats.errors.Error, match="Authorization"):
            await connect(f"nats://{login}127.0.0.1:{nats_server.port}")


async def test_no_role_reaches_another_schema(stack, postgres_url):
    await stack.up(without=["runner"])
    await stack.start("memory")
    admin = await asyncpg.connect(postgres_url)
    tables = await admin.fetch(
        "SELECT schemaname, tablename, tableowner FROM pg_tables WHERE schemaname = ANY ($1)",
        WITH_SCHEMAS,
    )
    await admin.close()
    assert {(schema, owner) for schema, _, owner in tables} == {
        (service, f"tailrace_{service}") for service in WITH_SCHEMAS
    }

    async def is_kept_out(service):
        forbidden = ["CREATE SCHEMA mine", "CREATE TABLE public.mine ()", "CREATE ROLE mine"]
        for schema, table, owner in tables:
            if schema != service:
                verbs = ("SELECT FROM", "DELETE FROM", "DROP TABLE")
                forbidden += [f"{verb} {schema}.{table}" for verb in verbs]
                forbidden += [f"CREATE TABLE {schema}.mine ()", f"SET ROLE {owner}"]
        settings = await stack.settings_of(service)
        db = await asyncpg.connect(settings.postgres_url.get_secret_value())
        for statement in set(forbidden):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await db.execute(statement)
        await db.close()

    await asyncio.gather(*map(is_kept_out, WITH_SCHEMAS))


async def test_a_runner_is_given_no_other_credential(stack):
    settings = await stack.settings_of(runner_of("default"))
    assert (settings.postgres_url, settings.operator_token, settings.services) == (None, None, {})
    assert [tenant.token for tenant in settings.tenants.values()] == [None, None]
    assert settings.nats_url.get_secret_value().startswith("nats://POOL_default:")
