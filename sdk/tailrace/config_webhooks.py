"""The `[webhooks]` section of the configuration."""

from typing import Annotated

from pydantic import Field

from tailrace.config_base import Section

_HOUR = 3600


class WebhooksConfig(Section):
    retry_delays: tuple[Annotated[float, Field(gt=0, le=7 * 24 * _HOUR)], ...] = (
        *(1, 5, 30, 300, 1800),
        *(hours * _HOUR for hours in (2, 5, 10, 14, 20, 24)),
    )
    """Seconds before each retry of a delivery. After the last, it has failed."""
