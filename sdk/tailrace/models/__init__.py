"""Models by configuration. An adapter is imported only when an alias uses it."""

from importlib import import_module
from typing import TYPE_CHECKING

from tailrace.errors import ConfigError

if TYPE_CHECKING:
    from tailrace.config import ModelConfig
    from tailrace.ports import Model

__all__ = ["build_model"]

# The module behind each `api`, with a function `build(alias, config) -> Model`, and its clouds.
# A new API needs a `Dialect` and an `Assembler`, its name here and in `ModelConfig.api`, and a
# strict fake in `APIS` (tests/models/asking.py), which puts it through the conformance suite.
_ADAPTERS = {
    "anthropic": ("anthropic", ("bedrock", "vertex", "foundry")),
    "openai-responses": ("openai_responses", ("azure",)),
    "openai-chat": ("openai_chat", ("azure",)),
    "gemini": ("gemini", ("vertex",)),
    "scripted": ("scripted", ()),
}
# The clouds and APIs to which a key applies.
_SPECIAL_KEYS = {
    "region": ("bedrock", "vertex"),
    "project": ("vertex",),
    "api_version": ("azure", "gemini"),
}


def build_model(alias: str, config: "ModelConfig") -> "Model":
    """The model that `[models.ALIAS]` describes, or a ConfigError. It uses no network."""
    module, clouds = _ADAPTERS[config.api]
    if config.cloud and config.cloud not in clouds:
        raise ConfigError(
            f"models.{alias}.cloud: api {config.api!r} is not served on {config.cloud!r} "
            f"(its clouds: {', '.join(clouds) or 'none'})."
        )
    for key, users in _SPECIAL_KEYS.items():
        if getattr(config, key) and config.cloud not in users and config.api not in users:
            raise ConfigError(f"models.{alias}.{key}: it applies only to {' and '.join(users)}.")
    model: Model = import_module(f"{__name__}.{module}").build(alias, config)
    return model
