"""A case's rulings, in place of the people whom a run asks."""

from collections.abc import Awaitable, Iterable, Sequence
from typing import Literal

from tailrace.approvals import Approver, Verdict
from tailrace.evals.cases import Ruling
from tailrace.evals.metrics import differences
from tailrace_schemas.approvals import Approval, Decision

_DECISIONS: dict[str, Literal["approve", "answer"]] = {"approved": "approve", "answered": "answer"}


def rulings_in(approvals: Iterable[Approval]) -> list[Ruling]:
    """A question's wording is left out, since a model seldom repeats it."""
    return [
        Ruling(
            said.tool,
            {} if said.kind == "question" else said.arguments,
            _DECISIONS.get(said.status, "deny"),
            "" if said.status == "approved" else said.note,
            said.edited,
        )
        for said in approvals
        if said.status not in ("pending", "withdrawn")
    ]


def approver_of(rulings: Sequence[Ruling], otherwise: Approver | None) -> Approver:
    """For one trial. Rulings that fit a call are given in order, and then the last again."""
    used: set[int] = set()

    def fits(ruling: Ruling, asked: Approval) -> bool:
        return ruling.tool == asked.tool and not any(
            differences(ruling.arguments, asked.arguments, "")
        )

    def decide(asked: Approval) -> Verdict | Awaitable[Verdict]:
        if not (fitting := [at for at, ruling in enumerate(rulings) if fits(ruling, asked)]):
            return otherwise(asked) if otherwise else False
        used.add(chosen := next((at for at in fitting if at not in used), fitting[-1]))
        ruling = rulings[chosen]
        if ruling.decision == "answer":
            return Decision("answer", answer=ruling.text)
        return Decision(ruling.decision, ruling.edited, reason=ruling.text)

    return decide
