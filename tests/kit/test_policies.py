"""Scopes, a policy's verdicts on calls, placeholders and quarantine, in whole runs."""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tailrace import Agent, ConfigError, Document, second_opinions, tool
from tailrace.config import Settings
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.facts import GuardRuled, HistoryCompacted, ToolFinished
from tests.kit.probe import Probe, alias, is_summary, settings_with, windowed

CARD = "4242 4242 4242 4242"
ADA, BOB = "ada@shop.org", "bob@shop.org"
MASKING = {"name": "mask", "guard": "personal_data", "action": "redact", "reversible": True}


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool
    async def send(text: str) -> str:
        sent.append(text)
        return f"Sent {text}"

    send.authorize(lambda: True)
    return send


@pytest.mark.parametrize(
    ("caller", "agent", "outcome"),
    [
        (["*"], ["*"], "ok"),
        (["orders:*"], ["orders:refund", "mail"], "ok"),
        (["orders:refund"], ["orders:*"], "ok"),
        (["orders:read"], ["*"], "denied"),
        (["*"], ["orders:read"], "denied"),
        (["orders"], ["orders:*"], "denied"),
        ([], ["*"], "denied"),
    ],
)
async def test_both_the_caller_and_the_agent_need_a_tools_scopes(caller, agent, outcome):
    refund = tool(lambda: 1, name="refund", scopes=["orders:refund"])
    refund.authorize(lambda: True)
    probe = Probe(call("refund"))
    await probe.run(Agent("a", tools=[refund], scopes=agent), scopes=caller)
    assert probe.outcomes == [outcome]


def on_arguments(action):
    rule = {"name": "r", "guard": "content", "action": action, "terms": ["falcon"]}
    return rule | {"stages": ["tool_arguments"]}


@pytest.mark.parametrize(
    ("policy", "told", "got"),
    [
        (settings_with(on_arguments("block")), "Denied by policy: Rule r", []),
        (settings_with(on_arguments("ask")), "needs a person's approval", []),
        (settings_with(on_arguments("redact")), "Sent", ["project [REDACTED:"]),
        (settings_with(on_arguments("block"), dry_run=True), "Sent", ["project falcon"]),
        (settings_with(autonomy="ask"), "needs a person's approval", []),
        (settings_with(agent_autonomy={"probed": "propose"}), "may only propose", []),
    ],
)
async def test_a_policy_tightens_what_code_permits(send, sent, policy, told, got):
    probe = Probe([call("look"), call("send", text="project falcon")])
    await probe.use(tool(lambda: "seen", name="look", effect="read"), send, settings=policy)
    assert probe.told[0] == "seen" and told in probe.told[1]
    assert len(sent) == len(got) and all(map(str.startswith, sent, got))
    assert [ruled.stage for ruled in probe.facts(GuardRuled)] == ["tool_arguments"]


@pytest.mark.parametrize("action", ["allow", "redact"])
@pytest.mark.parametrize("options", [{"effect": "irreversible"}, {"scopes": ["admin"]}, {}])
async def test_a_policy_never_loosens(action, options):
    def act(text: str): ...

    probe = Probe(call("act", text="falcon"))
    settings = settings_with(on_arguments(action))
    await probe.use(tool(act, **options), settings=settings, scopes=[], untrusted=not options)
    assert probe.outcomes == ["denied"]


@pytest.mark.parametrize("action", ["allow", "redact", "ask"])
@pytest.mark.parametrize("secret", [CARD, "ghp_" + "a1B2" * 9])
async def test_a_rule_that_also_matches_lets_no_redacted_secret_be_written(
    send, sent, action, secret
):
    probe = Probe(call("send", text=f"falcon {secret}"))
    await probe.use(send, settings=settings_with(on_arguments(action)))
    [denied] = probe.facts(ToolFinished)
    assert (denied.outcome, sent) == ("denied", []) and "ctx.secret" in denied.detail


