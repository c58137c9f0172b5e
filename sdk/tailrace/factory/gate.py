"""The merge gate: a pure function of what was found about one commit. No model has a say in it."""

from dataclasses import dataclass
from typing import Literal

from tailrace.factory.text import clipped
from tailrace.factory.tracker import Pull

type Action = Literal["merge", "wait", "revise", "examine", "merged", "rejected", "stopped"]


@dataclass(frozen=True, slots=True)
class Evidence:
    """The commit at which each thing was found to hold."""

    checked: str | None = None
    reviewed: str | None = None
    confirmed: str | None = None
    """By a person, in one of Tailrace's own approvals."""
    heard: tuple[str, ...] = ()
    """Objections that the coder has had a turn for. They still block."""

    @property
    def commit(self) -> str | None:
        return self.checked if self.checked == self.reviewed else None


@dataclass(frozen=True, slots=True)
class Ruling:
    action: Action
    why: str = ""
    commit: str | None = None
    objections: tuple[tuple[str, str], ...] = ()
    """For `revise`: an id, and others' words."""


@dataclass(frozen=True, slots=True)
class Gate:
    base: str
    approvals: int
    """How many people must approve on the tracker. With none, one must confirm."""
    required_ci: tuple[str, ...] = ()

    def rule(self, pull: Pull, evidence: Evidence) -> Ruling:
        """Only `merge` merges, and it names the commit."""
        ruling = self.before_approval(pull, evidence)
        if ruling.action != "merge":
            return ruling
        people = {each.by for each in pull.reviews if each.approves and each.commit == pull.head}
        if len(people) < self.approvals:
            return Ruling("wait", f"{pull.head} has {len(people)} of {self.approvals} approvals.")
        if not self.approvals and evidence.confirmed != pull.head:
            return Ruling("rejected", f"Nobody has approved {pull.head}.")
        if not pull.is_mergeable:
            return Ruling("wait", "A conflict or a branch rule stands in the way.")
        return ruling

    def before_approval(self, pull: Pull, evidence: Evidence) -> Ruling:
        head = pull.head
        if pull.state == "merged":
            return Ruling("merged", commit=head)
        if pull.state == "closed":
            return Ruling("rejected", "The pull request was closed.")
        if pull.base != self.base:
            return Ruling("rejected", "The pull request was given another base.")
        if head != evidence.commit:
            return Ruling("examine", f"{head} has not been checked and reviewed.", head)

        objections = _objections(pull)
        if new := tuple(each for each in objections if each[0] not in evidence.heard):
            return Ruling("revise", objections=new)
        if objections or not all(each.approves for each in pull.reviews):
            return Ruling("wait", "CI has failed, or a person has asked for changes.")
        missing = set(self.required_ci) - {each.name for each in pull.checks}
        if missing or any(each.state == "pending" for each in pull.checks):
            return Ruling("wait", "CI has not finished.")
        if pull.is_draft:
            return Ruling("wait", "The pull request is a draft.")
        return Ruling("merge", commit=head)


def _objections(pull: Pull) -> list[tuple[str, str]]:
    failed = [
        (f"{pull.head} ci {each.name}", clipped(f"{each.name}: failed\n{each.text}"))
        for each in pull.checks
        if each.state == "failed"
    ]
    asked = [
        (f"review {each.id}", clipped(each.text))
        for each in pull.reviews
        if not each.approves and each.commit == pull.head
    ]
    return [*asked, *failed]
