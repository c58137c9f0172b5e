"""The waterfall, the charts, the playground's form, and the lists' indexes."""

from datetime import date, timedelta
from decimal import Decimal
from importlib.resources import files
from typing import Literal

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from bench import console as bench
from tailrace.postgres import open_schema
from tailrace_gateway import verdicts
from tailrace_gateway.console import charts, forms, wording
from tailrace_gateway.console.rendering import rendered
from tailrace_gateway.console.waterfall import Row, Waterfall
from tailrace_gateway.listing import RunFilter, list_runs
from tailrace_schemas import facts
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.conversation import Reply
from tailrace_schemas.routes import Rejection, Route, RouteDecided, Routing
from tests.engine.runs import NOW, Run

ROUTING = Routing(
    role="implementation",
    profile="implementation",
    action="run",
    reason="fallback_route_selected",
    wanted="codex",
    route=Route("native", "native", "smart", "workspace-write"),
    model_class="coding-strong",
    permissions="workspace-write",
    timeout=1800,
    availability={},
    rejected=(Rejection("codex", "missing", "It is not on PATH."),),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def test_a_crash_and_the_estimate_that_it_causes_are_rows():
    fall = Waterfall(Run.begun().ask().claim().reply(Reply("end", "Done.")).events)
    assert [(row.kind, row.failed, row.step, row.request) for row in fall.rows[1:]] == [
        ("model", True, 1, 1),
        ("crash", True, None, 1),
        ("model", False, 1, 2),
    ]
    assert (fall.total("estimated"), fall.total("spent")) == (Decimal("0.05"), Decimal("0.01"))


def test_a_runner_that_let_go_did_not_crash():
    run = Run.begun().add(facts.RunReleased("timer", NOW)).claim().ask()
    fall = Waterfall(run.events)
    assert [row.title for row in fall.rows] == ["Queued", "Timer", "model"]
    assert (fall.writing, fall.total("held")) == (run.events[-1].ordinal, Decimal("0.05"))


def test_a_copied_past_is_marked_and_costs_nothing():
    events = Run.begun().calls("read").finish(0).continued().claim().ask().events
    task = msgspec.structs.replace(events[0].data, origin="run")
    fall = Waterfall([msgspec.structs.replace(events[0], data=task), *events[1:]])
    assert [(row.title, row.copied) for row in fall.rows] == [
        ("model", True),
        ("read", True),
        ("Continued", False),
        ("model", False),
    ]
    assert fall.total("spent", "estimated") == 0


def test_the_routing_decision_says_what_was_not_chosen_and_why():
    [_, row] = Waterfall(Run.begun().add(RouteDecided(ROUTING, None, None)).events).rows
    assert (row.kind, row.title, row.note) == ("route", "native", "fallback route selected")
    assert b"It is not on PATH." in rendered("routing.html", {"routing": ROUTING}).body


def test_a_days_wait_leaves_the_work_visible():
    times = [NOW + timedelta(seconds=n) for n in (0, 1, 86_401, 86_402)]
    rows = [Row(n, kind, "", *times[n : n + 2]) for n, kind in enumerate(["model", "wait", "tool"])]
    assert [round(bar.length) for bar in charts.timeline(rows, NOW)] == [40, 20, 40]


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9), *[st.integers(0, 10**12)] * 2)))
def test_a_chart_draws_every_nanodollar_once_and_within_its_frame(spent):
    days, nano = [date(2030, 1, n) for n in (1, 2, 3)], Decimal("1e-9")
    amounts = [
        charts.Amount(days[day - 1], f"n{name}", (known + guessed) * nano, guessed * nano)
        for day, name, known, guessed in spent
    ]
    chart = charts.stacked(days, amounts, (days[-1], Decimal("0.5")))
    blocks = [block for column in chart.columns for block in column.blocks]
    drawn = {m: sum(b.usd for b in blocks if b.money == m) for m in ("spent", "estimated", "held")}
    known, guessed = (sum(each[n] for each in spent) * nano for n in (2, 3))
    assert drawn == {"spent": known, "estimated": guessed, "held": Decimal("0.5")}
    assert all(block.top > -1 and block.top + block.height < 100.1 for block in blocks)


class Address(BaseModel):
    town: str
    floor: int = 0


class Order(BaseModel):
    to: Address
    billing: Address | None = None
    speed: Literal["slow", "fast"]
    wrapped: bool = False
    price: float
    tags: list[str] = []
    after: "Order | None" = None


