"""What counts as a quotation, and where one is looked for."""

import json

import msgspec.inspect
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.quotes import Quotes, marks_of
from tailrace_gateway.scrubbing import PROSE
from tailrace_schemas.conversation import ToolSpec
from tailrace_schemas.events import FACT_TYPES
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.routes import Routing

SAID = "I moved to the café in Oslo.\nMy order is ZX-4471, so write to a@b.org."


@pytest.mark.parametrize(
    ("said", "text", "clean"),
    [
        (SAID, "She MOVED to  the Café, I think.", "She (erased), I think."),
        (SAID, "Order zx-4471 is late; a@b.org knows.", "Order (erased) is late; (erased) knows."),
        (SAID, "Her home is now in Oslo.", None),
        (SAID, f"It says {json.dumps(SAID)}", 'It says "(erased)."'),
        (SAID, json.dumps({"a": [SAID, 7]}), '{"a":["(erased).",7]}'),
        ("Use 55512", '{"pin": 55512}', '{"pin":"(erased)"}'),
        ("Project Heron", "On project heron, yes.", "On (erased), yes."),
        ("Yes", "Yes, it is.", None),
        ("@writer go", "The writer went.", None),
        ("我的秘密是住在北京城里", "她说我的秘密是住在北京城里吧", "她说(erased)吧"),
    ],
)
def test_a_quotation_goes_and_the_rest_stays(said, text, clean):
    assert Quotes(marks_of(said)).text(text) == (clean or text)


@pytest.mark.parametrize(
    ("name", "text", "clean"),
    [
        ("ann", "Ann asked @ann.", "(erased) asked @(erased)."),
        ("ann", "Anne, Joann, ann-marie and ann@b.org", None),
        ("7", "Denied by 7 (key_1), 7 times.", "Denied by (erased) (key_1), 7 times."),
        ("erased", "(erased)", None),
    ],
)
def test_a_name_goes_only_where_it_is_whole(name, text, clean):
    assert Quotes((), name).text(text) == (clean or text)


words = st.lists(st.sampled_from(["alpha", "ünï", "12345", "(erased)", '"', "\n", "北", "\\", "a"]))


@given(words.map(" ".join), words.map(" ".join), st.booleans())
def test_scrubbing_comes_to_rest_and_leaves_json_whole(said, around, as_ascii):
    quotes = Quotes(marks_of(said), "alpha")
    clean = quotes.text(json.dumps({"text": f"{around} {said} {around}"}, ensure_ascii=as_ascii))
    assert list(json.loads(clean)) == ["text"] and quotes.text(clean) == clean


NO_ONES_WORDS = """
    task_id task_source pool context session project redacted principal scopes root parent origin
    models model id may_hand_to handed_by previous prompt_digest untrusted_source document policy
    rule findings memories author runner agent_version output_schema fallbacks fragments
    described_by media_type name item hold call_id tool handle notice idempotency_key by call run
    run_id agent undoes extraction user scope escalate_to decided_by alias repository
    usd budget_usd ceiling_usd cost_usd
"""
SCRUBBED_APART = "placeholders line parts"


def test_every_text_in_a_fact_is_scrubbed_or_known_to_need_none():
    kinds, texts = msgspec.inspect, set()

    def visit(name, kind):
        if isinstance(kind, kinds.StrType | kinds.AnyType):
            texts.add(name)
        if name in PROSE or getattr(kind, "cls", None) in (Phrases, ToolSpec, Routing):
            return
        for field in getattr(kind, "fields", ()):
            visit(field.name, field.type)
        inner = [getattr(kind, part, None) for part in ("item_type", "value_type", "type")]
        for each in filter(None, [*inner, *getattr(kind, "types", ())]):
            visit(name, each)

    for fact in FACT_TYPES.values():
        visit("", kinds.type_info(fact))
    assert texts - PROSE - set(f"{NO_ONES_WORDS} {SCRUBBED_APART}".split()) == set()
