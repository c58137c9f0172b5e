"""The `[models.*]` sections."""

from typing import Annotated, Literal

from pydantic import Field

from tailrace.budget import Dollars
from tailrace.config.base import Count, Seconds, Section


class Price(Section):
    """US dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class DeclaredCapabilities(Section):
    """Whatever is left out comes from what is known of the model."""

    tools: bool | None = None
    structured_output: bool | None = None
    vision: bool | None = None
    documents: bool | None = None
    context_window: Count | None = None


class ModelConfig(Section):
    api: Literal["anthropic", "openai-responses", "openai-chat", "gemini", "scripted"]
    model: str
    """The provider's model id; for `scripted`, the `module:name` of the script."""
    base_url: str | None = None
    api_key_env: str | None = None
    cloud: Literal["bedrock", "vertex", "foundry", "azure"] | None = None
    region: str | None = None
    project: str | None = None
    api_version: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    """Azure's or Gemini's, in place of the default."""
    max_output_tokens: Count = 8192
    price: Price | None = None
    timeout: Seconds = 600
    idle_timeout: Seconds = 300
    """How long a stream may be silent."""
    reasoning: (
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | Count | None
    ) = None
    """An effort, or a number of tokens. The provider's default if absent."""
    prompt_cache: bool = True
    capabilities: DeclaredCapabilities = Field(default_factory=DeclaredCapabilities)
    classes: tuple[Literal["cheap", "smart", "reasoning"], ...] = ()
    """An agent that names one of these gets the first alias in it that can do its job."""
    fallback: tuple[str, ...] = ()
    """Aliases that a run moves to, in order, when this one's provider fails."""
    concurrency: Count | None = None
    """The most calls at once from one runner to this provider, under any alias."""
