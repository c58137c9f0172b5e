"""How quickly the console's lists answer over a large run index, and a long run's page.

python -m bench.console [--runs 1000000] [--steps 1000] [--repeats 15]
"""

import argparse
import asyncio
import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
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
# user's. The rare values are the oldest, and one run in 200 is open. No open run is ever due.
_RUNS = """
INSERT INTO runs (id, tenant, pool, agent, agent_version, user_id, task_id, accepted_at, status,
    stage, finished_at, cost, parent)
SELECT 'run_' || md5(n::text), CASE WHEN n % 101 = 0 THEN 'globex' ELSE 'acme' END, 'default',
    CASE WHEN n < 20 THEN 'rare' WHEN n % 2 = 0 THEN 'agent-0' ELSE 'agent-' || n % 39 + 1 END,
    'v1', CASE WHEN n % 5 = 0 THEN 'heavy' WHEN n % 7 = 0 THEN '' ELSE 'user-' || n % 49999 END,
    'task-' || n, at, status, CASE WHEN is_open THEN 'paused' ELSE 'done' END,
    CASE WHEN NOT is_open THEN at + interval '3 s' END, n % 997 * 10000,
    CASE WHEN n % 11 = 0 THEN 'run_' || md5((n - 1)::text) END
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
_INDEXES = """
SELECT indexname, indexdef FROM pg_indexes
WHERE schemaname = 'gateway' AND tablename = 'runs' AND indexname <> 'runs_pkey'
"""

_HALF_WAY = f"{datetime.now(UTC) - timedelta(hours=12):%Y%m%dT%H%M%S.%fZ}_run_0"
_STATUSES = "completed", "failed", "cancelled", "queued", "running", "waiting", "outcome_unknown"
FILTERS = [
    ("runs", {}),
    ("runs", {"after": _HALF_WAY}),
    ("runs", {"children": "true"}),
    *(("runs", {"status": status}) for status in _STATUSES),
    *(("runs", {"agent": agent}) for agent in ("agent-0", "rare", "absent")),
    *(("runs", {"user": user}) for user in ("heavy", "user-43", "absent")),
    *(("runs", {"id": prefix}) for prefix in ("run_c", "run_c4c", "run_c4ca4238")),
    ("runs", {"agent": "agent-0", "status": "failed"}),
    ("runs", {"agent": "rare", "status": "completed"}),
    ("runs", {"user": "heavy", "status": "failed"}),
    ("runs", {"user": "heavy", "agent": "rare"}),
    ("verdicts", {}),
    ("verdicts", {"action": "block"}),
    ("verdicts", {"agent": "rare"}),
]
OTHER_LISTS = "inbox", "agents", "spend", "rooms", "schedules", "deliveries"


async def load(pool: asyncpg.Pool, runs: int) -> None:
    """Building the indexes afterwards is several times quicker than keeping them up."""
    indexes = await pool.fetch(_INDEXES)
    await pool.execute("".join(f"DROP INDEX {name};" for name, _ in indexes))
    await pool.execute(_RUNS, runs)
    await asyncio.gather(*(pool.execute(definition) for _, definition in indexes))
    await pool.execute(_VERDICTS)
    await pool.execute("VACUUM ANALYZE runs, verdicts")


def gateway_pool(url: str) -> asyncpg.Pool:
    settings = {"search_path": "gateway", "jit": "off", "maintenance_work_mem": "256MB"}
    return asyncpg.create_pool(url, min_size=1, max_size=2, server_settings=settings)


async def plan_of(url: str, listed: str, filters: dict[str, str]) -> tuple[list[str], int]:
    """What the gateway's own query scans, by EXPLAIN, and how many rows it reads for nothing."""
    sent = []

    async def note_queries(db: asyncpg.Connection) -> None:
        db.add_query_logger(sent.append)

    lister, shape = (list_runs, RunFilter) if listed == "runs" else (list_verdicts, VerdictFilter)
    async with asyncpg.create_pool(
        url, min_size=1, max_size=1, init=note_queries, server_settings={"search_path": "gateway"}
    ) as pool:
        await lister(pool, "acme", msgspec.convert(filters, shape, strict=False))
        query = next(each for each in sent if f"FROM {listed} " in each.query)
        plan = await pool.fetchval(f"EXPLAIN (ANALYZE, FORMAT JSON) {query.query}", *query.args)
    nodes = list(_nodes(json.loads(plan)[0]["Plan"]))
    scans = [n.get("Index Name") or (n["Node Type"] == "Seq Scan" and "NO INDEX") for n in nodes]
    wasted = sum(n.get("Rows Removed by Filter", 0) * n["Actual Loops"] for n in nodes)
    return list(filter(None, scans)), int(wasted)


def _nodes(node: dict) -> Iterator[dict]:
    yield node
    for below in node.get("Plans", ()):
        yield from _nodes(below)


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
        print(f"{runs:,} runs were indexed in {time.perf_counter() - began:.0f} s.")
        await http.post("/sign-in", data={"token": token}, headers={"Origin": stack.gateway})

        print(f"{'Whole pages, in ms':64}{'median':>7}{'worst':>7}  index (rows passed over)")
        is_met = True
        for listed, filters in [*FILTERS, *((name, None) for name in OTHER_LISTS)]:
            path = f"/{listed}?{urlencode(filters or {})}".rstrip("?")
            median, worst, _ = await timed(http, path, repeats)
            scans, wasted = ([], 0) if filters is None else await plan_of(url, listed, filters)
            plan = f"{', '.join(scans)} ({wasted:,})" if scans else ""
            print(f"{path:64}{median:7.1f}{worst:7.1f}  {plan}")
            is_met &= median < TARGET_MS and "NO INDEX" not in scans

        for name, path in ("page", ""), ("last prompt", f"/prompt?step={steps}"):
            median, _, size = await timed(http, f"/runs/{long_run}{path}", max(1, repeats // 3))
            print(f"A {steps:,}-step run's {name}: {median:.0f} ms, {size >> 10:,} KiB.")
        await in_a_browser(client, long_run)
    print(f"{'Every' if is_met else 'NOT every'} list has an index and is under {TARGET_MS} ms.")
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    # The agents have scripted models, so the alias is never called.
    with dev_stack("http://127.0.0.1:9/v1", "bench", None, app="bench.console") as stack:
        is_met = asyncio.run(main(stack, options.runs, options.steps, options.repeats))
    sys.exit(not is_met)
