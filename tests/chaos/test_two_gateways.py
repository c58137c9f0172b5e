"""Rooms and schedules, while two gateways take turns at being killed."""

import asyncio
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import asyncpg

from tailrace import Client
from tailrace.tasks import background
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tests.chaos.sizes import sized
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

AGENTS = "left", "right"
NEW_YORK = ZoneInfo("America/New_York")


class Pair:
    """The first gateway leads. Each kill is of the one that has been up the longer."""

    def __init__(self, stack, ports, clients, processes):
        self.stack, self.ports, self.clients, self.processes = stack, ports, clients, processes
        self._next = 0

    async def kill_the_leader(self):
        leader, self._next = self._next, 1 - self._next
        self.processes[leader].kill()
        self.processes[leader] = await gateway_on(self.stack, self.ports[leader])


def gateway_on(stack, port):
    return stack.serve("gateway", env={"TAILRACE_GATEWAY__PORT": str(port)})


@asynccontextmanager
async def two_gateways(stack_with):
    layout = [("ledger", "guardrail"), ("gateway",)]
    async with stack_with(
        app="tests.chaos.talkers", layout=layout, runner={"ack_wait": 2}
    ) as stack:
        ports = stack.settings["gateway"]["port"], free_port()
        second, stack.services["runner",] = await asyncio.gather(
            gateway_on(stack, ports[1]), stack.serve("runner")
        )
        async with Client(f"http://{LOOPBACK}:{ports[1]}", TOKENS["acme"], retry_for=300) as other:
            clients = stack.acme.client, other
            yield Pair(stack, ports, clients, [stack.services["gateway",], second])


@sized("kills", short=2, full=12)
async def test_each_message_is_answered_once_by_each_agent(stack_with, kills):
    async with two_gateways(stack_with) as pair:
        stack, rooms = pair.stack, pair.clients[0].rooms
        room = (await rooms.create(AGENTS, {"ann": "owner", "bob": "participant"})).id
        streamed, posted = [], []

        async def follow():
            async with aclosing(rooms.follow(room)) as entries:
                async for entry in entries:
                    streamed.append(entry)

        async def talk(kill, user, client):
            for number in range(6):
                text = f"{user}-{kill}-{number}"
                steer = number != 3
                posted.append(
                    await client.rooms.post(room, text, user=user, to=AGENTS, steer=steer)
                )
                await asyncio.sleep(0.04)

        def endings():
            return [entry for entry in streamed if entry.kind in ("reply", "failed")]

        def all_are_answered():
            return sum(len(entry.answers) for entry in endings()) >= len(posted) * len(AGENTS)

        async with background(follow()):
            for kill in range(kills):
                before = len(streamed)
                people = zip(("ann", "bob"), pair.clients, strict=True)
                talking = asyncio.gather(*(talk(kill, *each) for each in people))
                await eventually(lambda at=before + 5 + kill % 7: len(streamed) >= at, timeout=90)
                if kill % 2:
                    stack.services["runner",].kill()
                await pair.kill_the_leader()
                if kill % 2:
                    stack.services["runner",] = await stack.serve("runner")
                await talking
                await eventually(all_are_answered, timeout=90)

        assert [entry.seq for entry in streamed] == list(range(1, len(streamed) + 1))
        assert len(streamed) == (await rooms.get(room)).last_seq
        texts = {entry.seq: entry.text for entry in streamed if entry.kind == "message"}
        assert texts == {entry.seq: entry.text for entry in posted} and len(texts) == 12 * kills
        answered = [(entry.agent, seq) for entry in endings() for seq in entry.answers]
        assert sorted(answered) == sorted((agent, seq) for agent in AGENTS for seq in texts)
        for entry in endings():
            heard = Counter(entry.text.split())
            assert entry.kind == "reply" and max(heard.values()) == 1, entry
            assert all(heard[texts[seq]] for seq in entry.answers), entry
        turns = {entry.run_id for entry in streamed if entry.kind == "started"}
        assert turns == {entry.run_id for entry in endings()}
        await eventually(lambda: len(stack.acme.copies) >= len(turns), timeout=90)
        assert sorted(each["run_id"] for each in stack.acme.results.values()) == sorted(turns)
        print(f"\n{len(texts)} messages, {len(turns)} turns and {kills} kills")


def sundays(hour, since, until):
    """At half past that hour in New York. A time that the clocks skip comes as they jump."""
    day = date.fromisocalendar(*since.isocalendar()[:2], 7)
    while True:
        wall = datetime.combine(day, time(hour, 30), NEW_YORK)
        moment = wall.astimezone(UTC)
        if moment.astimezone(NEW_YORK).hour != hour:
            moment -= timedelta(minutes=30)
        if moment > until:
            return
        yield moment
        day += timedelta(weeks=1)


@sized("kills", short=2, full=8)
async def test_each_time_of_a_year_fires_once_across_both_changes_of_the_clocks(stack_with, kills):
    async with two_gateways(stack_with) as pair:
        stack, schedules, now = pair.stack, pair.clients[1].schedules, datetime.now(UTC)
        rules = {"timezone": NEW_YORK.key, "overlap": "allow", "missed": "all"}
        db, expected = await asyncpg.connect(stack.settings["postgres_url"]), set()
        await db.execute("SET search_path = gateway")
        for kill in range(kills):
            hour, name = 1 + kill % 2, f"weekly-{kill}"  # 1:30 comes twice, and 2:30 not at all.
            times = list(sundays(hour, now - timedelta(weeks=54), now))
            made = await schedules.put(name, "clerk", "Hi.", cron=f"30 {hour} * * SUN", **rules)
            # As if it had been made a year ago, and no gateway had been up since.
            back = "UPDATE schedules SET next_at = $2, revision = 9 WHERE id = $1"
            await db.execute(back, made.id, times[0])
            noted = "SELECT count(*) > 5 FROM firings WHERE schedule = $1"
            await eventually(partial(db.fetchval, noted, made.id), timeout=90)
            await pair.kill_the_leader()
            expected |= {f"{name}@{each:%FT%TZ}" for each in times}
        await db.close()

        product = stack.acme
        await eventually(lambda: expected <= product.copies.keys(), timeout=90)
        await eventually(product.has_read_all, timeout=90)
        past = {task for task in product.copies if task.partition("@")[2] <= f"{now:%FT%TZ}"}
        assert past == expected
        assert {len(copies) for copies in product.copies.values()} == {1}
        assert {result["status"] for result in product.results.values()} == {"completed"}
        print(f"\n{len(expected)} times fired once, across {kills} kills")
