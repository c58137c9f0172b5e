"""How quickly the console's lists answer over a large run index, and a long run's page.

python -m bench.console [--runs 1000000] [--steps 1000] [--repeats 9]
"""

import argparse
import asyncio
import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import product, zip_longest
from typing import NamedTuple
from urllib.parse import urlencode

import aiohttp
import asyncpg
import msgspec
from playwright.async_api import async_playwright

from bench.stack import Stack, dev_stack
from bench.workload import INSTRUCTIONS, lookup
from tailrace import Agent, Budget, Client, tool
from tailrace.config_loader import load_settings
from tailrace.models.scripted import ScriptedModel, call
from tailrace_cli.commands.console import link_for
from tailrace_gateway.listing import RunFilter, list_runs
from tailrace_gateway.verdicts import VerdictFilter, list_verdicts

TARGET_MS = 100
APPROVALS = 40
MOST_ROWS_READ = 51 + 14
"""A page, the row that shows there is another, and the head of each shelf that is merged."""
MOST_BLOCKS_READ = 150
"""Rows that are passed over within an index show only here."""


@tool(effect="irreversible")
async def pay() -> str:
    """Pay the supplier."""
    return "Paid."


def _walk(request):
    done = len(request.messages) // 2
    return call("lookup", key=str(done)) if done + 1 < int(request.messages[0].text) else "Done."


walker = Agent(
    "walker",
    instructions=INSTRUCTIONS,
    model=ScriptedModel(_walk),
    tools=[lookup],
    max_steps=10_000,
    budget=Budget(usd="9000"),
)
payer = Agent("payer", model=ScriptedModel([call("pay"), "Done."]), tools=[pay])

# Skewed, as real ones are: half the runs are agent-0's, which never fails, and a fifth are one
# user's, who never uses agent-1. The rare values are the oldest, the newest tenth is one storm of
# children, and one run in 200 is open. No open run is ever due.
_RUNS = """
INSERT INTO runs (id, tenant, pool, agent, agent_version, user_id, task_id, accepted_at, status,
    stage, finished_at, cost, parent)
SELECT 'run_' || md5(n::text), CASE WHEN n % 101 = 0 THEN 'globex' ELSE 'acme' END, 'default',
    CASE WHEN n < 20 THEN 'rare' WHEN n % 2 = 0 THEN 'agent-0'
        WHEN n % 5 IN (1, 2) THEN 'agent-1' ELSE 'agent-' || n % 38 + 2 END,
    'v1', CASE WHEN n % 5 = 0 THEN 'heavy' WHEN n % 7 = 0 THEN '' ELSE 'user-' || n % 49999 END,
    'task-' || n, at, status, CASE WHEN is_open THEN 'paused' ELSE 'done' END,
    CASE WHEN NOT is_open THEN at + interval '3 s' END, n % 997 * 10000,
    CASE WHEN n % 11 = 0 OR n > $1 * 0.9 THEN 'run_' || md5((n - 1)::text) END
FROM generate_series(1, $1) AS n,
LATERAL (SELECT now() - interval '1 day' * ($1 - n) / $1 AS at, n % 200 = 7 AS is_open) AS own,
LATERAL (SELECT CASE
    WHEN is_open THEN (ARRAY['queued', 'running', 'waiting', 'outcome_unknown'])[n / 200 % 4 + 1]
    WHEN n < 40 THEN 'cancelled' WHEN n % 20 = 1 THEN 'failed' ELSE 'completed'
END AS status) AS ending
"""
_VERDICTS = """
INSERT INTO verdicts (run, ordinal, tenant, agent, action, ruling)
SELECT id, 5, tenant, agent, action, convert_to(json_build_object(
    'run_id', id, 'ordinal', 5, 'time', accepted_at, 'agent', '', 'stage', 'output',
    'action', action, 'policy', 'builtin', 'rule', '', 'findings', ARRAY['email'],
    'dry_run', '[]'::json)::text, 'UTF8')
FROM runs, LATERAL (SELECT CASE agent WHEN 'rare' THEN 'block' ELSE 'redact' END AS action) AS own
WHERE agent = 'rare' OR cost % 100000 = 0 ORDER BY accepted_at
"""
# A month of a thousand users a day, at 1,000,000 runs.
_SPEND = """
INSERT INTO ledger.daily
SELECT 'acme', current_date - n % 30, 'user-' || n / 30, 'agent-' || n / 30 % 40, 'v1', 'model',
    'model-' || n % 7 % 3, 150, 90000000, n % 9 / 8 * 2000000, 90000, 9000, 0, 0
FROM generate_series(1, $1::int / 33) AS n
"""
_INDEXES = """
SELECT indexname, indexdef FROM pg_indexes
WHERE schemaname = 'gateway' AND tablename = 'runs' AND indexname <> 'runs_pkey'
"""

