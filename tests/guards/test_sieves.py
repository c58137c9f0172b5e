"""Shortcuts change no finding: each is held to its rules, run on one candidate at a time."""

import ipaddress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.guards.credentials import ASSIGNED
from tailrace.guards.redaction import rewrite
from tailrace.guards.rules import default_scanner, personal_scanner
from tailrace.guards.scanner import SIEVED_BYTES, Scanner
from tests.guards.samples import VISA, card, grouped

AMEX = card("37", 15)
RULES = (*default_scanner().rules, *personal_scanner().rules)
FAST = Scanner(RULES)
PLAIN = Scanner([replace(rule, sieve=None) for rule in RULES])


def one_of(*choices):
    return st.sampled_from(choices)


def crowd_of(*lines):
    """Enough to call for a sieve."""
    return "\n" * SIEVED_BYTES + "".join(f"{line}\n" * 64 for line in lines)


def assert_same_findings(pieces, crowd):
    text = "".join([*pieces, crowd, *pieces]).encode()
    found, expected = FAST.find(text), PLAIN.find(text)
    assert list(found) == expected
    assert rewrite(text, False, found) == rewrite(text, False, expected)


def as_amex(number):
    return f"{number[:4]} {number[4:10]}-{number[10:]}"


DIGITS = st.text("0123456789", min_size=15, max_size=15)
NUMBERS = (
    st.builds(card, one_of("4", "55", "37", "36", "50", "63", "9"), st.integers(12, 19))
    | st.builds(card, one_of("4", "37", "36", "50", "63"), st.integers(14, 16))
    | DIGITS.map("4{}".format)
    | DIGITS.map(lambda rest: card(f"4{rest}", 16))
)
JOINTS = one_of(
    *("\n", ",", " ", "-", ".", "", " card ", "é", "_", "+", "\\n", " id: ", " card id ", "x "),
    *("\ncard for order 7: ", " DE44 ", '":  #  "  ', " panel ", "[REDACTED:card]", " " * 55),
)
WRITTEN = NUMBERS | NUMBERS.map(grouped) | NUMBERS.map(as_amex)


@given(st.lists(st.tuples(WRITTEN, JOINTS, JOINTS).map("".join), max_size=8))
def test_a_table_has_the_findings_of_its_numbers(pieces):
    assert_same_findings(pieces, crowd_of(VISA, grouped(VISA)))


ALL_NAMES = [name.decode() for assigned in ASSIGNED for name in assigned.names]
NAMES = one_of("password", "export DB_PASSWORD", ";Pwd", "pwd", "apiKey", "secret", "token", "")
QUOTES = one_of("", "", '"', "'", "\0", '\\"', '\\\\"', "\\'", '"]', "]")
WORDS = one_of(
    *("hunter2!x", "Zk3=9a.b:c==", "only-some-words", "my_secret_goes_in_this_place", "12345678"),
    *("$DB_PASS_1", "cfg.db.pw2", "/run/s3/x", "base64", "myKey1", "a1b2c", "{{vault1}}", "f("),
    *("[REDACTED:password]", "密码密码1", "é", "..", ":", "password=", "secret", "\\"),
) | st.text("aK1_-.:=$%*/(&!x", min_size=5, max_size=9)
ASSIGNMENTS = st.builds(
    "{0}{1}{2}{3}{4}{3}{5}".format,
    NAMES,
    QUOTES,
    one_of("=", ": ", " = ", ":=", "\t =>  ", "==", "::"),
    QUOTES,
    st.lists(WORDS, min_size=1, max_size=2).map("".join),
    one_of("\n", "\r\n", "&", ";", " ", ",", ".", '"', ""),
)


@settings(max_examples=200)
@given(st.lists(ASSIGNMENTS, max_size=8))
def test_a_crowd_of_assignments_has_the_findings_of_each(pieces):
    assert_same_findings(pieces, crowd_of("password=s3cr3t!"))


def test_every_name_is_known_in_a_crowd_and_no_part_of_one():
    spellings = (it for name in ALL_NAMES for it in (name, name.upper(), name[1:], name[:-1]))
    assert_same_findings([f" {it}=s3cr3t!" for it in spellings], crowd_of("secret=s3cr3t!"))


def test_a_crowd_may_hold_no_value_at_all():
    assert not FAST.find(crowd_of("password=......").encode())


ADDRESSES = one_of("git@x.io", "a@2x.png", "p@1.2.io", "a@self.b", "é@x.io", "f(a@x.io")


@given(st.lists(ADDRESSES | st.just("a.b@c-d.co.uk;" * 8), max_size=6), JOINTS, ADDRESSES)
def test_a_mailing_list_has_the_findings_of_its_addresses(pieces, joint, crowded):
    assert_same_findings([joint.join(pieces)], crowd_of(crowded))


GROUPS = st.tuples(one_of(*"   -./"), st.text("0159", min_size=1, max_size=5)).map("".join)
WITHOUT_NEEDS = Scanner([replace(rule, needs=None) for rule in personal_scanner().rules])


@settings(max_examples=200)
@given(one_of("01", "020", "0151", "(020)", "8"), st.lists(GROUPS, max_size=5), JOINTS)
def test_what_a_phone_rule_needs_hides_no_number(first, groups, joint):
    text = "".join([first, *groups, joint]).encode()
    assert personal_scanner().find(text) == WITHOUT_NEEDS.find(text)


@pytest.mark.parametrize("leading", range(2, 9))
@pytest.mark.parametrize("trailing", range(7))
def test_an_ipv6_address_has_as_many_groups_as_python_allows(leading, trailing):
    address = ":".join(["2001"] * leading) + "::" + ":".join(["a"] * trailing)
    try:
        expected = bool(ipaddress.IPv6Address(address))
    except ValueError:
        expected = False
    assert ((0, len(address), "ip") in FAST.find(address.encode())) == expected


@pytest.mark.parametrize(
    ("row", "secret"),
    [
        *(("@@,", number) for number in (VISA, grouped(VISA), AMEX, as_amex(AMEX))),
        (f"order: {VISA}\ncard: @@\n", VISA),
        ("user=ann&password=@@&", "s3cr3t!"),
        ('export API_KEY="@@"\r\n', "s3cr3té"),
        ("{'db_pass' => '@@', 'secret': cfg.key2}, ", "s3cr3t!"),
        ('{\\"password\\": \\"@@\\"}', "s3cr3t!"),
        ("@@; ", "ann@example.com"),
    ],
)
def test_a_crowd_is_judged_without_a_call_for_each(row, secret):
    text = row.replace("@@", secret).encode() * 1000
    never_confirmed = Scanner([replace(rule, confirm=lambda *_: ()) for rule in RULES])
    found = [text[start:end].decode() for start, end, _ in never_confirmed.find(text)]
    assert found == [secret] * 1000
