"""Where a tenant may connect. No I/O."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

from yarl import URL

from tailrace.config import EgressConfig, EgressLists, Settings
from tailrace.egress.addresses import INTERNAL, Address, destination, kind_of
from tailrace.egress_rules import HOST_NAME, Rule, rule_from
from tailrace.errors import AccessDenied

MAX_URL_LENGTH = 8192


class EgressDenied(AccessDenied):
    """The policy forbids the URL, or one that it redirects to.

    The message names the host, but not what it resolved to, nor the path or query.
    """


@dataclass(frozen=True, slots=True)
class EgressPolicy:
    limits: EgressConfig
    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...]
    only: tuple[tuple[Rule, ...], ...]
    """A destination must be on each of these lists."""

    @classmethod
    def of(cls, settings: Settings, tenant: str) -> Self:
        layers: list[EgressLists] = [settings.egress]
        if tenant in settings.tenants:
            layers.append(settings.tenants[tenant].egress)
        return cls(
            settings.egress,
            tuple(rule_from(text) for layer in layers for text in layer.allow),
            tuple(rule_from(text) for layer in layers for text in layer.deny),
            tuple(tuple(map(rule_from, layer.only)) for layer in layers if layer.only is not None),
        )

    def check_url(self, given: str | URL) -> URL:
        """All that can be judged without a lookup, which would itself carry the name outside."""
        url = _parsed(str(given))
        host = host_of(url)
        if _is_address(host):
            self.check_address(host, host)
        elif not HOST_NAME.fullmatch(host):
            raise EgressDenied(
                f"{host[:80]!r} is neither a host's name nor an address in its usual form."
            )
        else:
            self._check_lists(host, None)
        return url

    def check_address(self, host: str, resolved: str) -> None:
        """Judge an address at which `host` is about to be reached."""
        address = ip_address(resolved)
        self._check_lists(host, address)
        kind = kind_of(address)
        # Whoever controls a name chooses its address, so a name alone never opens a metadata one.
        allowed = _has_address(self.allow, address) or (
            kind in INTERNAL and _has_name(self.allow, host)
        )
        if kind != "public" and not allowed:
            what = "it" if kind in INTERNAL else "its address"
            raise EgressDenied(
                f"{host} is at a {kind} address. To reach it, add {what} to egress.allow."
            )

    def _check_lists(self, host: str, address: Address | None) -> None:
        if _has_name(self.deny, host) or (address and _has_address(self.deny, address)):
            raise EgressDenied(f"{host} is refused by egress.deny.")
        for rules in self.only:
            if address is None:  # It may yet prove to be in one of the networks.
                by_address = not all(isinstance(rule, str) for rule in rules)
            else:
                by_address = _has_address(rules, address)
            if not (by_address or _has_name(rules, host)):
                raise EgressDenied(f"{host} is not in egress.only.")


def host_of(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")


def _parsed(text: str) -> URL:
    if len(text) > MAX_URL_LENGTH:
        raise EgressDenied(f"The URL is longer than {MAX_URL_LENGTH:,} characters.")
    with suppress(ValueError):  # Its message would quote the URL, which may hold a token.
        url = URL(text)
        if url.raw_user or url.raw_password:
            raise EgressDenied("A URL may not hold credentials. Send them in a header.")
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    raise EgressDenied("Only a whole, well-formed http:// or https:// URL can be fetched.")


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        ip_address(host)
        return "%" not in host  # A zone picks one of this machine's own links.
    return False


def _has_name(rules: Iterable[Rule], host: str) -> bool:
    return any(
        host.endswith(rule[1:]) if rule.startswith("*.") else host == rule
        for rule in rules
        if isinstance(rule, str)
    )


def _has_address(rules: Iterable[Rule], address: Address) -> bool:
    forms = address, destination(address)
    return any(form in rule for rule in rules if not isinstance(rule, str) for form in forms)
