"""The `[proxy]` section."""

from typing import Annotated

from pydantic import Field

from tailrace.config_base import Section


class ProxyConfig(Section):
    host: str = "127.0.0.1"
    """The address at which a runner serves the model proxy, and which it gives to clients."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
