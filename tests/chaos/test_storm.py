"""Runs go on while every service, Postgres and the NATS cluster's leaders are killed at random."""

import asyncio
import json
import random
import signal
import time
from collections import Counter

import nats
import psutil

from tailrace.bus.connection import Bus
from tailrace.config import Settings
from tailrace.errors import Unavailable
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_schemas import subjects
from tests.chaos.product import step
from tests.chaos.sizes import sized
from tests.chaos.stack import ending, open_stack
from tests.support.cluster import can_cluster
from tests.support.waiting import eventually

APART = [("ledger",), ("guardrail",), ("gateway",), ("runner",)]
TOOLS = ["read", "idempotent_reconciled", "write_reconciled", "irreversible_reconciled"]
STREAMS = [
    *map(subjects.journal_stream, range(4)),
    subjects.work_stream("default"),
    subjects.intake_stream("acme"),
    subjects.results_stream("acme"),
    f"KV_{subjects.KEYS_BUCKET}",
]
LEADERS = [
    *(f"STREAM.INFO.{stream}" for stream in STREAMS),
    f"CONSUMER.INFO.{subjects.work_stream('default')}.default",
    f"CONSUMER.INFO.{subjects.intake_stream('acme')}.{subjects.INTAKE_CONSUMER}",
    f"CONSUMER.INFO.{subjects.results_stream('acme')}.audit",
]


class Storm:
    """Kills one thing at a time, and does not wait for it to be back before killing the next."""

    def __init__(self, stack, postgres, bus, rng, group):
        self.stack = stack
        self.postgres = postgres
        self.bus = bus
        self.rng = rng
        self.group = group
        self.faults = Counter()
        self._down = {}
        self._deck = []

    async def strike(self):
        if not self._deck:  # Dealt, not drawn, so that even a short storm hits everything.
            self._deck = [
                "runner",
                "runner 2",
                "gateway",
                "ledger",
                "guardrail",
                "postgres",
                "nats",
            ]
            self._deck += ["leader steps down"] * (len(self.stack.nodes) > 1)
            self.rng.shuffle(self._deck)
        victim, pause = self._deck.pop(), self.rng.uniform(0, 1)
        leader = self.rng.choice(LEADERS)
        if victim in self._down:
            await self._down.pop(victim)
        # A frozen leader thaws believing that it still leads.
        freezes = victim == "nats" and (self.faults["nats"] + self.faults["nats frozen"]) % 3 == 2
        self.faults["nats frozen" if freezes else victim.removesuffix(" 2")] += 1
        if victim == "leader steps down":
            await self._ask(leader.replace("INFO", "LEADER.STEPDOWN"))
            return
        if freezes:
            back = self._freeze(await self._node_leading(leader), 8 + 8 * pause)
        elif victim == "nats":
            node = await self._node_leading(leader)
            node.process.kill()
            back = self._restart(node, pause)
        elif victim == "postgres":
            back = self._restart(await self._kill_postgres(), pause)
        else:
            self.stack.services[victim,].kill()
            back = self._serve_again(victim, pause)
        self._down[victim] = self.group.create_task(back)

    async def _ask(self, operation):
        async def answer():
            try:
                return await self.bus.api(operation, timeout=2)
            except Unavailable as error:
                raise AssertionError(f"{operation}: {error}") from None

        return await eventually(answer, timeout=120, interval=0.25)

    async def _node_leading(self, operation):
        async def leader():
            return (await self._ask(operation)).get("cluster", {}).get("leader")

        nodes = self.stack.nodes
        return nodes[await eventually(leader, timeout=120) if len(nodes) > 1 else "n1"]

    async def _freeze(self, node, seconds):
        node.process.signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            node.process.signal(signal.SIGCONT)

    async def _kill_postgres(self):
        backends = psutil.Process(self.postgres.process.pid).children()
        self.postgres.process.kill()
        # Each has a session of its own, and leaves once it sees that the postmaster has gone.
        await eventually(lambda: not any(map(_lives, backends)), timeout=60)
        return self.postgres

    async def _restart(self, server, pause):
        await asyncio.sleep(pause)

        def is_up():
            if server.process.exit_code is not None:  # Postgres, while an old backend lingers.
                server.launch()
            return server.ready_line in server.process.output()

        await eventually(is_up, timeout=180, interval=0.1)

    async def _serve_again(self, victim, pause):
        await asyncio.sleep(pause)
        self.stack.services[victim,] = await self.stack.serve(victim.removesuffix(" 2"))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send_task(stack, number, rng, planned):
    """One in ten is for the tenant whose budget runs out; a few are too large for one message."""
    task = f"task-{number}"
    product = stack.products["globex" if number % 10 == 9 else "acme"]
    calls = [step(rng.choice(TOOLS), f"{task}.{place}") for place in range(rng.randint(1, 2))]
    if number % 20 == 0:
        calls.append(step("write_keyed_reconciled", f"order-{number // 60}"))
    if number % 500 == 1:
        calls.append(step("read", f"{task}.large", padding=1_000_000))
    if product is stack.acme:
        planned.update(arguments["operation"] for tool, arguments in calls if tool != "read")
    send = product.publish if rng.random() < 0.75 else product.submit
    return send(task, *calls, seconds=rng.uniform(0, 0.2))


