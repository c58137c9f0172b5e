"""Many tenants, and many waiting runs."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import cycle
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg

from bench import doors
from bench.measure import Figures, measure
from bench.stack import Stack, dev_in, write_config
from bench.targets.trial import APP, ROOMY, Row, Trial, in_time
from tailrace.bus import connect_service
from tailrace.bus.control import stop_switches
from tailrace_schemas import subjects
from tailrace_schemas.api import Switch

_DONE = "done after 4"
_ROUNDS = 3


def tenants(trial: Trial) -> Iterator[Row]:
    """Both deployments are up, and take turns, so that the machine's moods reach both alike."""
    names = [f"tenant{n}" for n in range(trial.sized(1000))]
    with TemporaryDirectory(prefix="tailrace-bench-") as scratch:
        folder = Path(scratch)
        write_config(folder, trial.model_url, "steps-4", names, APP, ROOMY)
        with dev_in(folder, trial.nats_server) as crowded, trial.stack("steps-4") as single:
            one, many = in_time(_by_turns([single, crowded], trial.sized(1000, least=64)))
        ratio = many.runs_per_s / one.runs_per_s
        figure = (
            f"{many.runs_per_s:.0f} runs/s against {one.runs_per_s:.0f}: {ratio:.2f}x; "
            f"{many.cpu_ms_per_run:.1f} ms of CPU against {one.cpu_ms_per_run:.1f}"
        )
        yield Row(f"Spread over {len(names):,} tenants", figure, "0.8x one tenant's", ratio >= 0.8)
        with dev_in(folder, trial.nats_server) as again:
            figure = f"{again.ready_after:.1f} s; the first, {crowded.ready_after:.1f}"
        yield Row("The same: `tailrace dev` ready, second start", figure)


async def _by_turns(stacks: Sequence[Stack], runs: int) -> list[Figures]:
    """Each stack's median round."""

    async def over_all_tenants(stack: Stack) -> doors.Run:
        enter = closing.enter_async_context
        each = [await enter(doors.over_nats(stack, "reference", name)) for name in stack.tenants]
        turns = cycle(each)
        return lambda: next(turns)()

    async with AsyncExitStack() as closing:
        ways = [await over_all_tenants(stack) for stack in stacks]
        rounds = [
            [
                await measure(run, _DONE, runs=runs, concurrency=64, servers=[stack.pid])
                for stack, run in zip(stacks, ways, strict=True)
            ]
            for _ in range(1 + _ROUNDS)
        ]
    timed = zip(*rounds[1:], strict=True)  # A tenant's first run makes its rows.
    return [sorted(each, key=attrgetter("runs_per_s"))[_ROUNDS // 2] for each in timed]


def waiting(trial: Trial) -> Iterator[Row]:
    """All are sent while the stop switch is on, or the first would end before the last began."""
    runs = trial.sized(10_000)
    names = [f"tenant{n}" for n in range(-(-runs // 250))]  # Each within its default share.
    with trial.stack("steps-4-delay-2000", names, f"[runner]\nslots = {runs}\n") as stack:
        held, growth, repeats = in_time(_crowd(stack, names, runs))
    each = growth / held / 1000
    name = f"{runs:,} runs on a 2 s model, one runner"
    figure = f"{each:.0f} KB each, with {held:,} held at once"
    yield Row(name, figure, "under 100 KB", each < 100 and held >= 0.95 * runs)
    yield Row("The same: wakes delivered again", str(repeats), "none", repeats == 0)


async def _crowd(stack: Stack, names: Sequence[str], runs: int) -> tuple[int, int, int]:
    """The most runs held, the runner's growth in bytes, and the heartbeats that came too late."""
    runner, info = stack.process("runner-default"), f"{subjects.work_stream('default')}.default"
    async with AsyncExitStack() as closing:
        enter = closing.enter_async_context
        bus = await enter(connect_service(stack.settings(), "gateway"))
        turns = cycle([await enter(doors.over_nats(stack, "reference", name)) for name in names])
        db = await asyncpg.connect(stack.settings().postgres_url.get_secret_value())
        closing.push_async_callback(db.close)
        before = most = runner.memory_info().rss
        switches, held = stop_switches(bus), 0
        await switches.change(lambda _: [Switch()])
        answers = []
        while len(answers) < runs:
            for _ in range(min(1000, runs - len(answers))):
                answers.append(asyncio.ensure_future(next(turns)()))
            while await db.fetchval("SELECT count(*) FROM gateway.runs") < len(answers):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        await switches.change(lambda _: [])
        everything = asyncio.gather(*answers)
        while not everything.done():
            await asyncio.sleep(0.25)
            held = max(held, (await bus.api(f"CONSUMER.INFO.{info}"))["num_ack_pending"])
            most = max(most, runner.memory_info().rss)
        if wrong := [answer for answer in everything.result() if answer != _DONE]:
            raise AssertionError(f"{len(wrong)} runs went wrong, such as: {wrong[0]}")
        delivered = (await bus.api(f"CONSUMER.INFO.{info}"))["delivered"]
        return held, most - before, delivered["consumer_seq"] - delivered["stream_seq"]
