"""What a model can do: as its alias declares, else as far as its name tells."""

import re
from typing import Any

from tailrace.config import ModelConfig
from tailrace.ports import Capabilities

_SEES_AND_READS = re.compile(
    r"claude-(?!2|v[12]|instant)|gemini-|gpt-(4o|4\.\d|[5-9]|\d\d)|\bo[134](?!-mini|-preview)\b|o4-mini"
)
_NO_SCHEMAS = re.compile(
    r"claude-([23]|v[12]|instant)|gpt-3\.5|gpt-4(-turbo|-\d|$)|o1-(mini|preview)"
)


def follows_schemas(config: ModelConfig) -> bool:
    declared = config.capabilities.structured_output
    return not _NO_SCHEMAS.search(config.model.lower()) if declared is None else declared


def capabilities_of(config: ModelConfig, context_window: int | None) -> Capabilities:
    """An unknown model is taken to call tools and follow schemas, but to take text alone."""
    name = config.model.lower()
    multimodal = config.api in ("gemini", "scripted") or bool(_SEES_AND_READS.search(name))
    known: dict[str, Any] = {
        "structured_output": follows_schemas(config),
        "vision": multimodal,
        "documents": multimodal,
        "context_window": context_window,
        "max_output_tokens": config.max_output_tokens,
    }
    return Capabilities(**known | config.capabilities.model_dump(exclude_none=True))
