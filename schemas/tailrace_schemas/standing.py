"""Whether a run can still act, for code that keeps something in that run's name."""

from msgspec import Struct


class RunNamed(Struct, frozen=True):
    tenant: str
    run: str


class Standing(Struct, frozen=True):
    home: str
    """Names this tenant in this deployment. A run from another home is unknown here."""
    is_over: bool
    """It has ended, as have its children; or there is no such run, as after an erasure."""
    cost_usd: str | None = None
    """If it has ended and is still on record."""