async def require_live_results_on_every_node(stack):
    """Republishing and the tenant's imports cross the cluster's routes."""
    heard = {name: set() for name in stack.nodes}
    connections = [await nats.connect(node.tenant_url("acme")) for node in stack.nodes.values()]
    for name, connection in zip(heard, connections, strict=True):

        async def note(message, name=name):
            heard[name].add(json.loads(message.data)["data"]["task_id"])

        await connection.subscribe("tailrace.results.worker", cb=note)
        await connection.flush()
        await connection.flush()  # The first ping may overtake what is still buffered.
    await stack.acme.publish("first")
    await eventually(lambda: all(tasks == {"first"} for tasks in heard.values()), timeout=60)
    for connection in connections:
        await connection.close()


@sized(
    "suite, runs, faults",
    short=(None, 160, 8),
    trixie=("trixie", 10_000, 200),
    sid=("sid", 10_000, 200),
)
async def test_no_fault_loses_a_run_repeats_a_write_or_passes_a_budget(
    suite, runs, faults, tmp_path, use_debian_nats
):
    if suite:
        use_debian_nats(suite)
    rng, planned = random.Random(1), set()
    options = {
        "nodes": 3 if can_cluster(tmp_path) else 1,
        "layout": APART,
        "tool_timeout": 5 if suite else 2,
        "runner": {} if suite else {"ack_wait": 2},
        "tenants": {"globex": {"budget": {"usd": f"{runs * 0.0005:.2f}"}}},
    }
    with PostgresServer(tmp_path / "postgres", port=free_port(), password="chaos") as postgres:
        async with open_stack(tmp_path, postgres.url, **options) as stack:
            stack.services["runner 2",] = await stack.serve("runner")
            await require_live_results_on_every_node(stack)
            bus = Bus(Settings(nats_url=stack.settings["nats_url"]), "storm")
            await bus.open()
            began, share = time.monotonic(), runs // faults

            def is_keeping_up():
                answered = sum(len(product.copies) for product in stack.products.values())
                assert sent - answered < 10 * share, sorted(stack.unanswered())[:20]
                return True

            try:
                async with asyncio.TaskGroup() as group:
                    storm = Storm(stack, postgres, bus, rng, group)
                    for sent in range(0, runs, share):
                        await eventually(is_keeping_up, timeout=180)
                        for number in range(sent, sent + share):
                            group.create_task(send_task(stack, number, rng, planned))
                        await asyncio.sleep(rng.uniform(0, 1))  # Where in the runs it strikes.
                        await storm.strike()
            finally:
                await bus.close()
            await stack.all_answered(timeout=180)
            await stack.audit(
                f"A storm on {stack.servers}",
                faults=f"{storm.faults.total()} {dict(storm.faults)}",
                seconds=round(time.monotonic() - began),
            )
            assert [p.name for p in stack.services.values() if p.exit_code is not None] == []
            assert set(map(ending, stack.acme.results.values())) == {"completed"}
            # Doing nothing repeats nothing. A write may use up its tries, and the model is told.
            undone = planned - {write.operation for write in stack.receiver.writes()}
            assert len(undone) <= len(planned) // 100, undone
            endings = set(map(ending, stack.products["globex"].results.values()))
            assert endings - {"completed"} == {"budget_exceeded"}
