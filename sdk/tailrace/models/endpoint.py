"""Where a model's requests go and with what credentials, settled once at start-up."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models.credentials import Credentials
from tailrace.models.framing import Framing, server_sent_events
from tailrace.scrubber import hide

JSON_HEADERS = {"accept": "application/json", "content-type": "application/json"}

# An SDK's other headers come from the environment, and belong to the vendor's account.
_PUBLIC_HEADERS = {*JSON_HEADERS, "anthropic-version", "user-agent"}


@dataclass(frozen=True, slots=True)
class Vendor:
    id: str
    """As genai-prices names it."""
    key_variable: str
    url_variable: str
    sdk_defaults: Callable[[str, str | None], tuple[str, Mapping[str, object]]]
    """From a key and a base URL, the base URL and the headers that the official SDK would use."""
    key_header: str = "authorization"


@dataclass(frozen=True, slots=True)
class Endpoint:
    vendor: str
    """Whose prices apply, unless the address says otherwise."""
    url: URL
    headers: Mapping[str, str] = field(repr=False)
    key: str = field(default="", repr=False)
    stream_url: URL | None = None
    credentials: Credentials | None = None
    framing: Framing = server_sent_events


def find_endpoint(alias: str, config: ModelConfig, vendor: Vendor, path: str) -> Endpoint:
    """The vendor's own service, or a server that imitates it."""
    custom = config.base_url is not None
    key = ""
    if config.api_key_env or not custom:
        key = read_key(alias, config.api_key_env or vendor.key_variable, required=not custom)
    if config.base_url is not None:
        checked_url(config.base_url, f"models.{alias}.base_url")
    elif vendor.url_variable in os.environ:
        checked_url(os.environ[vendor.url_variable], vendor.url_variable)
    # Given no key, an SDK would look for one in the environment and on disk.
    base_url, defaults = vendor.sdk_defaults(key or "unused", config.base_url)
    headers = {
        name.lower(): value
        for name, value in defaults.items()
        if isinstance(value, str) and _is_sent(name.lower(), custom=custom)
    }
    if key:
        headers[vendor.key_header] = (
            f"Bearer {key}" if vendor.key_header == "authorization" else key
        )
    return Endpoint(vendor.id, URL(base_url) / path, headers, key)


def _is_sent(header: str, *, custom: bool) -> bool:
    return header in _PUBLIC_HEADERS if custom else not header.startswith("x-stainless")


def read_key(alias: str, variable: str, *, required: bool) -> str:
    key = os.environ.get(variable, "").strip()
    hide(key)
    where = f"models.{alias}.api_key_env"
    if not (variable.isascii() and variable.isidentifier()):
        # Not quoted, since it is probably the key itself.
        raise ConfigError(f"{where}: give the name of an environment variable, not its value.")
    if required and not key:
        raise ConfigError(
            f"{where}: {variable} is not set. Set it to the API key, or name another variable."
        )
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{where}: {variable} has characters that no API key has. Set it again.")
    return key


def checked_url(text: str, where: str) -> URL:
    url = _http_url(text)
    if url is None or url.user or url.password or url.query_string or url.fragment:
        raise ConfigError(
            f'{where}: write an address like "https://host:8000/path", with no credentials '
            "or query. A key goes in the variable that api_key_env names."
        )
    return url


def _http_url(text: str) -> URL | None:
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    return None


def proxy_for(url: URL) -> URL | None:
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or _is_exempt(url, proxies.get("no", "")):
        return None
    proxy = _http_url(address if "://" in address else f"http://{address}")
    if proxy is None:
        raise ConfigError(
            f"The proxy for {url.host} is not an http or https address. Change "
            f"{url.scheme.upper()}_PROXY or ALL_PROXY, or add the host to NO_PROXY."
        )
    return proxy


def _is_exempt(url: URL, no_proxy: str) -> bool:
    """As urllib reads NO_PROXY, and with the wildcards and networks that the SDKs add."""
    host = url.host or ""
    for entry in map(str.strip, no_proxy.split(",")):
        if entry == "*" or (entry.startswith("*.") and host.endswith(entry[1:])):
            return True
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
    return bool(proxy_bypass(f"{host}:{url.port}"))
