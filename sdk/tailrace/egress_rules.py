"""Hosts and networks, as the configuration's egress lists write them."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network

type Rule = IPv4Network | IPv6Network | str
"""A network, a host's name, or `*.` and a domain for every name under it."""

# A name whose last label is a number is an IPv4 address to the system's resolver: 0x7f.1.
HOST_NAME = re.compile(r"([a-z0-9_-]{1,63}\.){0,126}(?!(\d+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}")


def rule_from(text: str) -> Rule:
    with suppress(ValueError):
        return ip_network(text)
    name = text.lower().removesuffix(".")
    if not HOST_NAME.fullmatch(name.removeprefix("*.")):
        raise ValueError(
            'write a host like "api.example.com" or "*.example.com" (in ASCII, with no scheme or '
            'port), an address, or a network by its first address, like "10.1.0.0/16"'
        )
    return name
