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

# An SDK's other headers come from the environment, and belong to the vendor's account.
_PUBLIC_HEADERS = {"accept", "anthropic-version", "content-type", "user-agent"}


@dataclass(frozen=True, slots=True)
class Vendor:
    id: str
    """As genai-prices names it."""
    key_variable: str
    url_variable: str
    sdk_defaults: Callable[[str, str | None], tuple[str, Mapping[str, object]]]
    """From a key and a base URL, the base URL and the headers that the official SDK would use."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: URL
    headers: Mapping[str, str] = field(repr=False)
    proxy: URL | None = field(repr=False)
    key: str = field(repr=False)

    def without_secrets(self, text: str) -> str:
        for secret in (self.key, self.proxy and self.proxy.raw_password):
            if secret:
                text = text.replace(secret, "[secret]")
        return text


def find_endpoint(alias: str, config: ModelConfig, vendor: Vendor, path: str) -> Endpoint:
    key = _key(alias, config, vendor)
    if config.base_url is not None:
        _check_url(config.base_url, f"models.{alias}.base_url")
    elif vendor.url_variable in os.environ:
        _check_url(os.environ[vendor.url_variable], vendor.url_variable)
    # Given no key, an SDK would look for one in the environment and on disk.
    base_url, defaults = vendor.sdk_defaults(key or "unused", config.base_url)
    headers = {
        name.lower(): value
        for name, value in defaults.items()
        if isinstance(value, str) and _is_sent(name.lower(), custom=config.base_url is not None)
    }
    if key:
        headers["authorization"] = f"Bearer {key}"
    url = URL(base_url) / path
    return Endpoint(url, headers, _proxy(url), key)


def _is_sent(header: str, *, custom: bool) -> bool:
    return header in _PUBLIC_HEADERS if custom else not header.startswith("x-stainless")


def _key(alias: str, config: ModelConfig, vendor: Vendor) -> str:
    if config.base_url is not None and config.api_key_env is None:
        return ""
    variable = config.api_key_env or vendor.key_variable
    key = os.environ.get(variable, "").strip()
    where = f"models.{alias}.api_key_env"
    if not (variable.isascii() and variable.isidentifier()):
        # Not quoted, since it is probably the key itself.
        raise ConfigError(f"{where}: give the name of an environment variable, not its value.")
    if not key and config.base_url is None:
        raise ConfigError(
            f"{where}: {variable} is not set. Set it to the API key, or name another variable."
        )
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{where}: {variable} has characters that no API key has. Set it again.")
    return key


def _check_url(text: str, where: str) -> None:
    url = _http_url(text)
    if url is None or url.user or url.password or url.query_string or url.fragment:
        raise ConfigError(
            f'{where}: write an address like "https://host:8000/path", with no credentials '
            "or query. A key goes in the variable that api_key_env names."
        )


def _http_url(text: str) -> URL | None:
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    return None


def _proxy(url: URL) -> URL | None:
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
