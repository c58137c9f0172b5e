"""The `[proxy]` section."""

from typing import Annotated

from pydantic import Field

from tailrace.config.base import Section


class ProxyConfig(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^/?#@\s]+/?$")] | None = None
    """Where runners reach the gateways, if not at each one's own host and port."""
    host: str = "127.0.0.1"
    """In library mode, the address at which the model proxy listens, and which clients get."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
