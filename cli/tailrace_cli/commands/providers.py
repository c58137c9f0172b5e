"""The hosted model that a first project uses, chosen by which API key is in the environment."""

import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Provider:
    key_variable: str
    api: str
    model: str


PROVIDERS = (
    Provider("ANTHROPIC_API_KEY", "anthropic", "claude-haiku-5-5"),
    Provider("OPENAI_API_KEY", "openai-responses", "gpt-5.6-luna"),
)


def provider_with_key() -> Provider | None:
    return next((each for each in PROVIDERS if os.environ.get(each.key_variable, "").strip()), None)


def announcement(provider: Provider | None) -> str:
    if provider:
        return f"Model: {provider.model}, because {provider.key_variable} is set."
    variables = " nor ".join(each.key_variable for each in PROVIDERS)
    return f"Model: scripted, with pretend prices, because neither {variables} is set."
