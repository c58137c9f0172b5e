"""Which model a run gets, and what happens when its provider fails."""

import asyncio
from decimal import Decimal
from itertools import pairwise

import pytest

from tailrace import Agent, ConfigError, Document, Image, InvalidOutput, ModelError, RunError, tool
from tailrace.config import Settings
from tailrace.config_loader import load_settings
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import ModelFailed, ModelRequested, ModelSwitched, RunStarted
from tests.kit.probe import Probe, alias
from tests.support import fake_provider
from tests.support.fake_provider import Answer, Drop, HttpError

look = tool(lambda: "seen", name="look", effect="read")


def failure(code=ErrorCode.MODEL_UNAVAILABLE, **how):
    return CallFailed("No.", code=code, maybe_billed=False, **how)


async def run(models, agent=None, **options):
    journal = Probe()
    try:
        settings = Settings(models=models)
        journal.result = await (agent or Agent("a")).run(
            "go", settings=settings, tracer=journal, **options
        )
    except RunError as error:
        journal.error = error
    return journal


async def test_a_class_is_the_first_of_its_aliases_that_can_do_the_job():
    models = {
        "other": alias(["other"], classes=["smart"]),
        "tiny": alias(["tiny"], classes=["cheap"], capabilities={"tools": False}),
        "small": alias(["small"], classes=["cheap"]),
    }
    assert (await run(models, Agent("a", model="cheap"))).result.output == "tiny"
    ran = await run(models, Agent("a", model="cheap", tools=[look]))
    assert (ran.result.output, ran.facts(RunStarted)[0].model) == ("small", "small")
    models["cheap"] = alias(["by name"])
    assert (await run(models, Agent("a", model="cheap"))).result.output == "by name"


async def test_a_model_object_is_used_whatever_its_name():
    models = {"big": alias(["alias"], classes=["smart"])}
    ran = await run(models, model=ScriptedModel(["object"], name="smart"))
    assert ran.result.output == "object"


@pytest.mark.parametrize("role", ["smart", "spare"])
@pytest.mark.parametrize(
    ("job", "lacks", "cause"),
    [
        ({"tools": [look]}, {"tools": False}, "cannot call tools"),
        ({"output": int}, {"structured_output": False}, "has no structured output"),
        ({"input": list[Image]}, {"vision": False}, "cannot read images"),
        ({"input": list[Document]}, {"documents": False}, "cannot read documents"),
        ({"output_tokens": "16k"}, {}, "writes at most 1024 tokens, not 16384"),
        ({"instructions": "word " * 2000}, {"context_window": 3000}, "has a window of 3000"),
    ],
)
async def test_a_model_or_fallback_that_cannot_do_the_job_is_refused_first(job, lacks, cause, role):
    models = {name: alias([], max_output_tokens=32_768) for name in ("smart", "spare")}
    models[role] = alias([], capabilities=lacks)
    models["smart"]["fallback"] = ["spare"]
    with pytest.raises(ConfigError, match=f"{role}.* {cause}"):
        await Agent("a", **job).run([] if "input" in job else "", settings=Settings(models=models))


async def test_an_output_tier_lowers_the_cap_and_the_hold(provider):
    async with provider(["Hi."]) as fake:
        models = {"smart": fake.config(max_output_tokens=32_768)}
        runs = [await run(models, Agent("a", output_tokens=tier)) for tier in ("8k", None)]
    assert [request.conversation.cap for request in fake.requests] == [8192, 32_768]
    small, large = (Decimal(ran.facts(ModelRequested)[0].held.usd) for ran in runs)
    assert small < large / 3


