"""The addresses and credentials of the clouds that host other vendors' APIs."""

import os
import re
from urllib.parse import quote

from yarl import URL

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models import credentials
from tailrace.models.endpoint import JSON_HEADERS, Endpoint, checked_url, read_key
from tailrace.models.framing import aws_events

_IDENTIFIER = re.compile(r"[a-z0-9][a-z0-9.:-]*")


def bedrock(alias: str, config: ModelConfig) -> Endpoint:
    region = _setting(alias, "region", config.region, "AWS_REGION", "AWS_DEFAULT_REGION")
    signer = credentials.aws(f"models.{alias}", region)
    key = _optional_key(alias, config, "AWS_BEARER_TOKEN_BEDROCK")
    base = _base(alias, config, f"https://bedrock-runtime.{region}.amazonaws.com")
    model = f"{base}/model/{quote(config.model, safe=':')}"
    return Endpoint(
        "aws",
        URL(f"{model}/invoke", encoded=True),
        JSON_HEADERS | ({"authorization": f"Bearer {key}"} if key else {}),
        key,
        stream_url=URL(f"{model}/invoke-with-response-stream", encoded=True),
        credentials=None if key else signer,
        framing=aws_events,
    )


def vertex(
    alias: str, config: ModelConfig, version: str, publisher: str, methods: tuple[str, str]
) -> Endpoint:
    """`methods` are those for a whole reply and for a stream."""
    if config.api_key_env:
        raise ConfigError(
            f"models.{alias}.api_key_env: Vertex uses Google's application default credentials. "
            "Remove this key."
        )
    region = _setting(alias, "region", config.region, "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")
    project = _setting(
        alias, "project", config.project, "ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"
    )
    host = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}.get(
        region, f"{region}-aiplatform"
    )
    base = _base(alias, config, f"https://{host}.googleapis.com").removesuffix(f"/{version}")
    model = (
        f"{base}/{version}/projects/{project}/locations/{region}"
        f"/publishers/{publisher}/models/{quote(config.model, safe='@')}"
    )
    whole, streamed = (URL(f"{model}:{method}", encoded=True) for method in methods)
    signer = credentials.google(f"models.{alias}")
    return Endpoint("google", whole, JSON_HEADERS, stream_url=streamed, credentials=signer)


def foundry(alias: str, config: ModelConfig) -> Endpoint:
    base = _resource(alias, config, "services.ai").removesuffix("/anthropic")
    url = URL(f"{base}/anthropic/v1/messages", encoded=True)
    if key := _optional_key(alias, config, "ANTHROPIC_FOUNDRY_API_KEY"):
        return Endpoint("azure", url, JSON_HEADERS | {"x-api-key": key, "api-key": key}, key)
    signer = credentials.entra(f"models.{alias}, with no key,", "https://ai.azure.com/.default")
    return Endpoint("azure", url, JSON_HEADERS, credentials=signer)


def azure(alias: str, config: ModelConfig, path: str) -> Endpoint:
    base = _resource(alias, config, "openai").removesuffix("/v1").removesuffix("/openai")
    if config.api_version is None:
        url = URL(f"{base}/openai/v1/{path}", encoded=True)
    else:
        if path != "responses":
            path = f"deployments/{quote(config.model, safe='')}/{path}"
        url = URL(f"{base}/openai/{path}", encoded=True) % {"api-version": config.api_version}
    if key := _optional_key(alias, config, "AZURE_OPENAI_API_KEY"):
        header = {"api-key": key} if config.api_version else {"authorization": f"Bearer {key}"}
        return Endpoint("azure", url, JSON_HEADERS | header, key)
    scope = "https://cognitiveservices.azure.com/.default"
    signer = credentials.entra(f"models.{alias}, with no key,", scope)
    return Endpoint("azure", url, JSON_HEADERS, credentials=signer)


def _optional_key(alias: str, config: ModelConfig, variable: str) -> str:
    """A key that is named must be there; the cloud's usual variable is used if it is set."""
    return read_key(alias, config.api_key_env or variable, required=bool(config.api_key_env))


def _base(alias: str, config: ModelConfig, otherwise: str) -> str:
    return str(checked_url(config.base_url or otherwise, f"models.{alias}.base_url")).rstrip("/")


def _resource(alias: str, config: ModelConfig, service: str) -> str:
    if config.base_url is None:
        raise ConfigError(
            f"models.{alias}.base_url: give the resource's endpoint, such as "
            f'"https://NAME.{service}.azure.com".'
        )
    return _base(alias, config, config.base_url)


def _setting(alias: str, name: str, given: str | None, *variables: str) -> str:
    value = given or next(filter(None, map(os.environ.get, variables)), "")
    if not _IDENTIFIER.fullmatch(value):
        problem = f"{value!r} is no {name}" if value else "it is required"
        raise ConfigError(f"models.{alias}.{name}: {problem}. Set it here, or in {variables[0]}.")
    return value
