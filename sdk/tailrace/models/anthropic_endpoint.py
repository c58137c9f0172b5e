"""Where Anthropic's API is served."""

from collections.abc import Mapping
from dataclasses import replace

from tailrace.config import ModelConfig
from tailrace.models import clouds
from tailrace.models.endpoint import Endpoint, Vendor, find_endpoint

VERSION = "2026-10-21"
"""The API version that is asked of the clouds. A test holds it equal to the SDK's."""


def anthropic_endpoint(alias: str, config: ModelConfig) -> Endpoint:
    match config.cloud:
        case "bedrock":
            return clouds.bedrock(alias, config)
        case "vertex":
            methods = ("rawPredict", "streamRawPredict")
            return clouds.vertex(alias, config, "v1", "anthropic", methods)
        case "foundry":
            endpoint = clouds.foundry(alias, config)
            return replace(endpoint, headers={**endpoint.headers, "anthropic-version": VERSION})
        case _:
            return find_endpoint(alias, config, _VENDOR, "v1/messages")


def _sdk_defaults(key: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    from anthropic import Anthropic
    from httpx2 import BaseTransport, Client

    unused = Client(transport=BaseTransport())
    with Anthropic(api_key=key, base_url=base_url, http_client=unused, open_telemetry=False) as sdk:
        return str(sdk.base_url), sdk.default_headers


_VENDOR = Vendor("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", _sdk_defaults)