@pytest.mark.parametrize(
    ("fallback", "fix"), [("sparee", "Did you mean spare"), ("smart", "table")]
)
def test_a_fallback_must_be_another_alias(fallback, fix):
    with pytest.raises(ConfigError, match=f"models.smart.fallback names {fallback}.*{fix}"):
        load_settings(
            models={"smart": alias([], fallback=[fallback]), "spare": alias([])}
            if fallback != "smart"
            else {"smart": alias([], fallback=[fallback])}
        )


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (failure(), 5),
        (failure(outage=True), 2),
        (failure(outage=True, retry_after=60), 1),
        (failure(ErrorCode.MODEL_QUOTA), 1),
    ],
)
async def test_a_run_moves_along_its_chain_on_the_record_and_stays(virtual_time, error, attempts):
    models = {
        "smart": alias([error], fallback=["second", "third"]),
        "second": alias([failure(ErrorCode.MODEL_QUOTA)]),
        "third": alias([call("look"), "third"]),
    }
    ran = await run(models, Agent("a", tools=[look]))
    assert ran.result.output == "third"
    moves = [(move.model, move.reason.code) for move in ran.facts(ModelSwitched)]
    assert moves == [("second", error.code), ("third", ErrorCode.MODEL_QUOTA)]
    assert len(ran.facts(ModelFailed)) == attempts + 1


async def test_no_run_moves_for_a_rejection_or_without_a_chain(virtual_time):
    spare = {"spare": alias(["spare"], classes=["smart"])}
    rejected = alias([failure(ErrorCode.MODEL_REJECTED)], fallback=["spare"])
    for smart in rejected, alias([failure()]):
        assert isinstance((await run({"smart": smart} | spare)).error, ModelError)


async def waits_between(error, attempts):
    ran = await run({"smart": alias([error])}, Agent("a", max_model_attempts=attempts))
    times = [event.time for event in ran.events if isinstance(event.data, ModelRequested)]
    return [(later - earlier).total_seconds() for earlier, later in pairwise(times)]


async def test_retries_back_off_to_five_minutes_and_honour_retry_after(virtual_time):
    waits = await waits_between(failure(), 16)
    assert len(waits) == 15 and waits[0] < 0.51
    assert all(149 < wait < 300.01 for wait in waits[10:])
    assert await waits_between(failure(retry_after=400), 2) == [pytest.approx(400, abs=0.01)]


async def test_aliases_of_one_provider_share_its_limit(virtual_time):
    running, most = 0, 0

    async def slow(request):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(1)
        running -= 1
        return "done"

    table = alias(slow)
    models = {"smart": table | {"concurrency": 2}, "cheap": table}
    await asyncio.gather(*(run(models, model=name) for name in ["smart", "cheap"] * 4))
    assert most == 2


async def test_a_quota_429_is_not_retried(provider):
    async with provider([HttpError(429, quota=True)]) as fake:
        ran = await run({"smart": fake.config()})
    assert (ran.error.code, len(fake.requests)) == (ErrorCode.MODEL_QUOTA, 1)
    assert Decimal(ran.error.result.cost_usd) == 0


async def test_a_truncated_call_never_runs_nor_spoils_its_session(provider, tenant):
    made = []
    agent = Agent("a", tools=[tool(lambda: made.append(1), name="act")])
    turns = [Answer("word " * 2000, [fake_provider.call("act")]), "Fine."]
    async with provider(lambda _: turns.pop(0)) as fake:
        options = {"tenant": tenant, "session": "s"}
        first, second = [await run({"smart": fake.config()}, agent, **options) for _ in range(2)]
    assert isinstance(first.error, InvalidOutput)
    assert (made, second.result.output, fake.rejections) == ([], "Fine.", [])


async def test_a_cut_stream_is_a_failure_charged_at_its_hold(provider):
    journal = Probe()
    async with provider([Drop("word " * 50, mid_body=True)]) as fake:
        settings = Settings(models={"smart": fake.config()})
        stream = Agent("a", max_model_attempts=1).stream("go", settings=settings, tracer=journal)
        with pytest.raises(ModelError) as raised:
            _ = [piece async for piece in stream]
    assert raised.value.result.cost_usd == journal.facts(ModelRequested)[0].held.usd
    assert journal.facts(ModelFailed)[0].charge.estimated


async def test_a_model_that_breaks_is_charged_but_not_called_lost():
    ran = await run({"smart": alias([KeyError("choices")])})
    (failed,) = ran.facts(ModelFailed)
    assert (failed.lost, failed.charge.estimated) == (False, True)
    assert isinstance(ran.error.__cause__, KeyError)
