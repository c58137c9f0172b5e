"""What a tool is given to pass to its client."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TOKEN_PREFIX = "tailrace-run-"


def tokens_in(headers: Mapping[str, str]) -> tuple[str, str]:
    """Where OpenAI's clients send one, and where Anthropic's do."""
    return headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")


@dataclass(frozen=True, slots=True)
class ProxiedModel:
    api: str
    """`anthropic`, `openai-responses` or `openai-chat`: the one API in which it can be called."""
    id: str
    """The provider's. A client may ask for this, or for the alias."""
    max_output_tokens: int


@dataclass(frozen=True, slots=True)
class ModelAccess:
    url: str
    """The base URL for Anthropic's clients."""
    token: str = field(repr=False)
    models: Mapping[str, ProxiedModel]
    """By alias, in the order asked for."""

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The variables that both vendors' SDKs read."""
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": self.token,
            "OPENAI_BASE_URL": self.openai_url,
            "OPENAI_API_KEY": self.token,
        }
