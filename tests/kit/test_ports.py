"""Each Protocol can be a user's own; and the real adapters drive a whole tool loop."""

from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tailrace import Agent, BudgetExceeded, LimitReached, ToolFailed, Unavailable, tool
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.models.scripted import call
from tailrace.ports import Capabilities, Completion
from tailrace_schemas.checks import Verdict
from tailrace_schemas.conversation import Reply, Usage
from tailrace_schemas.spending import Grant
from tests.kit.probe import Probe
from tests.support import fake_provider


async def test_a_model():
    class Shouter:
        name, timeout, provider, capabilities = "shouter", 1, "here", Capabilities()

        def prepare(self, request):
            async def send(on_text):
                return Completion(Reply("end", request.messages[0].text.upper()), Usage(1, 2), 7)

            return SimpleNamespace(bound=10, input_tokens=1, body=b"", send=send)

    result = await Agent("a", model=Shouter()).run("hi")
    assert (result.output, result.usage, result.cost_usd) == ("HI", Usage(1, 2), Decimal("7e-9"))


async def test_a_tool_registry_even_one_that_is_also_a_dict():
    class Registry(dict):
        def specs(self):
            return [each.spec for each in self.values()]

    probe = Probe(call("one"))
    await probe.run(Agent("a", tools=Registry(one=tool(lambda: 1, name="one"))))
    assert probe.told == ["1"]


async def test_a_journal_gets_what_the_tracer_gets_even_if_it_is_falsy_or_briefly_away(
    virtual_time,
):
    class Journal(MemoryJournal):
        away = True

        def __len__(self):
            return 0

        async def append(self, events, after):
            self.away = not self.away
            if not self.away:
                raise Unavailable("Away.")
            return await super().append(events, after)

    journal, probe = Journal(), Probe(call("missing"))
    result = await probe.use(journal=journal)
    entries = await journal.read("local", result.run_id)
    assert [event for entry in entries for event in entry.events] == probe.events
    assert probe.events[-1].data.output == "done"


async def test_a_key_value_store_decides_what_has_been_done():
    once = tool(lambda: "did", name="once", key=lambda: "k")
    first, second = MemoryKeyValue(), MemoryKeyValue()
    results = [await Probe(call("once")).use(once, keys=keys) for keys in (first, first, second)]
    assert [result.effects[0].reused for result in results] == [False, True, False]


async def test_a_budget_policy_can_delay_refuse_and_count(virtual_time):
    grants = [Grant("wait"), Grant("granted"), Grant("refused", "The month is spent.")]
    charges = []

    async def reserve(hold):
        return grants.pop(0)

    policy = SimpleNamespace(reserve=reserve, settle=charges.append)
    with pytest.raises(BudgetExceeded, match="The month is spent") as raised:
        await Probe(call("missing")).use(budget_policy=policy)
    assert [charge.usd for charge in charges] == [raised.value.result.cost_usd]


@pytest.mark.parametrize("stage", ["input", "output"])
async def test_no_answer_from_the_guardrail_is_no_progress_until_the_deadline(virtual_time, stage):
    async def check(check):
        if check.stage == stage:
            raise Unavailable("Away.")
        return Verdict("allow")

    with pytest.raises(LimitReached):
        await Probe().use(guardrail=SimpleNamespace(check=check), timeout=3)


async def test_a_broken_tracer_does_not_break_the_run(caplog):
    tracer = SimpleNamespace(record=lambda event: 1 / 0)
    assert (await Agent("a", model=Probe()).run("go", tracer=tracer)).output == "done"
    assert "The tracer failed" in caplog.text


class Part(BaseModel):
    name: str
    parts: list["Part"] = []


class Resolution(BaseModel):
    refunded: Decimal


async def test_a_whole_loop_on_each_provider_from_tailrace_toml(provider):
    @tool(effect="read")
    def find(part: Part, limit: int | None = None):
        if part.name == "gone":
            raise ToolFailed("No such part.")
        return ""

    @tool(effect="irreversible")
    async def refund():
        return {"usd": Decimal("9.50")}

    refund.authorize(lambda: True)
    ask = fake_provider.call
    script = [
        [ask("find", part={"name": "lid"}), ask("find", part={"name": "gone"}), ask("find")],
        ask("refund"),
        {"refunded": "lots"},
        {"refunded": "9.50"},
    ]
    async with provider(script) as fake:
        Path("tailrace.toml").write_text(  # noqa: ASYNC240
            f'[models.smart]\napi = "{fake.api}"\nmodel = "fake"\nbase_url = "{fake.base_url}"\n'
            'price = { input = "3.00", output = "15.00" }\n'
        )
        result = await Agent("support", tools=[find, refund], output=Resolution).run("Broken.")
    assert (result.output, fake.rejections) == (Resolution(refunded="9.50"), [])
    assert result.cost_usd * 10**9 == fake.bill.nanos
    _, failed, invalid, paid = fake.requests[-1].conversation.results
    assert "No such part." in failed
    assert "part: Field required" in invalid
    assert paid == '{"usd":"9.50"}'
