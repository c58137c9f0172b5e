"""The requests that the gateway owes to other people's servers, as they are listed."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

type DeliveryStatus = Literal["pending", "delivered", "failed"]


class Delivery(Struct, frozen=True):
    id: str
    """The same in every attempt. A signed webhook has it as `webhook-id`."""
    kind: str
    run_id: str | None
    destination: str
    """The endpoint's name, or else its host: a URL's path may hold a token."""
    status: DeliveryStatus
    attempts: int
    error: str | None
    """Why the last attempt failed."""
    created_at: datetime
    next_at: datetime | None
    finished_at: datetime | None


class DeliveryList(Struct, frozen=True):
    deliveries: list[Delivery]
    next: str | None
    """Pass as `after` for the next page."""


class Resent(Struct, frozen=True):
    deliveries: int