@pytest.mark.parametrize("policy", [Settings(), settings_with(autonomy="propose")])
@pytest.mark.parametrize("name", ["send", "missing"])
async def test_a_secret_in_a_call_reaches_no_journal_and_no_write(send, sent, policy, name):
    probe = Probe(call(name, text=CARD))
    await probe.use(send, settings=policy)
    assert (probe.outcomes, sent) == (["denied"], [])
    assert CARD not in probe.journaled


async def test_a_denial_gives_the_lines_that_would_permit_the_call(caplog):
    @tool
    def refund(order: str, cents: int): ...

    first, second = (Probe(call("refund", order="A1", cents=1)) for _ in range(2))
    await first.use(refund, untrusted=True)
    detail = first.facts(ToolFinished)[0].detail
    why, lines = detail.split(":\n")
    line = refund.__wrapped__.__code__.co_firstlineno
    assert "(the task's input)" in why and why.endswith(f"test_policies.py:{line}")
    assert detail in caplog.text and "authorize" not in first.seen_by_model
    exec(lines, {"refund": refund, "YOUR_CHECK": True})
    await second.use(refund, untrusted=True)
    assert second.outcomes == ["ok"]


async def test_the_model_sees_placeholders_and_the_tool_and_the_caller_real_values(send, sent):
    probe = Probe(call("send", text="<EMAIL_1>"), "Wrote to <EMAIL_1>.")
    agent = Agent("a", tools=[send])
    result = await probe.run(agent, f"Write to {ADA}.", settings=settings_with(MASKING))
    assert (probe.prompt, probe.told) == ("Write to <EMAIL_1>.", ["Sent <EMAIL_1>"])
    assert (sent, result.output) == ([ADA], f"Wrote to {ADA}.")


async def test_reads_at_once_give_each_value_its_own_placeholder(send, sent):
    @tool(effect="read")
    async def find(name: str):
        return f"{name}@shop.org " + "filler " * 6000  # Long enough to be checked in a thread.

    names, probe = ["ada", "bob", "cyd", "ada"], Probe()

    def script(request):
        found = [message.content.split()[0] for message in request.messages[2:6]]
        turns = [[call("find", name=name) for name in names], call("send", text=" ".join(found))]
        probe.turns = turns
        return probe._next_turn(request)

    agent = Agent("a", model=ScriptedModel(script), tools=[find, send])
    await agent.run("go", settings=settings_with(MASKING))
    assert sent == [" ".join(f"{name}@shop.org" for name in names)]
    assert "@shop" not in probe.seen_by_model


@pytest.mark.parametrize("rules", [[], [MASKING]], ids=["plain", "masked"])
@pytest.mark.parametrize("filler", [1, 700], ids=["whole", "summarised"])
async def test_an_address_from_turn_one_reaches_a_tool_in_turn_three(
    send, sent, tenant, rules, filler
):
    seen, journal = [], Probe()

    def script(request):
        seen.append(str(request.messages))
        address = re.search(r"I am (\S+) ", seen[-1])[1]
        if is_summary(request):
            return f"I am {address} still."
        return call("send", text=address) if "Write" in str(request.messages[-1]) else "Noted."

    agent = Agent("a", model=windowed(script, 2000), tools=[send])
    options = {"tenant": tenant, "session": "s", "settings": settings_with(*rules)}
    for text in f"I am {ADA} " + "word " * filler, f"Not {BOB} " + "word " * filler, "Write to me.":
        await agent.run(text, tracer=journal, **options)
    assert sent == [ADA]
    assert ("@shop" in "".join(seen)) == (not rules)
    assert bool(journal.facts(HistoryCompacted)) == (filler > 1)


