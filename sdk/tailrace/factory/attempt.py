"""One attempt at a claimed issue, turn by turn. It is a program: code chooses every step."""

from dataclasses import dataclass, replace

from tailrace import Ask, StepFailed, Steps, step
from tailrace.factory.board import Claim
from tailrace.factory.desk import Desk
from tailrace.factory.gate import Evidence, Ruling
from tailrace.factory.jobs import Ending, Outcome, Verdict
from tailrace.factory.stations import Reading, Stations
from tailrace.factory.text import clipped, quoted
from tailrace.harness import CodingAgent, CodingTask

_MOST_FAILURES = 3
_LONGEST_ISSUE = 70_000
_LONGEST_FEEDBACK = 30_000


@dataclass(frozen=True, slots=True)
class Line:
    desk: Desk
    stations: Stations
    coder: CodingAgent[None]
    reviewer: CodingAgent[Verdict]


class _Ended(Exception):
    def __init__(self, ending: Ending, why: str = "", commit: str | None = None) -> None:
        self.ending, self.why, self.commit = ending, why, commit


class Attempt:
    def __init__(self, line: Line, claim: Claim) -> None:
        self._line, self._claim, self._stations = line, claim, line.stations
        self._tracker, self._rules = line.desk.tracker, line.desk.rules
        self._prompts = self._rules.prompts
        self._issue = Reading()
        self._evidence = Evidence()
        self._feedback: str | None = ""
        """For the coder's next turn. None if the branch is only to be examined."""
        self._refused: dict[str, str] = {}
        """By commit. None gets a second review, or asking often enough would pass anything."""
        self._summary = self._review = ""
        self._pull: int | None = None
        self._turns = self._failures = 0

    def steps(self) -> Steps[Outcome]:
        try:
            yield from self._read()
            while self._turns < self._rules.max_turns:
                self._turns += 1
                if (yield from self._turn()):
                    yield from self._see_through()
            raise _Ended("gave_up", f"It was not done in {self._turns} turns.")
        except _Ended as end:
            return Outcome(
                ending=end.ending,
                why=end.why,
                issue=self._claim.issue,
                pull=self._pull,
                commit=end.commit,
                turns=self._turns,
            )

    def _read(self) -> Steps[None]:
        self._issue = yield from step(self._stations.read, claim=self._claim)
        if self._issue.stop:
            raise _Ended("stopped", self._issue.stop)

    def _turn(self) -> Steps[bool]:
        """Whether it has left a commit that is checked and reviewed."""
        agents = self._line.coder.name, self._line.reviewer.name
        try:
            if self._feedback is not None:
                yield from self._implement(self._feedback)
            self._feedback = yield from self._examine()
        except StepFailed as failure:
            if failure.tool not in agents:
                raise
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                why = f"{_MOST_FAILURES} turns in a row failed, the last in `{failure.tool}`."
                raise _Ended("gave_up", why) from None
            cut_short = self._prompts.cut_short
            if self._feedback is not None and cut_short not in self._feedback:
                self._feedback = f"{self._feedback}\n\n{cut_short}"
            yield from self._read()
            return False
        self._failures = 0
        return self._feedback is None

    def _implement(self, feedback: str) -> Steps[None]:
        prompt = self._prompts.task.format(
            number=self._claim.issue,
            issue=self._quoted_issue(),
            checks=quoted("\n".join(self._rules.checks)),
            feedback=feedback.strip(),
        )
        done = yield from step(self._line.coder, self._task(prompt))
        if done.changed or not self._summary:
            self._summary = clipped(done.summary)
        self._feedback = None
        yield from self._read()

    def _examine(self) -> Steps[str | None]:
        """What is wrong with the branch's head, if anything."""
        prompts = self._prompts
        checked = yield from step(self._stations.check, branch=self._claim.branch)
        commit = checked.commit
        if checked.is_empty:
            return prompts.no_change
        if checked.failure is not None:
            return prompts.check_failed.format(text=quoted(checked.failure))
        if commit in self._refused:
            return self._refused[commit]
        self._evidence = replace(self._evidence, checked=commit)
        if commit == self._evidence.reviewed:
            return None

        prompt = prompts.review.format(number=self._claim.issue, issue=self._quoted_issue())
        done = yield from step(self._line.reviewer, self._task(prompt))
        yield from self._read()
        if done.answer is None or done.commit is None:
            raise _Ended("gave_up", "The routing policy skips reviews, and a merge needs one.")
        if not done.answer.approved:
            said = prompts.review_failed.format(text=quoted(done.answer.comments))
            return self._refused.setdefault(done.commit, said)
        self._evidence = replace(self._evidence, reviewed=done.commit)
        self._review = clipped(done.answer.comments)
        return None

    def _see_through(self) -> Steps[None]:
        """Returns only if another turn is needed."""
        commit = self._evidence.commit
        if commit is None:  # The branch moved between the checks and the review.
            return
        self._pull = yield from step(
            self._stations.propose,
            claim=self._claim,
            earlier=self._pull,
            title=self._issue.title,
            commit=commit,
            summary=self._summary,
            review=self._review,
        )
        ruling = yield from self._at_gate(self._pull, commit)
        match ruling.action:
            case "merged" | "rejected" | "stopped":
                raise _Ended(ruling.action, ruling.why, ruling.commit)
            case "revise":
                ids, texts = zip(*ruling.objections, strict=True)
                self._evidence = replace(self._evidence, heard=self._evidence.heard + ids)
                text = quoted("\n\n".join(texts), _LONGEST_FEEDBACK)
                self._feedback = self._prompts.objections.format(text=text)
        yield from self._read()

    def _at_gate(self, pull: int, commit: str) -> Steps[Ruling]:
        stations, where = self._stations, {"issue": self._claim.issue, "pull": pull}
        if isinstance(self._rules.approval, Ask) and self._evidence.confirmed != commit:
            # Nobody is asked about a commit that CI may yet refuse.
            ruling = yield from step(
                stations.watch, evidence=self._evidence, approved=False, **where
            )
            if ruling.action != "merge":
                return ruling
            yield from self._confirm(pull, commit)
        for _ in range(_MOST_FAILURES):
            ruling = yield from step(
                stations.watch, evidence=self._evidence, approved=True, **where
            )
            if ruling.action == "merge":
                ruling = yield from step(stations.merge, evidence=self._evidence, **where)
            if ruling.action != "wait":
                return ruling
        raise _Ended("gave_up", f"The merge was refused {_MOST_FAILURES} times.")

    def _confirm(self, pull: int, commit: str) -> Steps[None]:
        link = self._tracker.link(pull)
        try:
            approved = yield from step(self._stations.confirm, pull_request=link, commit=commit)
        except StepFailed:
            raise _Ended("rejected", "The merge was not approved.") from None
        if approved != (link, commit):
            raise _Ended("rejected", "The approval was edited, and so is of something else.")
        self._evidence = replace(self._evidence, confirmed=commit)

    def _quoted_issue(self) -> str:
        return quoted(f"{self._issue.title}\n\n{self._issue.body}", _LONGEST_ISSUE)

    def _task(self, prompt: str) -> CodingTask:
        return CodingTask(
            prompt=prompt.strip(),
            repository=self._tracker.repository,
            branch=self._claim.branch,
            base=self._tracker.base,
        )