type Listing = tuple[str, dict[str, str]]

_LISTERS = {"runs": (list_runs, RunFilter), "verdicts": (list_verdicts, VerdictFilter)}
_HALF_WAY = f"{datetime.now(UTC) - timedelta(hours=12):%Y%m%dT%H%M%S.%fZ}_run_0"
_STATUSES = "completed", "failed", "cancelled", "queued", "running", "waiting", "outcome_unknown"
_PREFIX = "run_c4ca"
_CHOICES = {
    "runs": {
        "status": _STATUSES,
        "agent": ("agent-0", "agent-1", "rare", "absent"),
        "user": ("heavy", "user-43", "absent"),
        "children": ("true",),
        "after": (_HALF_WAY,),
        "id": (_PREFIX,),
    },
    "verdicts": {"action": ("redact", "block", "ask"), "agent": ("agent-0", "rare", "absent")},
}
FILTERS = [
    (listed, {name: value for name, value in zip(choices, values, strict=True) if value})
    for listed, choices in _CHOICES.items()
    for values in product(*((None, *each) for each in choices.values()))
]
"""Every combination."""
TIMED = [
    *((listed, filters) for listed, filters in FILTERS if len(filters) < 2),
    ("runs", {"agent": "agent-0", "status": "failed"}),
    ("runs", {"agent": "rare", "status": "completed"}),
    ("runs", {"agent": "agent-1", "user": "heavy"}),
    ("runs", {"agent": "agent-0", "user": "heavy", "children": "true", "after": _HALF_WAY}),
    ("runs", {"agent": "agent-0", "id": _PREFIX}),
    ("verdicts", {"agent": "agent-0", "action": "block"}),
]
OTHER_LISTS = "inbox", "agents", "rooms", "schedules", "deliveries"
REPORTS = "/spend", "/spend?by=model", "/spend?by=user"


async def load(pool: asyncpg.Pool, runs: int) -> None:
    """Building the indexes afterwards is several times quicker than keeping them up."""
    indexes = await pool.fetch(_INDEXES)
    await pool.execute("".join(f"DROP INDEX {name};" for name, _ in indexes))
    await pool.execute(_RUNS, runs)
    await asyncio.gather(*(pool.execute(definition) for _, definition in indexes))
    await pool.execute(_VERDICTS)
    await pool.execute("VACUUM ANALYZE runs, verdicts")


def gateway_pool(url: str, **options: object) -> asyncpg.Pool:
    settings = {"search_path": "gateway", "jit": "off", "maintenance_work_mem": "256MB"}
    return asyncpg.create_pool(url, min_size=1, max_size=2, server_settings=settings, **options)


class Read(NamedTuple):
    rows: int
    blocks: int

    @property
    def is_a_page(self) -> bool:
        return self.rows <= MOST_ROWS_READ and self.blocks <= MOST_BLOCKS_READ


async def reads_of(url: str, lists: Iterable[Listing]) -> list[Read]:
    """What each list's own query reads, by EXPLAIN, whether it keeps it or not."""
    reads = []

    class Explaining(asyncpg.Connection):
        async def fetch(self, query: str, *values: object) -> list:
            said = await self.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}", *values)
            plan = json.loads(said)[0]["Plan"]
            blocks = plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
            reads.append(Read(sum(map(_read_by, _nodes(plan))), blocks))
            return []

    async with gateway_pool(url, connection_class=Explaining) as pool:
        for listed, filters in lists:
            lister, shape = _LISTERS[listed]
            await lister(pool, "acme", msgspec.convert(filters, shape, strict=False))
    return reads


