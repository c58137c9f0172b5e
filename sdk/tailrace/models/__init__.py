"""Models by configuration. An adapter is imported only when an alias uses it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tailrace.config import ModelConfig
    from tailrace.ports import Model

__all__ = ["build_model"]

# The module behind each `api`. Each has a function `build(alias, config) -> Model`.
_ADAPTERS = {
    "anthropic": "anthropic",
    "openai-chat": "openai_chat",
    "scripted": "scripted",
}


def build_model(alias: str, config: "ModelConfig") -> "Model":
    """The model that `[models.ALIAS]` describes, or a ConfigError. It uses no network."""
    adapter = import_module(f"{__name__}.{_ADAPTERS[config.api]}")
    model: Model = adapter.build(alias, config)
    return model
