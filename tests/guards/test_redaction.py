import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import luhn

from tailrace.guards import DefaultGuardrail, cards
from tailrace.guards.rules import default_scanner, personal_scanner
from tailrace.guards.scanner import SIEVED_BYTES, Scanner
from tailrace_schemas.checks import Check, Verdict
from tests.guards.samples import (
    INNOCENT,
    KEY,
    PEM,
    PLACED,
    SECRETS,
    VISA,
    card,
    grouped,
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


def test_json_too_deep_to_check_is_blocked():
    verdict = judge("[" * 200_000 + "]" * 200_000, is_json=True)
    assert (verdict.action, verdict.code) == ("block", "too_large")


def test_a_marker_is_no_cue_for_the_next_number():
    barcodes = f" {card('4', 13)}" * 50
    assert cleaned(VISA + barcodes) == "[REDACTED:card]" + barcodes


@given(st.text("0123456789", min_size=15, max_size=15))
def test_the_check_digit_decides(digits):
    assert (judge(f"4{digits}").action == "redact") == luhn.is_valid(f"4{digits}")


NUMBERS = (
    st.builds(card, st.sampled_from(["4", "55", "37", "36", "50", "9"]), st.integers(12, 19))
    | st.text("0123456789", min_size=15, max_size=15).map("4{}".format)
    | st.text("0123456789", min_size=15, max_size=15).map(lambda rest: card(f"4{rest}", 16))
)
JOINTS = st.sampled_from(
    [
        "\n",
        ",",
        " ",
        "-",
        ".",
        "",
        " card ",
        "é",
        "_",
        "+",
        "\\n",
        " id: ",
        "\ncard for order 7: ",
        " card id ",
        " DE44 ",
        '":  #  "  ',
        "x ",
    ]
)
TO_BE_SIEVED = b"\n" * SIEVED_BYTES


@given(st.lists(st.tuples(NUMBERS | NUMBERS.map(grouped), JOINTS, JOINTS).map("".join), max_size=8))
def test_the_sieve_changes_no_finding(pieces):
    numbers = "".join(pieces).encode()
    text = numbers + TO_BE_SIEVED + numbers
    unsieved = Scanner([replace(rule, sieve=None) for rule in cards.RULES])
    assert default_scanner().find(text) == unsieved.find(text)


VALUES = st.sampled_from(
    [
        *("hunter2!x", "Zk3=9a.b:c==", "only-some-words", "12345678", "$DB_PASS_1", "cfg.db.pw2"),
        *(
            "/run/s3/x",
            "base64",
            "myKey1",
            "a1b2c3.",
            "{{vault1}}",
            "[REDACTED:password]",
            "f(x1)yz",
        ),
    ]
) | st.text("aK1_-.:=$%*/(&!x", min_size=5, max_size=9)
ASSIGNMENTS = st.builds(
    "{0}{1}{2}{3}{2}{4}".format,
    st.sampled_from(["password", "export DB_PASSWORD", "  api_key", "secret"]),
    st.sampled_from(["=", ": ", " = "]),
    st.sampled_from(["", '"', "'"]),
    VALUES,
    st.sampled_from(["\n", "\r\n"]),
)


@given(st.lists(ASSIGNMENTS, max_size=6))
def test_a_list_of_assignments_has_the_findings_of_its_lines(lines):
    plain = ("password=s3cr3t!\n" * 8, "secret=s3cr3t!\n" * 8)
    text = "".join(f"{each}{line * 2}" for line in lines for each in plain).encode() + TO_BE_SIEVED
    unsieved = Scanner([replace(rule, sieve=None) for rule in default_scanner().rules])
    assert default_scanner().find(text) == unsieved.find(text)


ADDRESSES = st.sampled_from(["git@x.io", "a@2x.png", "p@1.2.io", "a@self.b", "é@x.io", "f(a@x.io"])


@given(st.lists(ADDRESSES | st.just("a.b@c-d.co.uk;" * 8), max_size=6), JOINTS)
def test_a_mailing_list_has_the_findings_of_its_addresses(pieces, joint):
    text = joint.join(pieces).encode() + TO_BE_SIEVED
    unsieved = Scanner([replace(rule, sieve=None) for rule in personal_scanner().rules])
    assert personal_scanner().find(text) == unsieved.find(text)


@pytest.mark.parametrize("written", [str, grouped])
def test_a_table_of_numbers_is_judged_without_a_call_for_each(written):
    wrong = VISA[:-1] + str((int(VISA[-1]) + 1) % 10)
    text = f"{written(wrong)},{written(VISA)}\n".encode() * 300
    never_confirmed = Scanner([replace(rule, confirm=lambda *_: ()) for rule in cards.RULES])
    found = [text[start:end].decode() for start, end, _ in never_confirmed.find(text)]
    assert found == [written(VISA)] * 300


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
