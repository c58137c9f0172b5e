import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import luhn

from tailrace.guards import DefaultGuardrail
from tailrace.guards.rules import default_scanner
from tailrace_schemas.checks import Check, Verdict
from tests.guards.samples import (
    INNOCENT,
    KEY,
    PEM,
    PLACED,
    SECRETS,
    VISA,
    card,
    noise,
    redaction,
)

SENTENCES = Path(__file__).parents[3] / "shared/data/pii/sentences.jsonl"
GUARDRAIL = DefaultGuardrail()

FRAGMENTS = st.lists(
    st.sampled_from([secret for _, secret in SECRETS])
    | st.sampled_from([around.replace("@@", secret) for _, around, secret in PLACED])
    | st.sampled_from([*INNOCENT, "password=", "card", "://a:"])
    | st.text(" \n\0\"\\'-.:@4é\ud800😀", max_size=3),
    max_size=6,
).map("".join)
DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.just(int(VISA)) | FRAGMENTS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "password"]), inner)
    ),
    max_leaves=6,
)


def judge(text, is_json=False):
    return GUARDRAIL.judge(Check("acme", "support", "tool_result", text, is_json))


def cleaned(text, is_json=False):
    verdict = judge(text, is_json)
    assert verdict.action != "block"
    return verdict.text if verdict.action == "redact" else text


@pytest.mark.parametrize(
    ("kind", "around", "secret"),
    [(kind, "é (@@), ok", secret) for kind, secret in SECRETS] + PLACED,
    ids=[case[0] for case in SECRETS + PLACED],
)
def test_only_the_secret_is_replaced(kind, around, secret):
    text, expected = around.replace("@@", secret), around.replace("@@", f"[REDACTED:{kind}]")
    assert judge(text) == redaction(expected, kind)
    assert json.loads(cleaned(json.dumps([text]), is_json=True)) == [expected]
    escaped = "".join(f"\\u{ord(character):04x}" for character in text)
    assert json.loads(cleaned(f'"{escaped}"', is_json=True)) == expected


@pytest.mark.parametrize("text", INNOCENT, ids=range(len(INNOCENT)))
def test_ordinary_data_is_untouched(text):
    assert judge(text) == Verdict("allow")
    assert judge(json.dumps({"text": text}), is_json=True) == Verdict("allow")


def test_json_keeps_all_but_the_secret_byte_for_byte():
    document = '{ "n":%s, "n": 1.10e400,\n"s":"\\u00e9\\/\\u0000", "k":"\\n%s", "k": [] }'
    redacted = cleaned(document % (VISA, KEY), is_json=True)
    assert redacted == document % (VISA, "[REDACTED:anthropic_key]")


def test_a_json_key_marks_its_whole_value():
    document = json.dumps({"Password": 'a"b\\' + noise(6), "next": "x"})
    redacted = json.loads(cleaned(document, is_json=True))
    assert redacted == {"Password": "[REDACTED:password]", "next": "x"}


def test_a_private_key_is_found_across_json_strings():
    redacted = json.loads(cleaned(json.dumps(["a", *PEM.split("\n"), "b"]), is_json=True))
    assert redacted == ["a", *["[REDACTED:private_key]"] * 5, "b"]


def test_what_is_not_json_is_treated_as_text():
    assert cleaned(f'{{"n": {VISA}, "a\\n{KEY}', is_json=True) == (
        '{"n": [REDACTED:card], "a\\n[REDACTED:anthropic_key]'
    )


@given(st.lists(FRAGMENTS, max_size=3), st.booleans())
def test_escapes_elsewhere_change_no_redaction(strings, ascii_only):
    document = json.dumps([KEY, *strings], ensure_ascii=ascii_only)
    escapes = json.dumps("\t" * 500)
    expected = f"[{cleaned(document, is_json=True)}, {escapes}]"
    assert cleaned(f"[{document}, {escapes}]", is_json=True) == expected


@pytest.mark.parametrize("password", ["[", "[R", "[REDACTED", "[REDACTED-1", "[RE[x", "[@R"])
def test_a_password_in_a_url_may_begin_like_a_marker(password):
    assert cleaned(f"db://ann:{password}@host") == "db://ann:[REDACTED:password]@host"


@pytest.mark.parametrize("closing", ['"', '\\"'])
@pytest.mark.parametrize("last", ["x", "é"])
def test_a_value_is_redacted_whole_however_its_quotes_are_escaped(last, closing):
    assert (
        cleaned(f'password=\\"s3cr3t{last}{closing}') == f'password=\\"[REDACTED:password]{closing}'
    )


def test_json_too_deep_to_check_is_blocked():
    verdict = judge("[" * 200_000 + "]" * 200_000, is_json=True)
    assert (verdict.action, verdict.code) == ("block", "too_large")


def test_a_marker_is_no_cue_for_the_next_number():
    barcodes = f" {card('4', 13)}" * 50
    assert cleaned(VISA + barcodes) == "[REDACTED:card]" + barcodes


@given(st.text("0123456789", min_size=15, max_size=15))
def test_the_check_digit_decides(digits):
    assert (judge(f"4{digits}").action == "redact") == luhn.is_valid(f"4{digits}")


@given(FRAGMENTS)
def test_redaction_is_idempotent(text):
    assert judge(cleaned(text)) == Verdict("allow")


@given(DOCUMENTS, st.booleans())
def test_json_keeps_its_shape_and_numbers(value, ascii_only):
    def shape(value):
        if isinstance(value, dict):
            return {key: shape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [shape(inner) for inner in value]
        return str if isinstance(value, str) else value

    redacted = cleaned(json.dumps([value, f"\n{KEY}"], ensure_ascii=ascii_only), is_json=True)
    assert shape(json.loads(redacted)[0]) == shape(value)
    assert json.loads(redacted)[1] == "\n[REDACTED:anthropic_key]"
    assert judge(redacted, is_json=True) == Verdict("allow")


@pytest.mark.skipif(not SENTENCES.exists(), reason="the labelled sentences are not here")
def test_cards_in_labelled_sentences():
    labelled, found = set(), set()
    for number, line in enumerate(SENTENCES.read_text().splitlines()):
        row = json.loads(line)
        text = row["text"].encode()
        found |= {(number, text[start:end]) for start, end, _ in default_scanner().find(text)}
        labelled |= {
            (number, row["text"][span["start"] : span["end"]].encode())
            for span in row["spans"]
            if span["type"] == "CREDIT_CARD"
        }
    assert found <= labelled
    assert len(found) >= 0.95 * len(labelled) > 0


def test_importing_the_guards_loads_no_heavy_library():
    script = "import sys, tailrace.guards; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"re2", "stdnum", "pydantic"} & set(loaded)
