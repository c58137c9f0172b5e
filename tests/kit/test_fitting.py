"""A conversation is made to fit its model's window."""

import asyncio
import re
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace import Agent, Budget, BudgetExceeded, ModelError, Phrases, tool
from tailrace.config import Settings
from tailrace.models.scripted import call
from tailrace.ports import CallFailed
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import HistoryCompacted, ModelFailed, ModelRequested
from tests.kit.probe import Probe, is_paired, is_summary, settings_with, windowed
from tests.support import fake_provider

NOTICE = re.compile(r'\n\[Cut at .* handle "(\w+)" and offset (\d+)\.\]$')


@tool(effect="read")
async def dump(chars: int, word: str = "row") -> str:
    return " ".join(f"{word}{n}" for n in range(chars // 4))[:chars]


async def test_three_windows_of_results_in_one_turn_fit_the_next_request(provider):
    window = 8000
    calls = [fake_provider.call("dump", chars=chars) for chars in (window * 4,) * 3 + (50,)]
    async with provider([calls, "Done."]) as fake:
        model = fake.config(capabilities={"context_window": window})
        await Agent("a", tools=[dump]).run("Go.", settings=Settings(models={"smart": model}))
    *large, small = fake.requests[-1].conversation.results
    assert fake.bill.input_tokens < window - 1024 and fake.rejections == []
    assert all(map(NOTICE.search, large)) and small == await dump(50)


@pytest.mark.parametrize("window", [3000, 1_000_000], ids=["for the window", "for the cap"])
async def test_a_stored_result_can_be_read_whole_page_by_page_even_by_a_proposer(window):
    pages = []

    def reader(request):
        if is_summary(request):
            return "Reading."
        if len(request.messages) == 1:
            return call("dump", chars=30_000)
        page = request.messages[-1].content
        pages.append(NOTICE.sub("", page))
        more = NOTICE.search(page)
        return call("read_result", handle=more[1], offset=int(more[2])) if more else "Done."

    agent = Agent("a", model=windowed(reader, window), tools=[dump], max_result_chars=8000)
    await agent.run("Go.", settings=settings_with(autonomy="propose"))
    assert len(pages) > 3 and "".join(pages) == await dump(30_000)


@pytest.mark.parametrize("arguments", [{"handle": "x", "offset": 0}, {"offset": -1}, {}])
async def test_a_page_that_does_not_exist_is_the_models_mistake(arguments):
    probe = Probe(call("dump", chars=2000), call("read_result", **arguments))
    await probe.run(Agent("a", tools=[dump], max_result_chars=1000))
    assert probe.outcomes == ["ok", "invalid"]


async def test_a_summary_keeps_the_task_and_pairs_and_is_accepted(provider):
    turns = [
        fake_provider.Answer(calls=[fake_provider.call("dump", chars=900)] * 2, thinking="Hm.")
        for _ in range(8)
    ]
    journal = Probe()

    def script(conversation):
        return "So far so good." if not conversation.tools else turns.pop() if turns else "Done."

    async with provider(script) as fake:
        models = {"smart": fake.config(capabilities={"context_window": 8000})}
        agent = Agent("a", tools=[dump])
        result = await agent.run("The task.", settings=Settings(models=models), tracer=journal)
    assert journal.facts(HistoryCompacted) and fake.rejections == []
    assert re.search("So far so good.*The task", str(fake.requests[-1].body))
    assert result.cost_usd * 10**9 == fake.bill.nanos


async def test_a_window_that_was_not_declared_is_learnt_from_the_providers_refusal():
    def small(request):
        if len(getattr(request.messages[-1], "content", "")) > 10_000:
            raise CallFailed("Too long.", code=ErrorCode.CONTEXT_OVERFLOW, maybe_billed=False)
        return "Done." if len(request.messages) > 1 else call("dump", chars=30_000)

    journal = Probe()
    result = await Agent("a", model=windowed(small, None), tools=[dump]).run("Go.", tracer=journal)
    assert (result.output, len(journal.facts(ModelFailed))) == ("Done.", 1)


async def test_a_message_that_cannot_fit_fails_typed_and_its_session_goes_on(tenant):
    agent = Agent("a", model=windowed(lambda _: "Fine.", 2000))
    with pytest.raises(ModelError, match="too long") as raised:
        await agent.run("word " * 5000, tenant=tenant, session="s")
    assert raised.value.code is ErrorCode.CONTEXT_OVERFLOW
    assert (await agent.run("Sorry.", tenant=tenant, session="s")).output == "Fine."


async def fill(options, turns=60):
    for n in range(turns):
        await Agent("a", model=windowed(lambda _: "ok", None)).run(
            f"{'some plain words ' * 50} FACT{n}.", **options
        )


@pytest.mark.parametrize("in_one_message", [False, True])
async def test_a_history_of_many_windows_is_all_read_by_its_summary(tenant, in_one_message):
    options, read, journal = {"tenant": tenant, "session": "s"}, [], Probe()
    said = [f"{'some plain words ' * 50} FACT{n}." for n in range(60)]
    for text in ["".join(said)] if in_one_message else said:
        await Agent("a", model=windowed(lambda _: "ok", None)).run(text, **options)

    def small(request):
        read.append("".join(message.text for message in request.messages))
        return f"<{len(read)}>"

    await Agent("a", model=windowed(small, 2000)).run("Hi.", tracer=journal, **options)
    between_pieces = r"\n\nNow write the summary.*?<\d+>(\n\n)?"
    whole = re.sub(between_pieces, "", "".join(read), flags=re.DOTALL)
    assert re.findall(r"FACT(\d+)", whole) == [str(n) for n in range(60)]
    assert all(f"<{n}>" in text for n, text in enumerate(read[1:], 1))
    assert len(journal.facts(HistoryCompacted)) == len(read) - 1 > 5


@pytest.mark.parametrize("bad", [Reply("truncated", "The user"), Reply("end", " "), "s" * 9000])
async def test_a_summary_that_is_not_whole_replaces_nothing_and_fails_no_turn(tenant, bad):
    options, journal = {"tenant": tenant, "session": "s"}, Probe()
    await fill(options, 8)
    model = windowed(lambda request: bad if is_summary(request) else request.messages[0].text, 2200)
    result = await Agent("a", model=model).run("Hi.", tracer=journal, **options)
    assert "FACT0" in result.output and journal.facts(HistoryCompacted) == []
    assert [bool(asked.aside) for asked in journal.facts(ModelRequested)] == [True, False]


async def test_a_summary_has_the_models_whole_cap_to_reason_in(tenant):
    options, journal = {"tenant": tenant, "session": "s"}, Probe()
    await fill(options, 20)
    model = windowed(lambda _: "ok", 12_000, output=8000)
    await Agent("a", model=model).run("Hi.", tracer=journal, **options)
    assert journal.facts(ModelRequested)[0].aside.max_output_tokens == 8000


async def test_a_session_is_shortened_before_its_hold_outgrows_the_ceiling(provider, tenant):
    agent, journal = Agent("a", budget=Budget("0.10")), Probe()
    async with provider(lambda _: "ok") as fake:
        settings = Settings(models={"smart": fake.config(capabilities={"context_window": 10**6})})
        for _ in range(16):
            await agent.run(
                "plain words " * 300, tenant=tenant, session="s", settings=settings, tracer=journal
            )
    assert journal.facts(HistoryCompacted) and fake.rejections == []


@pytest.mark.parametrize("window", [None, 4000])
@pytest.mark.parametrize("usd", ["0.001", "0.02"])
async def test_no_summary_is_paid_for_unless_an_answer_can_follow(tenant, window, usd):
    options = {"tenant": tenant, "session": "s"}
    await fill(options)
    agent = Agent("a", model=windowed(lambda _: "ok", window), budget=Budget(usd))
    with pytest.raises(BudgetExceeded) as raised:
        await agent.run("Hi.", **options)
    assert float(raised.value.result.cost_usd) == 0


async def test_a_later_turn_is_not_offered_the_rest_of_a_cut_result(tenant):
    agent = Agent("a", tools=[dump], max_result_chars=1000)
    probe = Probe(call("dump", chars=3000))
    await probe.run(agent, tenant=tenant, session="s")
    assert NOTICE.search(probe.told[0])
    await probe.run(agent, tenant=tenant, session="s")
    assert probe.told == [(await dump(3000))[:1000] + Phrases().left_cut]


SIZES = st.sampled_from([0, 10, 300, 1500, 6000, 40_000])
TURNS = st.lists(st.tuples(SIZES, st.lists(SIZES, min_size=1, max_size=5)), max_size=5)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    window=st.sampled_from([400, 1000, 4000, 20_000]),
    summary=SIZES,
    tasks=st.lists(st.tuples(SIZES, TURNS), min_size=1, max_size=3),
)
def test_any_conversation_comes_to_fit_or_fails_typed(window, summary, tasks):
    script, asked = [], []

    def model(request):
        asked.append(is_paired(request.messages))
        if is_summary(request):
            return "s" * summary
        if not script:
            return "Done."
        said, results = script.pop(0)
        return [call("dump", chars=chars, word="w" * (1 + said // 100)) for chars in results]

    async def converse():
        agent = Agent("a", model=windowed(model, window, 100), tools=[dump], budget=Budget(1000))
        session = uuid.uuid4().hex
        for prompt, turns in tasks:
            script[:] = turns
            try:
                assert (await agent.run("p" * prompt, session=session)).output == "Done."
            except ModelError as error:
                assert error.code is ErrorCode.CONTEXT_OVERFLOW
                assert window < 4000 or prompt >= window or not 0 < summary <= 300

    asyncio.run(converse())
    steps = sum(len(turns) + 1 for _, turns in tasks)
    chars = sum(prompt + sum(sum(results) for _, results in turns) for prompt, turns in tasks)
    assert all(asked) and len(asked) <= 4 * steps + chars // 200
