import pytest

from tailrace import Agent, ConfigError, ModelError, tool
from tailrace.config import Settings
from tailrace.testing import Cassette, NetworkForbidden, forbid_network
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Answer, HttpError, call

KEY = "key-of-the-provider-0123456789"
LEAKED = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


@tool(effect="read")
async def find_order(order_id: str) -> str:
    return "Shipped."


AGENT = Agent("support", instructions="Be brief.", tools=[find_order])


async def test_what_was_recorded_plays_with_no_key_and_no_network(provider, tmp_path, monkeypatch):
    path = tmp_path / "tapes" / "order.json"
    script = [
        Answer(calls=[call("find_order", order_id="A1")], thinking="Look it up."),
        f"It has shipped. {KEY} {LEAKED}",
    ]
    monkeypatch.setenv("MY_KEY", KEY)
    async with provider(script, api_key=KEY) as fake:
        settings = Settings(models={"smart": fake.config(api_key_env="MY_KEY")})
        with Cassette(path, record=True):
            live = await AGENT.run("Where is A1?", settings=settings)
        monkeypatch.delenv("MY_KEY")
        with Cassette(path), forbid_network():
            played = await AGENT.run("Where is A1?", settings=settings)
            *pieces, _ = [each async for each in AGENT.stream("Where is A1?", settings=settings)]
            with pytest.raises(ModelError, match=r"no such request.*is A1.* for .*is B2.*record"):
                await AGENT.run("Where is B2?", settings=settings)
        assert (len(fake.requests), fake.rejections) == (2, [])

    assert (played.usage, played.cost_usd) == (live.usage, live.cost_usd)
    assert played.output.startswith("It has shipped.")
    assert "".join(each.text for each in pieces) == played.output
    assert not [word for word in (KEY, LEAKED, "127.0.0.1") if word in path.read_text()]


async def test_a_refusal_is_played_as_it_came(tmp_path):
    async with FakeOpenAI([HttpError(400, "No such model.")]) as fake:
        settings = Settings(models={"smart": fake.config()})
        for record in (True, False):
            with (
                Cassette("a.json", record=record),
                pytest.raises(ModelError, match="No such model"),
            ):
                await AGENT.run("Hi.", settings=settings)
        assert len(fake.requests) == 1


async def test_with_no_cassette_the_switch_stops_a_real_model():
    async with FakeOpenAI(["Hello."]) as fake:
        with pytest.raises(NetworkForbidden), forbid_network():
            await AGENT.run("Hi.", settings=Settings(models={"smart": fake.config()}))
        assert fake.requests == []


def test_a_missing_or_damaged_cassette_says_how_to_record(tmp_path):
    (tmp_path / "bad.json").write_text("{")
    for name in ("absent.json", "bad.json"):
        with pytest.raises(ConfigError, match=f"{name}.*--tailrace-record"), Cassette(name):
            pass