def _nodes(node: dict) -> Iterator[dict]:
    yield node
    for below in node.get("Plans", ()):
        yield from _nodes(below)


def _read_by(node: dict) -> int:
    if "Relation Name" not in node:
        return 0
    return int((node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"])


async def timed(http: aiohttp.ClientSession, path: str, repeats: int) -> tuple[float, float, int]:
    """The median and the slowest in ms, after one request to warm up, and the page's size."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        async with http.get(path, raise_for_status=True) as answer:
            page = await answer.read()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[1:]), max(times[1:]), len(page)


async def in_a_browser(client: Client, run: str) -> None:
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        print("There is no Chromium on PATH, so the page was not drawn.")
        return
    async with async_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = await browser.new_page(base_url=client.url)
        await page.goto((await link_for(client)).path, wait_until="commit")
        await page.wait_for_url("/runs")
        began = time.perf_counter()
        await page.goto(f"/runs/{run}")
        loaded = time.perf_counter()
        await page.locator(".fall summary").last.click()
        await page.locator(".fall .inside").last.wait_for()
        opening = 1000 * (time.perf_counter() - loaded)
    print(
        f"In Chromium it loads in {1000 * (loaded - began):.0f} ms; a step opens in {opening:.0f}."
    )


async def main(stack: Stack, runs: int, steps: int, repeats: int) -> bool:
    url = load_settings(stack.folder / "tailrace.toml").postgres_url.get_secret_value()
    token, jar = stack.tenants["acme"]["token"], aiohttp.CookieJar(unsafe=True)
    async with (
        Client(stack.gateway, token) as client,
        aiohttp.ClientSession(stack.gateway, cookie_jar=jar) as http,
    ):
        for _ in range(APPROVALS):
            await client.submit(payer, "Pay.")
        long_run = (await client.run(walker, str(steps))).run_id
        began = time.perf_counter()
        async with gateway_pool(url) as pool:
            await load(pool, runs)
            await pool.execute(_SPEND, runs)
            await pool.execute("ANALYZE ledger.daily")
        print(f"{runs:,} runs were indexed in {time.perf_counter() - began:.0f} s.")
        await http.post("/sign-in", data={"token": token}, headers={"Origin": stack.gateway})

        print(f"{'Whole pages, in ms':88}{'median':>7}{'worst':>7}  rows read")
        is_met = True
        paths = [f"/{listed}?{urlencode(filters)}".rstrip("?") for listed, filters in TIMED]
        paths += [f"/{name}" for name in OTHER_LISTS]
        for path, read in zip_longest(paths, await reads_of(url, TIMED)):
            median, worst, _ = await timed(http, path, repeats)
            print(f"{path:88}{median:7.1f}{worst:7.1f}{read.rows if read else '':>11}")
            is_met &= median < TARGET_MS
        reads = await reads_of(url, FILTERS)
        rows, blocks = map(max, zip(*reads, strict=True))
        print(f"Of {len(reads):,} combinations, none reads over {rows} rows or {blocks} blocks.")
        is_met &= all(read.is_a_page for read in reads)
        for path in REPORTS:
            median, _, _ = await timed(http, path, max(1, repeats // 3))
            print(f"{path}, a report on {runs // 33:,} daily totals: {median:.0f} ms.")

        for name, path in ("page", ""), ("last prompt", f"/prompt?step={steps}"):
            median, _, size = await timed(http, f"/runs/{long_run}{path}", max(1, repeats // 3))
            print(f"A {steps:,}-step run's {name}: {median:.0f} ms, {size >> 10:,} KiB.")
        await in_a_browser(client, long_run)
    print(f"{'Every' if is_met else 'NOT every'} list reads only a page, in under {TARGET_MS} ms.")
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    # The agents have scripted models, so the alias is never called.
    with dev_stack("http://127.0.0.1:9/v1", "bench", None, app="bench.console") as stack:
        is_met = asyncio.run(main(stack, options.runs, options.steps, options.repeats))
    sys.exit(not is_met)