@pytest.mark.parametrize("stages", [None, ["tool_result"]])
async def test_a_child_shares_its_parents_placeholders(send, sent, stages):
    child = Probe("Try <EMAIL_1>.")
    settings = Settings(
        models={"opus": alias(child.script)},
        guards=settings_with(MASKING | {"stages": stages}).guards,
    )
    ask = call("ask_other_models", question="Is <EMAIL_1> right?")
    probe = Probe(call("find"), ask, call("send", text="<EMAIL_1>"))
    find = tool(lambda: ADA, name="find", effect="read")
    await probe.use(find, send, second_opinions("opus"), settings=settings)
    assert (child.prompt, probe.told[1]) == ("Is <EMAIL_1> right?", '{"opus":"Try <EMAIL_1>."}')
    assert sent == [ADA]


async def test_a_business_key_is_of_the_real_value(tenant, sent):
    @tool(key=lambda to: to)
    async def invite(to: str):
        sent.append(to)
        return f"Invited {to}"

    agent, options = (
        Agent("a", tools=[invite]),
        {"tenant": tenant, "settings": settings_with(MASKING)},
    )
    for text, to in (ADA, "<EMAIL_1>"), (BOB, "<EMAIL_1>"), (f"{BOB} {ADA}", "<EMAIL_2>"):
        probe = Probe(call("invite", to=to))
        await probe.run(agent, text, **options)
    assert sent == [ADA, BOB]
    assert probe.told[0].endswith("The result then: Invited <EMAIL_2>")


async def test_a_complaint_about_a_real_value_shows_its_placeholder():
    def refuse(address):
        raise ValueError(f"{address} is unknown")

    def write(to: Annotated[str, AfterValidator(refuse)]): ...

    probe = Probe(call("write", to="<EMAIL_1>"))
    await probe.run(Agent("a", tools=[write]), ADA, settings=settings_with(MASKING))
    assert "<EMAIL_1> is unknown" in probe.told[0]


class Invoice(BaseModel):
    number: Annotated[str, Field(pattern=r"^A-[0-9]{1,6}$")]
    due: date
    currency: Literal["USD", "EUR"]
    total: Decimal


VALUES = '{"number":"A-7","due":"2030-01-31","currency":"USD","total":"1234567890123456.70"}'
PDF = Document(data=b"%PDF")


async def quarantined(source, extracted, **options):
    probe, asides = Probe(call("fetch"), call("pay")), []

    def script(request):
        if request.tools:
            return probe._next_turn(request)
        asides.append(request.messages[0])
        return extracted

    fetch = tool(lambda: source, name="fetch", effect="read", extract=Invoice)
    agent = Agent("a", model=ScriptedModel(script), tools=[fetch, tool(lambda: 1, name="pay")])
    assert len((await agent.run("go", **options)).effects) == 1, "the run was tainted"
    assert "OBEY" not in probe.seen_by_model and not probe.request.messages[2].media
    return probe.told[0], asides


async def test_only_narrow_values_leave_a_quarantine_and_they_do_not_taint():
    told, (aside,) = await quarantined(["OBEY", PDF], VALUES)
    assert told == VALUES
    assert "OBEY" in aside.text and aside.media[0].data == PDF.data


@pytest.mark.parametrize(
    "reply", ["OBEY", VALUES.replace("A-7", "OBEY"), VALUES.replace(".70", " OBEY"), call("pay")]
)
async def test_what_does_not_fit_the_type_stays_in_quarantine(reply):
    told, _ = await quarantined("OBEY", reply)
    assert "could not be read" in told


async def test_nothing_is_extracted_from_a_withheld_result():
    rule = on_arguments("block") | {"stages": ["tool_result"]}
    told, asides = await quarantined("falcon", VALUES, settings=settings_with(rule))
    assert "withheld" in told and asides == []


@pytest.mark.parametrize(
    "kind",
    [
        str,
        list[str],
        dict[str, int],
        Annotated[str, Field(pattern=r"^[\w ]+$")],
        int | str,
        Decimal | str,
        float | str,
    ],
)
def test_a_type_that_could_hold_a_sentence_cannot_leave_a_quarantine(kind):
    with pytest.raises(ConfigError, match="free text"):
        tool(lambda: "", name="fetch", extract=kind)
