"""Reserving money before a call, and what the journal says the call then cost."""

from typing import Literal

from msgspec import Struct

from tailrace_schemas.conversation import Usage
from tailrace_schemas.money import Usd

type CostKind = Literal["model", "tool", "embedding", "judge"]


class Share(Struct, frozen=True):
    """What a waiting parent had left. It is one budget for its children and all below them."""

    id: str
    ceiling_usd: Usd


class Hold(Struct, frozen=True, omit_defaults=True):
    """Asks to set aside the worst-case cost of one call. Amounts are nanodollars."""

    id: str
    tenant: str
    user: str
    agent: str
    run: str
    amount: int
    run_spent: int
    """What the run has been charged so far. One claim writes a run, so the claim knows it."""
    run_ceiling: int
    writer: str
    """The claim that asks. Only it can journal the call, and only until another writes."""
    after: int
    """The journal position that the claim had reached."""
    shares: tuple[Share, ...] = ()
    """One for each run above this one."""


class Grant(Struct, frozen=True, omit_defaults=True):
    """`wait` means that only other holds are in the way, so the same hold may be asked again."""

    decision: Literal["granted", "wait", "refused"]
    reason: str = ""


class Held(Struct, frozen=True):
    """The hold that a journaled call runs under."""

    id: str
    usd: Usd
    kind: CostKind
    item: str
    """The provider's model id, or the tool's name."""


class Charge(Struct, frozen=True, omit_defaults=True):
    """Ends a hold. An `estimated` charge is the whole hold, as the true cost was never learnt."""

    hold: str
    usd: Usd
    kind: CostKind
    item: str
    usage: Usage | None = None
    estimated: bool = False
