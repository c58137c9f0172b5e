import json
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.config import GuardConfig
from tailrace.errors import ConfigError
from tailrace.guards import DefaultGuardrail, redact_for_telemetry, scan
from tailrace.guards.ner import RECOMMENDED_MODEL, name_finder
from tailrace_schemas.checks import Check
from tests.guards.people import IMPERSONAL, LABELLED, unmarked
from tests.guards.samples import KEY, VISA

SENTENCES = Path(__file__).parents[3] / "shared/data/pii/sentences.jsonl"
STRUCTURED = {"EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS"}
needs_sentences = pytest.mark.skipif(not SENTENCES.exists(), reason="no labelled sentences here")

MIXED = st.lists(
    st.sampled_from([unmarked(each)[0] for each in LABELLED] + IMPERSONAL + [KEY])
    | st.text(" \n\0\"\\'-.:@+(04é\ud800😀", max_size=4),
    max_size=5,
).map("".join)


def spans(text, names=None):
    return [(found.start, found.end, found.type) for found in scan(text, names)]


def precision_and_recall(types, names=None):
    """A finding counts only if its offsets and its type are exactly a label's."""
    labelled, found = set(), set()
    for number, line in enumerate(SENTENCES.read_text().splitlines()):
        row = json.loads(line)
        labelled |= {(number, span["start"], span["end"], span["type"]) for span in row["spans"]}
        found |= {(number, *span) for span in spans(row["text"], names)}
    labelled, found = ({each for each in them if each[3] in types} for them in (labelled, found))
    return len(labelled & found) / len(found), len(labelled & found) / len(labelled)


@pytest.mark.parametrize("marked", LABELLED, ids=range(len(LABELLED)))
def test_each_value_is_found_exactly(marked):
    text, expected = unmarked(marked)
    assert spans(text) == expected
    document = json.dumps({"note": text})
    stored = DefaultGuardrail().judge(Check("acme", "a", "memory_write", document, True)).text
    assert json.loads(stored) == {"note": redact_for_telemetry(text)}
    assert not any(text[start:end] in redact_for_telemetry(text) for start, end, _ in expected)


@pytest.mark.parametrize("text", IMPERSONAL, ids=range(len(IMPERSONAL)))
def test_other_numbers_pass(text):
    assert [text[start:end] for start, end, _ in spans(text)] == []


@pytest.mark.parametrize("module", ["_pydatetime", "statistics", "zipapp", "calendar", "colorsys"])
def test_source_code_passes(module):
    source = (Path(sysconfig.get_path("stdlib")) / f"{module}.py").read_text()
    assert [source[start:end] for start, end, _ in spans(source)] == []


@needs_sentences
def test_structured_kinds_in_labelled_sentences():
    precision, recall = precision_and_recall(STRUCTURED)
    assert precision >= 0.95
    assert recall >= 0.90


@pytest.mark.parametrize("stage", ["input", "context", "tool_arguments", "tool_result", "output"])
def test_personal_data_stays_in_a_run_and_secrets_do_not(stage):
    verdict = DefaultGuardrail().judge(Check("acme", "a", stage, f"a@example.com {VISA} {KEY}"))
    assert verdict.text == "a@example.com [REDACTED:card] [REDACTED:anthropic_key]"


@pytest.mark.parametrize("stage", ["memory_write", "telemetry"])
def test_neither_reaches_memory_or_telemetry(stage):
    verdict = DefaultGuardrail().judge(Check("acme", "a", stage, f"a@example.com {VISA} {KEY}"))
    assert verdict.text == "[REDACTED:email] [REDACTED:card] [REDACTED:anthropic_key]"


@given(MIXED)
def test_findings_are_ordered_and_none_is_left_in_telemetry(text):
    edges = [edge for start, end, _ in spans(text) for edge in (start, end)]
    assert edges == sorted(edges)
    assert all(0 <= edge <= len(text) for edge in edges)
    assert spans(redact_for_telemetry(text)) == []


@pytest.fixture
def names():
    pytest.importorskip("transformers", reason="the ner extra is not installed")
    return name_finder(RECOMMENDED_MODEL)


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_sentences
def test_names_in_labelled_sentences(names):
    precision, recall = precision_and_recall({"PERSON"}, names)
    assert precision >= 0.87
    assert recall >= 0.85


@pytest.mark.slow
def test_names_are_found_all_through_a_long_text(names):
    text, expected = unmarked(
        "".join(
            "The parcel was late. " * (n % 7)
            + "😀 «PERSON:Mary J. O'Neill-Smith» flew to «GPE:Lisbon» with «PERSON:Tomás Ortega».\n"
            for n in range(20)
        )
    )
    assert spans(text, names) == expected


@pytest.mark.slow
async def test_with_a_model_names_stay_out_of_memory(names):
    guardrail = DefaultGuardrail(GuardConfig(ner_model=RECOMMENDED_MODEL, timeout=60))
    note = json.dumps({"note": "Maria Lopez moved to Denver.", "to": "m@example.com"})
    assert (await guardrail.check(Check("acme", "a", "input", note, True))).action == "allow"
    verdict = await guardrail.check(Check("acme", "a", "memory_write", note, True))
    assert json.loads(verdict.text) == {
        "note": "[REDACTED:person] moved to [REDACTED:place].",
        "to": "[REDACTED:email]",
    }


def test_a_model_that_cannot_be_used_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"tailrace\[ner\]|cannot be loaded"):
        DefaultGuardrail(GuardConfig(ner_model=str(tmp_path)))


@pytest.mark.parametrize("stage", ["memory_write", "telemetry"])
def test_json_numbers_reach_neither_memory_nor_telemetry(stage):
    document = f'[{VISA}, 7, {{"phone": 4155550100, "order": {VISA}, "n": 1.5e3}}]'
    verdict = DefaultGuardrail().judge(Check("acme", "a", stage, document, True))
    kept = {"phone": "[REDACTED:phone]", "order": int(VISA), "n": 1500}
    assert json.loads(verdict.text) == ["[REDACTED:card]", 7, kept]


@pytest.mark.parametrize(
    ("around", "is_card"),
    [
        ('{"card_number": @@}', True),
        ('{"creditCard":\n@@, "n": 1}', True),
        ('{"card": {"number": @@}}', True),
        ('{"cards": [@@, 1, @@, @@, @@, @@, @@]}', True),
        ('{"card_id": @@}', False),
        ('[{"card": 1}, @@]', False),
        ('["card", @@]', False),
        ("@@", False),
    ],
)
def test_in_a_run_a_json_number_is_redacted_only_if_its_key_names_a_card(around, is_card):
    check = Check("acme", "a", "tool_result", around.replace("@@", VISA), True)
    expected = around.replace("@@", '"[REDACTED:card]"') if is_card else ""
    assert DefaultGuardrail().judge(check).text == expected
