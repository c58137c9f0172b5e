"""Which addresses are not public. Python's own answer differs between its patch releases."""

from ipaddress import IPv4Address, IPv6Address, ip_network

type Address = IPv4Address | IPv6Address

INTERNAL = frozenset({"loopback", "private", "carrier-grade NAT"})
"""The kinds at which an operator's own servers live."""

_KINDS = {
    # First, since some lie inside the ranges below: Alibaba's, AWS's, Google's and Azure's.
    "cloud metadata": ["100.100.100.200", "fd00:ec2::/32", "fd20:ce::254", "168.63.129.16"],
    "loopback": ["127.0.0.0/8", "::1"],
    "private": ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"],
    "carrier-grade NAT": ["100.64.0.0/10"],
    "link-local": ["169.254.0.0/16", "fe80::/10"],
    "multicast": ["224.0.0.0/4", "ff00::/8"],
    "reserved": [
        *("0.0.0.0/8", "192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15", "240.0.0.0/4"),
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20"),
        *("2001::/23", "::/3", "4000::/2", "8000::/1"),  # Teredo, and all outside 2000::/3.
    ],
}
_NETWORKS = [(ip_network(each), kind) for kind, networks in _KINDS.items() for each in networks]
_NAT64 = ip_network("64:ff9b::/96")


def destination(address: Address) -> Address:
    """Where a packet ends up: IPv4-mapped, NAT64 and 6to4 addresses each carry an IPv4 one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def kind_of(address: Address) -> str:
    address = destination(address)
    return next((kind for network, kind in _NETWORKS if address in network), "public")
