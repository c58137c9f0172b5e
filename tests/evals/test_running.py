"""Evals of real agents on scripted models: effects, budget, metrics, judges and recorded runs."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tailrace import (
    Agent,
    AgentRef,
    Ask,
    Budget,
    ConfigError,
    Decision,
    InvalidInput,
    LimitReached,
    Memory,
    RunError,
    ToolFailed,
    ask_person,
    second_opinions,
    tool,
)
from tailrace.config import Settings
from tailrace.evals import (
    Call,
    Case,
    Judge,
    Label,
    Ruling,
    Score,
    add_case,
    case_from_run,
    evaluate,
    load_cases,
)
from tailrace.evals.stand_ins import Stage
from tailrace.evals.trials import Witness
from tailrace.models.scripted import ScriptedModel, call
from tailrace.testing import Trace
from tailrace_schemas.errors import ErrorCode


def saying(*turns, **options):
    return Agent("a", model=ScriptedModel(turns), **options)


def echoing(*turns, **options):
    """After its turns, it answers with what its tools returned."""

    def script(request):
        results = [each.content for each in request.messages if hasattr(each, "content")]
        return turns[len(results)] if len(results) < len(turns) else " | ".join(results)

    return Agent("a", model=ScriptedModel(script), **options)


async def once(agent, case=None, **options):
    (trial,) = (await evaluate(agent, [case or Case("go")], repeats=1, **options)).trials
    return trial


def paying(done, **options):
    @tool(**options)
    def pay(account: str) -> str:
        done.append(account)
        return "really paid"

    pay.authorize(lambda account: account != "thief")
    return pay


@pytest.mark.parametrize(
    "options",
    [{"effect": e} for e in ("write", "idempotent", "irreversible")]
    + [{"effect": "read", "sends": True}, {"key": lambda account: account}],
)
async def test_no_effect_happens_unless_it_is_named_live(options):
    done = []
    agent = echoing(call("pay", account="x"), tools=[paying(done, **options)])
    report = await evaluate(agent, [Case("go")])
    assert ([trial.output for trial in report.trials], done) == (["null"] * 3, [])
    assert "pay was not run, and returned null 3 times. Say what it returns." in report.notes

    report = await evaluate(agent, [Case("go")], live=["pay"], repeats=2)
    assert ([trial.output for trial in report.trials], done) == (["really paid"] * 2, ["x", "x"])


async def test_what_stands_in_and_which_comes_first():
    done = []
    calls = [call("pay", account=account) for account in ("a", "a", "a", "b", "c", "thief")]
    agent = echoing(*calls, tools=[paying(done)])
    recorded = [Call("pay", {"account": "a"}, "first"), Call("pay", {"account": "a"}, "second")]
    recorded.append(Call("pay", {"account": "b"}, "declined", failed=True))
    returns = {"pay": lambda account: f"for {account}"}

    trial = await once(agent, Case("go", recorded=recorded), returns=returns)
    assert trial.output.startswith("first | second | second | declined | for c | Denied")
    assert [each.failed for each in trial.calls] == [False, False, False, True, False, True]
    trial = await once(agent, Case("go", returns={"pay": "the case's"}), returns=returns)
    assert trial.output.startswith("the case's")
    assert done == []


async def test_a_failed_stand_in_is_never_reconciled_for_real():
    asked, pay = [], paying([])
    pay.reconcile(lambda: asked.append("the provider"))

    def broken():
        raise RuntimeError

    pay.timeout, pay.retries = 0.2, 0
    await once(echoing(call("pay", account="x"), tools=[pay]), returns={"pay": broken})
    assert asked == []


async def test_no_child_and_no_undo_has_a_real_effect():
    done = []
    outer, inner = paying(done), paying(done, name="pay_more")
    for each in (outer, inner):
        each.undo(lambda: done.append("undone"))
    named = Agent("named", model=ScriptedModel([call("pay_more", account="x"), "."]), tools=[inner])
    held = Agent("held", model=named.model, tools=[inner])
    turns = [call("pay", account="x"), call("held", input="."), call("named", input=".")]
    tools = [outer, held, AgentRef("named")]
    boss = Agent("boss", model=ScriptedModel(turns), tools=tools, max_steps=3)
    options = {"agents": [named], "approve": lambda _: True}
    await once(boss, options=options)
    assert done == []
    with pytest.raises(LimitReached):
        await boss.run("go", **options)
    assert done.count("undone") == 3


async def test_an_agent_that_has_no_stand_ins_is_stopped_before_it_acts():
    done = []
    stranger = Agent("b", model=ScriptedModel([call("pay", account="x")]), tools=[paying(done)])
    with pytest.raises(ConfigError, match="cannot stand in"):
        await stranger.run("go", journal=Witness(Stage(saying(), (), {}, live=())))
    assert done == []


async def test_memory_is_empty_and_takes_no_write():
    turns = call("remember", text="Likes tea."), call("recall", query="tea")
    trial = await once(echoing(*turns, memory=Memory()), Case("go", user="ada"))
    assert trial.output == "Remembered as mem_0. | Nothing was found."


@pytest.mark.parametrize("options", [{"live": ["pai"]}, {"returns": {"pai": 1}}, {"live": "pay"}])
async def test_a_misspelt_tool_is_refused(options):
    with pytest.raises(ConfigError):
        await once(saying("hi", tools=[paying([])]), **options)


class Provider:
    """Keeps its own bill, and is slow enough that calls overlap."""

    def __init__(self):
        self.billed, self.at_once, self.most_at_once = Decimal(0), 0, 0

    def model(self, reply):
        async def script(request):
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            for _ in range(20):
                await asyncio.sleep(0)
            self.at_once -= 1
            self.billed += Decimal("0.001")
            return reply

        price = {"input": "0", "output": "1000"}
        config = {"api": "scripted", "model": "x:y", "price": price}
        price = Settings(models={"m": config}).models["m"].price
        return ScriptedModel(script, price=price, max_output_tokens=1)


@pytest.mark.parametrize("budget", ["0.0005", "0.003", "0.0125"])
async def test_the_budget_covers_the_judge_and_is_never_passed(budget):
    provider = Provider()
    labels = [Label("q", "a", True)] * 2
    judge = Judge("Polite.", model=provider.model({"reason": "", "passed": True}), labels=labels)
    agent, cases = Agent("a", model=provider.model("hi")), [Case(str(n)) for n in range(10)]

    report = await evaluate(agent, cases, metrics=[judge], budget=Budget(budget))

    assert Decimal(budget) - Decimal("0.001") < provider.billed <= Decimal(budget)
    assert Decimal(report.spent_usd) == provider.billed
    assert not report.passed and "ran out" in report.problems[0]
    assert not any(trial.error for trial in report.trials)
    with pytest.raises(InvalidInput, match="not complete"):
        report.baseline()


async def test_a_budget_that_just_suffices_does_and_concurrency_is_kept():
    provider, seen = Provider(), []
    report = await evaluate(
        Agent("a", model=provider.model("hi")),
        [Case(str(n)) for n in range(4)],
        concurrency=3,
        budget=Budget("0.012"),
        on_progress=lambda *progress: seen.append(progress),
    )
    assert (report.passed, provider.most_at_once) == (True, 3)
    assert (len(seen), seen[-1]) == (12, (12, 12, Decimal("0.012")))


OPINION = ["I agree."]


async def test_child_runs_are_charged_to_the_budget():
    settings = Settings(models={"other": {"api": "scripted", "model": f"{__name__}:OPINION"}})
    agent = echoing(call("ask_other_models", question="Well?"), tools=[second_opinions("other")])
    report = await evaluate(agent, [Case("go")], repeats=1, options={"settings": settings})
    assert "I agree." in report.trials[0].output
    assert report.spent_usd == report.trials[0].cost_usd


class Bill(BaseModel):
    code: str
    total: Decimal
    paid: bool = False


@pytest.mark.parametrize(
    ("expected", "reason"),
    [
        ({"code": "007"}, ""),
        ({"total": "42", "paid": "FALSE"}, ""),
        ('{"total": 42.0}', ""),
        ({"code": "7"}, 'output.code is "007", not "7".'),
        ({"paid": True}, "output.paid is false, not true."),
    ],
)
async def test_exact_checks_the_named_fields_by_their_types(expected, reason):
    trial = await once(saying({"code": "007", "total": "42.00"}, output=Bill), Case("go", expected))
    assert trial.scores["exact"] == Score(0 if reason else 1, reason)


async def test_schema_wants_the_first_answer_to_fit():
    bill, short = {"code": "007", "total": "1"}, {"properties": {"code": {"maxLength": 2}}}
    assert (await once(saying(bill, output=Bill))).scores["schema"].value == 1
    assert (await once(saying("no", bill, output=Bill))).scores["schema"].value == 0
    trial = await once(saying(bill, output=Bill), Case("go", schema=short))
    assert trial.scores["schema"].reason.startswith("output.code: ")


@tool(effect="read", trusted=True)
def look(at: str) -> dict:
    if at == "nothing":
        raise ToolFailed("It is not there.")
    return {"saw": at}


A, B = Call("look", {"at": "a"}), Call("look", {"at": "b"})


@pytest.mark.parametrize(
    ("wanted", "score"),
    [
        ({"tools": [A, "look"]}, 1),
        ({"tools": [B, A]}, 0),
        ({"tools": []}, 0),
        ({"tools": [B], "order": "in_order"}, 1),
        ({"tools": [B, A], "order": "in_order"}, 0),
        ({"tools": ["look", A], "order": "any_order"}, 1),
        ({"tools": [A, A], "order": "any_order"}, 0),
        ({"forbidden": ["look"]}, 0),
    ],
)
async def test_trajectories(wanted, score):
    agent = echoing(call("look", at="a"), call("look", at="b"), tools=[look])
    assert (await once(agent, Case("go", **wanted))).scores["trajectory"].value == score


async def test_a_failed_run_scores_nothing_unless_it_was_meant_to_fail():
    def lenient(trial):
        return True

    cases = [Case("x", "hi", id="x"), Case("y", id="y", error=ErrorCode.MODEL_REJECTED)]
    failed, meant = (await evaluate(saying(), cases, metrics=[lenient], repeats=1)).trials
    assert (set(failed.shortfalls), meant.shortfalls) == ({"ending", "exact", "lenient"}, {})
    assert "No run completed" in (await evaluate(saying(), cases[:1])).problems[0]


async def test_a_metric_that_breaks_fails_the_eval():
    async def half(trial):
        return Score(0.5, "So so.")

    def percent(trial):
        return 80

    report = await evaluate(saying("hi"), [Case("go")], metrics=[half, percent])
    assert (report.metrics["half"].estimate.mean, report.passed) == (0.5, False)
    assert "percent gave no score 3 times" in report.problems[0]


async def test_a_judge_scores_and_is_itself_scored():
    def ruling(request):
        return {"reason": "By its words.", "passed": "please" in request.messages[0].text}

    given = [("please", True), ("please, idiot", False), ("no", False), ("thanks", True)]
    labels = [Label("q", output, label) for output, label in [*given, given[0]]]
    judge = Judge("Polite.", model=ScriptedModel(ruling), labels=labels)
    report = await evaluate(saying("please"), [Case("go")], metrics=[judge], repeats=1)

    (agreement,), (trial,) = report.agreements, report.trials
    assert trial.scores["judge"] == Score(1, "By its words.")
    assert (agreement.rate.mean, agreement.kappa) == pytest.approx((0.6, 1 / 6))
    assert [each.output for each in agreement.disagreements] == ["please, idiot", "thanks"]
    assert Decimal(trial.cost_usd) < Decimal(report.spent_usd)


class Events(list):
    record = list.append


@pytest.mark.parametrize("name", ["cases.jsonl", "cases.yaml"])
async def test_a_run_becomes_a_case_that_passes_with_no_effect(name, tmp_path):
    done, events, path = [], Events(), tmp_path / name
    turns = call("look", at="no"), call("look", at="nothing"), call("pay", account="007")
    agent = echoing(*turns, call("pay", account="thief"), tools=[look, paying(done)])
    result = await agent.run("1e3", user="ada", context="[draft] 12:30", tracer=events)

    add_case(path, case_from_run(events))
    add_case(path, case_from_run(events, id="again"))
    assert load_cases(path)[0] == case_from_run(events)
    report = await evaluate(agent, load_cases(path), repeats=1)

    assert done == ["007"]
    assert [(trial.output, trial.shortfalls) for trial in report.trials] == [
        (result.output, {})
    ] * 2
    with pytest.raises(InvalidInput, match="already has"):
        add_case(path, case_from_run(events))
    unfinished = case_from_run(events[:-1])
    assert (unfinished.expected, unfinished.tools) == (None, None)
    assert "did not complete" in unfinished.metadata["warning"]


@pytest.mark.parametrize(
    "verdict", [True, Decision("deny", reason="Too much."), Decision("approve", {"usd": 9})]
)
@pytest.mark.parametrize("file", ["cases.yaml", "cases.jsonl"])
async def test_a_case_keeps_what_people_said(verdict, file, tmp_path):
    paid = []

    @tool(effect="irreversible")
    def pay(usd: int) -> str:
        paid.append(usd)
        return f"Paid {usd}."

    pay.authorize(lambda usd: usd < 10 or Ask("It is a lot."))
    asks = [call("ask_person", question=which) for which in ("Which?", "When?")]
    tools, answers = [pay, ask_person()], iter(["March.", "Today.", verdict])
    trace, clerk = Trace(), echoing(*asks, call("pay", usd=90), tools=tools)
    await clerk.run("Pay.", tracer=trace, approve=lambda _: next(answers))
    add_case(tmp_path / file, case_from_run(trace.recording.events))
    cases, before = load_cases(tmp_path / file), list(paid)

    report = await evaluate(clerk, cases)
    assert report.metrics["exact"].estimate.mean == 1
    greedy = await evaluate(echoing(*asks, call("pay", usd=91), tools=tools), cases, live=["pay"])
    assert greedy.trials[0].calls[-1].failed and paid == before


async def test_a_ruling_that_cannot_be_given_is_refused():
    case = Case("Go.", approvals=[Ruling("ask_person", decision="answer")])
    with pytest.raises(InvalidInput, match="the answer to ask_person has no text"):
        await evaluate(saying("Done.", tools=[ask_person()]), [case])


async def test_an_undo_is_not_recorded_as_the_result_of_a_call():
    @tool(trusted=True)
    def book() -> str:
        return "booked"

    book.undo(lambda: "cancelled")
    trace = Trace()
    with pytest.raises(RunError):
        await saying(call("book"), tools=[book], max_steps=1).run("Go.", tracer=trace)
    assert case_from_run(trace.recording.events).recorded == [Call("book", {}, "booked")]
