"""Who holds which issue, and what each has cost: one text that all factories share. No I/O.

A claim holds all that is left of the issue's budget, and its release settles the real cost. One
that is never released lapses, and is charged in full, as the ledger charges a lost call.
"""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

BRANCHES = "tailrace/issue-"

type Dollars = Annotated[Decimal, Field(ge=0, decimal_places=9)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Claim(_Frozen):
    issue: int
    run: str
    labelling: str
    branch: str
    usd: Dollars
    until: AwareDatetime
    """Later than its run's deadline, so no run works under a claim that has lapsed."""
    home: str | None = None
    """Of its run, so that another run there can learn that it is over."""


class Account(_Frozen):
    claim: Claim | None = None
    spent: Dollars = Decimal(0)
    answered: str | None = None
    """The labelling that has had its attempt."""
    merges: int = 0


class Board(_Frozen):
    issues: dict[int, Account] = {}

    def account(self, issue: int) -> Account:
        return self.issues.get(issue, Account())

    def claims(self) -> list[Claim]:
        return [each.claim for each in self.issues.values() if each.claim]

    def held_by(self, run: str) -> Claim | None:
        return next((claim for claim in self.claims() if claim.run == run), None)

    def as_of(self, now: datetime) -> Self:
        board = self
        for claim in self.claims():
            if claim.until <= now:
                board = board.released(claim, claim.usd, answered=False)
        return board

    def refusal(self, issue: int, labelling: str | None, at_once: int) -> str | None:
        account = self.account(issue)
        if account.claim:
            return f"Run {account.claim.run} has issue {issue}."
        if labelling is not None and account.answered == labelling:
            return f"Issue {issue} has had its attempt. Label it anew for another."
        return self.no_room(at_once)

    def no_room(self, at_once: int) -> str | None:
        held = len(self.claims())
        return f"Issues in work: {held}, and at_once is {at_once}." if held >= at_once else None

    def claimed(
        self,
        issue: int,
        labelling: str,
        run: str,
        budget: Decimal,
        until: datetime,
        home: str | None = None,
    ) -> Self:
        account = self.account(issue)
        # A branch that was squashed into the base would conflict with it.
        again = f"-{account.merges + 1}" if account.merges else ""
        claim = Claim(
            issue=issue,
            run=run,
            labelling=labelling,
            branch=f"{BRANCHES}{issue}{again}",
            usd=max(Decimal(0), budget - account.spent),
            until=until,
            home=home,
        )
        return self._with(issue, account.model_copy(update={"claim": claim}))

    def released(
        self, claim: Claim, cost: Decimal, *, answered: bool, merged: bool = False
    ) -> Self:
        account = self.account(claim.issue)
        if account.claim != claim:
            return self
        settled = Account(
            spent=account.spent + cost,
            answered=claim.labelling if answered else account.answered,
            merges=account.merges + merged,
        )
        return self._with(claim.issue, settled)

    def _with(self, issue: int, account: Account) -> Self:
        return self.model_copy(update={"issues": {**self.issues, issue: account}})
