"""Fragments, pins, the kit's own phrases, and attachments."""

import re

import pytest
from msgspec import structs
from pydantic import BaseModel, ValidationError

from tailrace import Agent, ConfigError, Document, Fragment, Image, Phrases, ToolRetry, tool
from tailrace.config import Settings
from tailrace.models.scripted import call
from tailrace.ports import Capabilities
from tailrace_schemas.conversation import Media, Reply
from tailrace_schemas.facts import RunStarted
from tests.kit.probe import Probe, windowed
from tests.models.samples import pdf, picture
from tests.support import fake_provider

TONE = Fragment("tone", {"1": "Be formal.", "2": "Be warm."})
PHOTO = Image(media_type="image/png", data=b"\x89PNG\xff", name="lid.png")
INVOICE = Document(data=b"%PDF-1.7\xff")


async def test_parts_are_joined_and_a_pin_shows_in_the_journal_and_the_version():
    agent = Agent("a", instructions=[TONE, "Help.", lambda ctx: f"For {ctx.tenant}."])
    latest, pinned = Probe(), Probe()
    await latest.run(agent)
    await pinned.run(agent, settings=Settings(pins={"tone": "1"}))
    assert latest.request.instructions == "Be warm.\n\nHelp.\n\nFor local."
    assert pinned.request.instructions.startswith("Be formal.")
    assert pinned.facts(RunStarted)[0].fragments == {"tone": "1"}
    assert {event.agentversion for event in latest.events} == {agent.spec.version}
    (version,) = {event.agentversion for event in pinned.events}
    assert version.endswith("+tone@1") and agent.spec.version not in version


def test_the_configuration_overrides_a_pin_in_code():
    agent = Agent("a", version="7", instructions=Fragment("tone", TONE.versions, pin="1"))
    assert (agent.spec.version, agent.spec_under({"tone": "2"}).version) == ("7+tone@1", "7")


async def test_a_pin_must_name_a_version():
    with pytest.raises(ConfigError, match=r"no version '3' to pin. Its versions are: 1, 2"):
        await Probe().run(Agent("a", instructions=TONE), settings=Settings(pins={"tone": "3"}))


def test_a_folder_is_a_fragment(tmp_path):
    folder = tmp_path / "tone"
    folder.mkdir()
    with pytest.raises(ConfigError, match=r"has no \.md or \.txt file"):
        Fragment.from_folder(folder)
    (folder / "10.md").write_bytes("\ufeffTen é.\r\n".encode())
    (folder / "2.txt").write_text("Two.")
    fragment = Fragment.from_folder(folder)
    assert (fragment.name, list(fragment.versions)) == ("tone", ["2", "10"])
    assert fragment.text({}) == "Ten é."
    (folder / "2.md").write_text("Two again.")
    with pytest.raises(ConfigError, match="both"):
        Fragment.from_folder(folder)


@pytest.mark.parametrize("template", ["{problem}", "{problems.x}", "{problems:d}", "{}", "{"])
def test_a_phrase_that_could_not_be_filled_is_refused(template):
    with pytest.raises(ValueError, match=r"no field|Single '{'"):
        Phrases(repair=template)


async def test_with_every_phrase_replaced_the_kit_adds_no_word_of_its_own(tenant):
    """All that the test supplies is digits and capitals, so a small letter is the kit's."""
    marks = {field.name: f"<{field.name.upper()}>" for field in structs.fields(Phrases)}
    phrases = Phrases(**marks | {"user_said": "U {text}", "tool_said": "T {tool} {text}"})

    def again():
        raise ToolRetry

    tools = [
        tool(lambda: "9" * 20_000, name="BIG", effect="read"),
        tool(lambda: PHOTO, name="PHOTO", effect="read"),
        tool(lambda: 1 / 0, name="BREAK", effect="read"),
        tool(again, name="AGAIN", effect="read", retries=0),
        tool(lambda: "1", name="WRITE"),
        tool(lambda: "1", name="BURN", effect="irreversible"),
    ]
    names = ["BIG", "PHOTO", "BREAK", "AGAIN", "WRITE", "BURN", "NONE", "BIG", "BIG", "BIG"]
    turns = [*map(call, names), call("BIG", X=1), [call("NONE")] * 17, "X", "1"]
    said = set()

    def script(request):
        said.add(request.instructions)
        said.update(
            getattr(m, "content", None) or m.text for m in request.messages if type(m) is not Reply
        )
        return turns.pop(0) if request.tools else "0"

    agent = Agent("a", model=windowed(script, 2500), tools=tools, output=int, phrases=phrases)
    assert (await agent.run("1")).output == 1
    assert [text for text in said if re.search("[a-z]", text)] == []
    assert len(set(re.findall(r"<\w+>", "".join(said)))) >= 12


class Claim(BaseModel):
    note: str
    photos: list[Image]
    invoice: Document


CLAIM = Claim(note="Broken.", photos=[PHOTO], invoice=INVOICE)
LABELLED = '{"note":"Broken.","photos":["(attachment 1)"],"invoice":"(attachment 2)"}'
MEDIA = Media("image/png", PHOTO.data, "lid.png"), Media("application/pdf", INVOICE.data)


async def test_attachments_in_the_input_go_as_media_and_not_as_text():
    probe = Probe()
    await probe.run(Agent("a", input=Claim), CLAIM)
    assert (probe.prompt, probe.request.messages[0].media) == (LABELLED, MEDIA)


@pytest.mark.parametrize(
    ("value", "text", "media"),
    [
        (PHOTO, "(attachment 1)", MEDIA[:1]),
        (["Two:", PHOTO, INVOICE], '["Two:","(attachment 1)","(attachment 2)"]', MEDIA),
        (CLAIM, LABELLED, MEDIA),
    ],
)
async def test_a_tool_may_return_attachments_at_any_depth(value, text, media):
    probe = Probe(call("fetch"))
    await probe.use(tool(lambda: value, name="fetch"))
    assert (probe.told, probe.request.messages[2].media) == ([text], media)


async def test_a_result_that_the_model_cannot_read_is_named_and_left_out():
    probe = Probe(call("fetch"))
    probe.capabilities = Capabilities(vision=True)
    await probe.use(tool(lambda: [PHOTO, INVOICE], name="fetch"))
    assert probe.request.messages[2].media == MEDIA[:1]
    assert "application/pdf, which this model cannot read" in probe.told[0]


def test_an_attachment_is_read_from_a_file_and_has_a_limit(tmp_path):
    (tmp_path / "lid.png").write_bytes(PHOTO.data)
    assert Image.from_file(tmp_path / "lid.png") == PHOTO
    assert Image.model_validate_json(PHOTO.model_dump_json()) == PHOTO
    with pytest.raises(ValidationError, match="20 MiB"):
        Document(data=bytes((20 << 20) + 1))


async def test_each_provider_accepts_attachments_in_the_input_and_in_a_result(provider):
    photo, invoice = Image(media_type="image/png", data=picture()), Document(data=pdf())
    claim = Claim(note="Broken.", photos=[photo], invoice=invoice)
    agent = Agent("a", input=Claim, tools=[tool(lambda: claim, name="fetch", effect="read")])
    can = {"vision": True, "documents": True, "context_window": 200_000}
    async with provider([fake_provider.call("fetch"), "Seen."]) as fake:
        settings = Settings(models={"smart": fake.config(capabilities=can)})
        assert (await agent.run(claim, settings=settings)).output == "Seen."
    seen = fake.requests[-1].conversation.media
    assert [each.data for each in seen] == [photo.data, invoice.data] * 2
