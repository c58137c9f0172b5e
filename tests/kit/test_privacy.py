"""Secrets, the task's context, and the guards at each stage."""

from urllib.parse import urlencode

import pytest

from tailrace import Agent, Ask, GuardBlocked, RequestError, RunError, ToolFailed, tool
from tailrace.config import Settings
from tailrace.models.scripted import call
from tailrace.prompts import Fragment
from tailrace_schemas.checks import Verdict
from tailrace_schemas.errors import ErrorCode
from tests.kit.probe import Probe

CARD = "4242 4242 4242 4242"


def fail(error):
    raise error


LEAKS = {
    "text": lambda secret: f"it is {secret}",
    "json": lambda secret: {"it": secret},
    "url": lambda secret: urlencode({"it": secret}),
    "stripped": str.strip,
    "failure": lambda secret: fail(ToolFailed(secret)),
    "exception": lambda secret: fail(KeyError(secret)),
}


@pytest.fixture
def secret(monkeypatch):
    """No guard knows its shape, and JSON, `repr` and URLs each spell it differently."""
    monkeypatch.setenv("TAILRACE_SECRET_BANK", "open \"é\\' sesame\n")
    return "sesame"


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
async def test_a_secret_reaches_no_model_journal_or_log(secret, leak, tenant, caplog):
    leaky = tool(lambda ctx: leak(ctx.secret("bank")), name="leaky", effect="read")
    probe = Probe(call("leaky"))
    await probe.use(leaky, tenant=tenant)
    assert "[REDACTED:secret]" in probe.journaled
    assert secret not in probe.seen_by_model + probe.journaled + caplog.text


async def test_a_secret_kept_from_an_earlier_run_is_still_removed(secret, tenant):
    kept = []
    log_in = tool(lambda ctx: kept.append(ctx.secret("bank")), name="log_in")
    await Probe(call("log_in")).use(log_in, tenant=tenant)
    probe = Probe(call("debug"))
    await probe.use(tool(lambda: kept[0].strip(), name="debug"), tenant=tenant)
    assert probe.told == ["[REDACTED:secret]"]


async def test_instructions_and_rules_cannot_leak_a_secret(secret, tenant):
    act = tool(lambda: 1, name="act")
    act.authorize(lambda ctx: Ask(ctx.secret("bank")))
    probe = Probe(call("act"))
    agent = Agent("a", tools=[act], instructions=lambda ctx: ctx.secret("bank"))
    await probe.run(agent, tenant=tenant)
    assert probe.seen_by_model.count("[REDACTED:secret]") == 2
    assert secret not in probe.seen_by_model + probe.journaled


@pytest.mark.parametrize(
    "given_as", [str, lambda text: Fragment("tone", {"1": text}), lambda text: lambda: text]
)
async def test_no_kind_of_instructions_carries_a_secret(given_as, monkeypatch):
    configured, key = "correct-horse-battery-9", "sk-ant-api03-" + "aB3dE5fG7h" * 9
    monkeypatch.setenv("TAILRACE_SECRET_PAY", configured)
    agent = Agent("a", instructions=given_as(f"Use {configured}, {key} and {CARD} of a@b.org."))
    probe = Probe()
    await probe.run(agent, settings=Settings())
    assert probe.request.instructions == (
        "Use [REDACTED:secret], [REDACTED:anthropic_key] and [REDACTED:card] of a@b.org."
    )
    assert not any(each in probe.journaled for each in (configured, key, CARD))


async def secret_of(tenant, name):
    got = []
    agent = Agent("a", instructions=lambda ctx: got.append(ctx.secret(name)) or "")
    await Probe().run(agent, tenant=tenant)
    return got[0]


async def test_a_tenant_gets_its_own_secret_or_the_shared_one(monkeypatch, tenant):
    monkeypatch.setenv("TAILRACE_SECRET_API_KEY", "for-everyone")
    monkeypatch.setenv(f"TAILRACE_SECRET_{tenant.upper()}__API_KEY", "for-one")
    assert await secret_of(tenant, "api-key") == "for-one"
    assert await secret_of(f"{tenant}2", "api-key") == "for-everyone"
    with pytest.raises(RunError, match="TAILRACE_SECRET_OTHER"):
        await secret_of(tenant, "other")


@pytest.mark.parametrize(("owner", "name"), [("ACME", "acme__key"), ("A_", "_key")])
async def test_no_name_spells_another_tenants_secret(monkeypatch, owner, name):
    monkeypatch.setenv(f"TAILRACE_SECRET_{owner}__KEY", "theirs")
    with pytest.raises(RunError, match="No secret can be named"):
        await secret_of("a", name)


async def test_context_reaches_code_and_the_result_but_not_the_model():
    got = []
    probe = Probe(call("peek"))
    peek = tool(lambda ctx: got.append(ctx), name="peek")
    who = {"tenant": "acme", "user": "ada", "session": "s1", "project": "p1"}
    result = await probe.use(peek, context={"row": "backstage"}, **who)
    assert got[0].context == result.context == {"row": "backstage"}
    assert {name: getattr(got[0], name) for name in who} == who
    assert got[0].run_id == result.run_id
    assert "backstage" not in probe.seen_by_model


async def test_the_default_guards_redact_at_every_stage():
    probe = Probe(call("look"), {"card": CARD})
    look = tool(lambda: {"card": CARD}, name="look")
    agent = Agent("a", tools=[look], input=list[str], output=dict[str, str])
    result = await probe.run(agent, [CARD], context={"card": CARD})
    assert result.output == result.context == {"card": "[REDACTED:card]"}
    assert (probe.prompt, probe.told) == ('["[REDACTED:card]"]', ['{"card":"[REDACTED:card]"}'])
    assert CARD not in probe.journaled


class Blocks:
    def __init__(self, stage, crash):
        self.stage, self.crash = stage, crash

    async def check(self, check):
        if check.stage != self.stage:
            return Verdict("allow")
        return fail(OSError()) if self.crash else Verdict("block", reason="Not here.")


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("stage", ["input", "context", "output"])
async def test_a_guard_that_blocks_or_breaks_ends_the_run(stage, crash):
    probe = Probe("forbidden")
    with pytest.raises(GuardBlocked, match=f"The {stage} was blocked") as raised:
        await probe.use(context=1, guardrail=Blocks(stage, crash))
    assert raised.value.effects == ()
    assert "forbidden" not in probe.journaled


async def test_a_blocked_result_is_withheld_and_its_write_still_counts():
    probe = Probe(call("act"))
    act = tool(lambda: "forbidden", name="act")
    result = await probe.use(act, guardrail=Blocks("tool_result", crash=False))
    assert probe.told == ["The tool ran, but its result is withheld. Not here."]
    assert result.effects[0].status == "done"


async def test_an_oversized_input_is_the_requests_fault():
    with pytest.raises(RequestError, match="max_input_bytes") as raised:
        await Probe().run(Agent("a"), "12345", settings=Settings(guards={"max_input_bytes": 4}))
    assert raised.value.code is ErrorCode.TOO_LARGE
