"""Second opinions: read-only children, under one budget, labelled by model."""

import asyncio
import json
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest

from tailrace import Agent, Budget, ConfigError, second_opinions, tool
from tailrace.config import Settings
from tailrace.driver import asking
from tailrace.models.scripted import call
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import ModelRequested, RunResult, RunStarted
from tests.kit.probe import Probe, alias, for_ever

REJECTED = CallFailed("No.", code=ErrorCode.MODEL_REJECTED, maybe_billed=False)


def among(**scripts):
    return Settings(models={name: alias(script) for name, script in scripts.items()})


async def test_a_task_gets_each_models_typed_answer_or_error_in_its_one_result():
    settings, probe = among(opus=["2"], kimi=[REJECTED]), Probe("1")
    agent = Agent("a", output=int)
    result = await probe.run(agent, models=["opus", "kimi", "opus"], settings=settings)
    opus, kimi = result.opinions
    assert (result.output, opus.model, opus.output) == (1, "opus", 2)
    assert (kimi.model, kimi.status, kimi.error.code) == ("kimi", "failed", REJECTED.code)
    alone = await Probe("1").run(agent)
    assert result.cost_usd == alone.cost_usd + Decimal(opus.cost_usd) > alone.cost_usd


async def test_the_tool_asks_in_plain_text_and_labels_the_answers():
    settings = among(opus=lambda request: request.messages[-1].text.upper(), kimi=[REJECTED])
    probe = Probe(call("ask_other_models", question="why?"), "1")
    agent = Agent("a", tools=[second_opinions("opus", "kimi")], input=int, output=int)
    assert (await probe.run(agent, 5, settings=settings)).output == 1
    assert json.loads(probe.told[0]) == {"opus": "WHY?", "kimi": "(no answer: model_rejected)"}


async def test_tags_in_text_ask_nobody():
    result = await Probe().run(Agent("a"), "[opus][kimi] Why?", settings=among(opus=[], kimi=[]))
    assert result.opinions == ()


async def test_a_child_only_reads_and_holds_no_more_than_its_parent():
    made = []

    def doing(name, **options):
        each = tool(lambda: made.append(name), name=name, **options)
        each.authorize(lambda: True)
        return each

    tools = [
        doing("read", effect="read", scopes=["orders:read"]),
        doing("peek", effect="read", scopes=["staff:read"]),
        doing("send", effect="read", sends=True),
        doing("write"),
        second_opinions("opus"),
    ]
    settings = among(opus=[[call(each.name) for each in tools], "Done."])
    probe = Probe()
    await probe.use(*tools, models=["opus"], scopes=["orders:*"], settings=settings)
    assert made == ["read"]
    assert [started.scopes for started in probe.facts(RunStarted)] == [("orders:*",)] * 2


async def test_children_at_once_cannot_pass_half_of_their_parents_ceiling(virtual_time):
    async def wordy(request):
        await asyncio.sleep(1)
        return "word " * 800  # About $0.015, and held at a little more.

    names, probe = [f"m{n}" for n in range(6)], Probe()
    settings = among(**dict.fromkeys(names, wordy))
    result = await probe.use(models=names, settings=settings, budget=Budget("0.10"))
    assert Decimal("0.04") < sum(Decimal(each.cost_usd) for each in result.opinions) <= 0.05
    assert [opinion.status for opinion in result.opinions].count("completed") == 3


async def test_opinions_leave_the_run_the_hold_of_its_own_call():
    probe, settings = Probe(), among(opus=["word " * 300])
    probe.capabilities = replace(probe.capabilities, max_output_tokens=4000)  # Held at $0.06.
    result = await probe.use(models=["opus"], settings=settings, budget=Budget("0.062"))
    assert (result.output, result.opinions[0].error.code) == ("done", ErrorCode.BUDGET_EXCEEDED)


@pytest.mark.parametrize("timeout", [10, 3600])
async def test_a_silent_opinion_leaves_the_run_time_to_answer(virtual_time, timeout):
    settings = among(opus=lambda _: for_ever())
    result = await Probe().use(models=["opus"], settings=settings, timeout=timeout)
    assert (result.output, result.opinions[0].error.code) == ("done", ErrorCode.DEADLINE_EXCEEDED)


@pytest.mark.parametrize("retry_after", [0, 200])
async def test_an_opinion_does_not_wait_out_an_outage(virtual_time, monkeypatch, retry_after):
    away = CallFailed(
        "Away.",
        code=ErrorCode.MODEL_UNAVAILABLE,
        maybe_billed=False,
        outage=True,
        retry_after=retry_after,
    )
    real = asking._record_failure

    def as_in_a_deployment(shift, *failure):
        host, shift.host = shift.host, SimpleNamespace(can_park=True)
        real(shift, *failure)
        shift.host = host

    monkeypatch.setattr(asking, "_record_failure", as_in_a_deployment)
    result = await Probe().use(models=["opus"], settings=among(opus=[away]))
    assert result.opinions[0].error.code is ErrorCode.MODEL_UNAVAILABLE


async def test_a_cancel_reaches_the_children_and_counts_their_cost():
    asked = asyncio.Event()

    async def silent(request):
        asked.set()
        await for_ever()

    probe = Probe()
    running = asyncio.create_task(probe.use(models=["opus"], settings=among(opus=silent)))
    await asked.wait()
    running.cancel()
    await asyncio.wait([running])
    child, parent = probe.facts(RunResult)
    assert child.status == parent.status == "cancelled"
    assert parent.cost_usd == probe.facts(ModelRequested)[0].held.usd


async def test_an_opinion_on_a_task_sees_its_session_and_stays_out_of_it(tenant):
    def recite(request):
        return " ".join(message.text for message in request.messages)

    options = {
        "tenant": tenant,
        "session": "s",
        "settings": among(smart=["A", "B", "C"], opus=recite),
    }
    await Agent("a").run("1", **options)
    await Agent("a").run("2", models=["opus"], **options)
    assert (await Agent("a").run("3", models=["opus"], **options)).opinions[0].output == "1 A 2 B 3"


async def test_an_alias_that_is_unknown_or_unfit_is_named():
    with pytest.raises(ConfigError, match="No model has the alias 'opus'"):
        await Probe().use(models=["opus"])
    with pytest.raises(ConfigError, match="No model has the alias 'opus'"):
        await Probe().use(second_opinions("opus"))
    settings = Settings(models={"opus": alias([], capabilities={"tools": False})})
    result = await Probe().use(tool(lambda: 1, name="one"), models=["opus"], settings=settings)
    assert "opus cannot call tools" in result.opinions[0].error.message
