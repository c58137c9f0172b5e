"""The policy as a pure function: nothing here resolves a name or opens a socket."""

from ipaddress import IPv4Address, IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tailrace.config import Settings
from tailrace.egress import EgressDenied, EgressPolicy
from tailrace.egress.addresses import kind_of
from tailrace.egress.fetching import _first_request, _redirected


def policy(tenant="acme", acme=None, **egress):
    return EgressPolicy.of(
        Settings(egress=egress, tenants={"acme": {"egress": acme or {}}}), tenant
    )


def reaches(policy, host, address):
    try:
        policy.check_url(f"https://{host}/")
        policy.check_address(host.lower().removesuffix("."), address)
    except EgressDenied:
        return False
    return True


FORBIDDEN = {
    "loopback": ["127.0.0.1", "127.9.9.9", "[::1]", "[::ffff:127.0.0.1]", "[64:ff9b::7f00:1]"],
    "private": ["10.0.0.1", "172.31.0.1", "192.168.1.1", "[fd12::1]", "[2002:a00:1::]"],
    "link-local": ["169.254.169.254", "[fe80::1]", "[::ffff:a9fe:a9fe]"],
    "carrier-grade": ["100.64.0.1"],
    "metadata": ["100.100.100.200", "168.63.129.16", "[fd00:ec2::254]"],
    "multicast": ["224.0.0.1", "[ff02::1]"],
    "reserved": [
        *("0.0.0.0", "255.255.255.255", "198.18.0.1", "192.0.0.192", "[::]", "[::127.0.0.1]"),
        *("[64:ff9b:1::1]", "[2001::1]", "[fec0::1]", "[::ffff:0:7f00:1]"),
    ],
    "usual form": ["2130706433", "0177.0.0.1", "0x7f.1", "0X7F000001", "127.1", "0"],
    "": ["127.0.0.1.", "\uff11\uff12\uff17\u30020.0.1", "[fe80::1%25eth0]", "%31%32%37.0.0.1"],
}


@pytest.mark.parametrize(
    ("cause", "host"), [(cause, host) for cause, hosts in FORBIDDEN.items() for host in hosts]
)
def test_no_spelling_of_an_inner_address_passes(cause, host):
    with pytest.raises(EgressDenied, match=cause or "."):
        policy().check_url(f"http://{host}/")


@pytest.mark.parametrize(
    "url",
    [
        *("file:///etc/passwd", "ftp://a.test/", "ws://a.test/", "//a.test/", "a.test", "http://"),
        *("http://a.test:0/", "http://a.test:99999/", "http://[::1/", "http://a..test/"),
        *("http://me:hunter2@a.test/", "http://a.test\\@b.test/?hunter2"),
        pytest.param("http://a.test/" + "hunter2" * 2000, id="long"),
    ],
)
def test_only_a_plain_web_url_passes_and_the_error_does_not_quote_it(url):
    with pytest.raises(EgressDenied) as refusal:
        policy().check_url(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("host", ["8.8.8.8", "[2606:4700::1]", "[64:ff9b::808:808]", "bücher.test"])
def test_a_public_destination_passes(host):
    assert policy().check_url(f"https://{host}:8443/a?b=c").port == 8443


@given(st.integers(0, 2**32 - 1))
def test_an_ipv4_address_is_judged_alike_in_each_wrapping(number):
    kind = kind_of(IPv4Address(number))
    for wrapped in (0xFFFF << 32 | number, 0x64FF9B << 96 | number, 0x2002 << 112 | number << 80):
        assert kind_of(IPv6Address(wrapped)) == kind
    assert kind != "public" or IPv4Address(number).is_global


@given(st.text("htps:/[]@.%\\01xé \n", max_size=16).map("http://".__add__) | st.text())
def test_any_text_is_a_web_url_or_is_denied(text):
    try:
        assert policy().check_url(text).scheme in ("http", "https")
    except EgressDenied as refusal:
        assert refusal.message.isprintable()


def test_a_name_opens_inner_addresses_but_only_a_network_opens_link_local_ones():
    named = policy(allow=["*.corp.test"])
    assert reaches(named, "Wiki.Corp.test.", "10.0.0.1")
    assert not reaches(named, "evilcorp.test", "10.0.0.1")
    assert not reaches(named, "wiki.corp.test", "169.254.169.254")
    assert reaches(policy(allow=["169.254.1.0/24"]), "a.test", "169.254.1.1")


def test_a_redirect_cannot_drop_tls():
    request = _first_request(policy().check_url("https://a.test/"), {})
    with pytest.raises(EgressDenied, match="from https to http"):
        _redirected(policy(), request, 302, "http://a.test/")


def test_a_denial_wins_in_every_spelling():
    strict = policy(deny=["bad.test", "8.8.8.0/24"], acme={"allow": ["bad.test", "8.8.8.8"]})
    assert not reaches(strict, "BAD.test.", "1.1.1.1")
    assert not reaches(strict, "good.test", "::ffff:8.8.8.8")
    assert reaches(strict, "good.test", "1.1.1.1")


def test_a_tenants_lists_are_its_own_and_cannot_widen_only():
    lists = {"allow": ["10.1.0.0/16"], "only": ["a.test", "b.test"]}
    acme, other = (policy(who, lists, only=["a.test", "1.1.1.0/24"]) for who in ("acme", "other"))
    assert reaches(acme, "a.test", "10.1.0.1")
    assert not reaches(other, "a.test", "10.1.0.1")
    assert not reaches(acme, "b.test", "8.8.8.8")
    assert reaches(other, "c.test", "1.1.1.1")
    assert not reaches(acme, "c.test", "1.1.1.1")
    assert not reaches(policy(only=[]), "a.test", "1.1.1.1")


@pytest.mark.parametrize("rule", ["https://a.test", "a.test:80", "10.0.0.1/8", "*", "10.1", ""])
def test_a_rule_that_could_never_match_is_a_mistake(rule):
    with pytest.raises(ValidationError, match="write a host like"):
        policy(deny=[rule])
