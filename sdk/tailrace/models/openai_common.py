"""What OpenAI's two APIs share: addresses, cache keys and usage."""

import re
from collections.abc import Mapping, Set
from hashlib import sha256
from typing import Any

from msgspec import Struct

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models import clouds
from tailrace.models.dialect import CACHE_KEY, Dialect, Negotiable, Tokens
from tailrace.models.endpoint import Endpoint, Vendor, find_endpoint
from tailrace.models.pricing import Metered
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Usage

NEGOTIABLE_CACHE_KEY = Negotiable(CACHE_KEY, re.compile(CACHE_KEY))

_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")
_OPENAI_MODEL = re.compile(r"(?:^|[/:])(?:gpt-|o)(\d+)(?:\.(\d+))?")


def openai_endpoint(alias: str, config: ModelConfig, path: str) -> Endpoint:
    if isinstance(config.reasoning, int):
        raise ConfigError(
            f'models.{alias}.reasoning: this API takes an effort, such as "high", and no number.'
        )
    if config.cloud == "azure":
        return clouds.azure(alias, config, path)
    return find_endpoint(alias, config, _VENDOR, path)


def _sdk_defaults(key: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    from httpx2 import BaseTransport, Client
    from openai import OpenAI

    unused = Client(transport=BaseTransport())
    with OpenAI(api_key=key, base_url=base_url, http_client=unused) as sdk:
        return str(sdk.base_url), sdk.default_headers


_VENDOR = Vendor("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", _sdk_defaults)


class OpenAIDialect(Dialect):
    def __init__(self, config: ModelConfig, host: str | None = None) -> None:
        super().__init__(config)
        self.host = host
        self._at_openai = bool(_OPENAI_HOST.fullmatch(host or ""))
        self.official = self._at_openai or config.cloud == "azure"
        """Not merely a compatible server."""
        named = _OPENAI_MODEL.search(config.model)
        self.write_premium = named is not None and (int(named[1]), int(named[2] or 0)) >= (5, 6)
        self.keyed = self.official or named is not None
        """Whether to send a cache key. Other servers cache with none, and some refuse one."""

    def common_settings(self, request: ModelRequest, without: Set[str]) -> dict[str, Any]:
        settings = {"model": self.config.model}
        if self._at_openai:  # A project's own default tier can be dearer than the bound allows.
            settings["service_tier"] = "default"
        if self.keyed and self.config.prompt_cache and CACHE_KEY not in without:
            settings[CACHE_KEY] = sha256(f"tailrace:{request.tenant}".encode()).hexdigest()[:32]
        return settings


class CacheDetails(Struct):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None


def metered(
    prompt: int, output: int, details: CacheDetails | None, tier: str | None
) -> Metered | None:
    if not prompt:  # No request is empty: the server does not count.
        return None
    read = min(details.cached_tokens or 0, prompt) if details else 0
    written = min(details.cache_write_tokens or 0, prompt - read) if details else 0
    mode = {"service_tier": tier} if tier and tier != "default" else None
    return Metered(Usage(prompt, output, read, written), mode=mode)