def test_a_form_is_made_from_the_schema_and_gives_its_input():
    fields = forms.fields_of(Order.model_json_schema())
    assert [(each.label, each.control, each.required) for each in fields] == [
        ("To / Town", "text", True),
        ("To / Floor", "integer", False),
        ("Billing", "json", False),
        ("Speed", "choice", True),
        ("Wrapped", "choice", False),
        ("Price", "number", True),
        ("Tags", "json", False),
        ("After", "json", False),
    ]
    typed = {"f0": "7", "f1": "", "f3": '"fast"', "f4": "true", "f5": ".5", "f6": '["a"]'}
    given = {"to": {"town": "7"}, "speed": "fast", "wrapped": True, "price": 0.5, "tags": ["a"]}
    assert forms.input_from(fields, typed) == given


KEYWORDS = st.sampled_from(["properties", "required", "$ref", "$defs", "anyOf", "enum", "type"])


@given(st.recursive(JSON, lambda inner: st.dictionaries(KEYWORDS, inner), max_leaves=6))
def test_whatever_schema_a_pool_registers_has_a_form(schema):
    assert forms.fields_of({"properties": {"a": schema}, "required": ["a"]})


@given(JSON)
def test_arguments_are_shown_with_nothing_hidden_and_nothing_changed(value):
    shown = wording.as_json([value, "pay \u202e\U000e0041"])
    assert "\u202e" not in shown and "\U000e0041" not in shown
    assert msgspec.json.decode(shown) == [value, "pay \u202e\U000e0041"]


def test_no_template_turns_escaping_off_or_has_inline_code():
    for template in files("tailrace_gateway.console").joinpath("templates").iterdir():
        text = template.read_text(encoding="utf-8").replace("<script src=", "")
        for forbidden in ("safe", "autoescape", "<script", "<style", " style=", " onclick"):
            assert forbidden not in text, template.name


async def test_no_combination_of_filters_reads_more_than_a_page(settings, postgres_url):
    async def heavy(filters):
        reads = await bench.reads_of(postgres_url, filters)
        return [each for each in zip(filters, reads, strict=True) if not each[1].is_a_page]

    async with open_schema(settings, "gateway", "tailrace_gateway") as pool:
        await bench.load(pool, 20_000)
        assert await heavy(bench.FILTERS) == []
        # Statistics that say the tenant has no run, as they do after a new one's first burst.
        await pool.execute("ALTER TABLE runs SET (autovacuum_enabled = false)")
        await pool.execute("TRUNCATE runs CASCADE")
        await pool.execute(bench._RUNS.replace("'acme'", "'other'"), 2000)
        await pool.execute("ANALYZE runs")
        await pool.execute(bench._RUNS.replace("md5(n::text)", "md5(n || '.')"), 20_000)
        assert await heavy(bench.FILTERS) == []


async def test_pages_merged_from_shelves_give_each_run_once_and_in_order(settings, postgres_url):
    async with open_schema(settings, "gateway", "tailrace_gateway") as pool:
        await bench.load(pool, 1500)
        for filters, condition in [
            ({}, "parent IS NULL"),
            ({"children": True, "user": "heavy"}, "user_id = 'heavy'"),
            ({"agent": "agent-1"}, "agent = 'agent-1' AND parent IS NULL"),
            ({"status": "outcome_unknown"}, "status = 'outcome_unknown'"),
            ({"id": "run_c4ca", "status": "cancelled"}, "task_id = 'task-1'"),
        ]:
            wanted, listed = RunFilter(**filters, limit=97), []
            while wanted:
                page = await list_runs(pool, "acme", wanted)
                listed += [run.run_id for run in page.runs]
                wanted = page.next and msgspec.structs.replace(wanted, after=page.next)
            plain = f"SELECT id FROM runs WHERE tenant = 'acme' AND {condition}"
            expected = await pool.fetch(f"{plain} ORDER BY accepted_at DESC")
            assert listed and listed == [run for (run,) in expected], filters


async def test_only_the_latest_blocked_tasks_are_kept(settings, postgres_url, monkeypatch):
    class Blocking:
        async def check(self, check):
            return Verdict("ask", rule=check.text)

    async def rules(tenant):
        found = await verdicts.list_verdicts(pool, tenant, verdicts.VerdictFilter("block"))
        return [each.rule for each in found.verdicts]

    monkeypatch.setattr(verdicts, "BLOCKED_TASKS_KEPT", 2)
    async with open_schema(settings, "gateway", "tailrace_gateway") as pool:
        for tenant, rule in zip(["globex", *["acme"] * 3], "abcd", strict=True):
            await verdicts.Doorkeeper(Blocking(), pool).check(Check(tenant, "x", "input", rule))
        assert (await rules("acme"), await rules("globex")) == (["d", "c"], ["a"])
        await verdicts.erase(pool, "acme", None)
        assert (await rules("acme"), await rules("globex")) == ([], ["a"])
