"""The factory: a program that claims one issue, has a child attempt it, and settles the claim."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from tailrace import Ask, Budget, ConfigError, Program, RequestError, Steps, step
from tailrace.factory.attempt import Attempt, Line
from tailrace.factory.board import BRANCHES, Claim
from tailrace.factory.claims import Claims
from tailrace.factory.desk import Desk
from tailrace.factory.jobs import Job, Outcome, Verdict
from tailrace.factory.prompts import Prompts
from tailrace.factory.rules import Rules
from tailrace.factory.stations import Stations
from tailrace.factory.tracker import Tracker
from tailrace.harness import CodingTask, coding_agent
from tailrace.sandbox import Repository

_STEPS_A_TURN = 16
_BUDGET = Budget(usd="10")
_PROMPTS = Prompts()


class Factory(Program[Job, Outcome]):
    """Each run takes at most one issue, and stays with it until it is merged or given up."""

    def __init__(
        self,
        name: str,
        tracker: Tracker,
        *,
        checks: Sequence[str],
        budget: Budget = _BUDGET,
        label: str = "factory",
        people: Sequence[str] | None = None,
        approval: int | Ask = 1,
        required_ci: Sequence[str] = (),
        max_turns: int = 20,
        at_once: int = 3,
        check_seconds: float = 1800,
        poll: float = 30,
        timeout: float = 14 * 86_400,
        prompts: Prompts = _PROMPTS,
    ) -> None:
        try:
            Repository(tracker.repository, tracker.base)
            rules = Rules(
                checks=checks,
                budget=budget,
                label=label,
                people=people,
                approval=approval,
                required_ci=required_ci,
                max_turns=max_turns,
                at_once=at_once,
                check_seconds=check_seconds,
                poll=poll,
                timeout=timeout,
                prompts=prompts,
            )
        except RequestError as error:
            raise ConfigError(f"Factory {name!r}: {error.message}") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise ConfigError(f"Factory {name!r}: {first['loc'][0]}: {first['msg']}.") from None
        desk = Desk(tracker, rules)
        claims = Claims(desk)
        # A child, because its ceiling is known only once the claim has been made.
        attempt = _attempting(name, desk).as_tool(
            budget=lambda claim: Budget(usd=claim.usd), on_failure="fail"
        )

        def steps(job: Job) -> Steps[Outcome]:
            taken = yield from step(claims.claim, issue=job.issue)
            if taken.claim is None:
                return Outcome(ending="idle", why=taken.why_not, issue=job.issue)
            outcome: Outcome = yield from step(attempt, taken.claim)
            yield from step(claims.release, claim=taken.claim, outcome=outcome)
            return outcome

        super().__init__(
            name,
            steps,
            input=Job,
            output=Outcome,
            tools=[claims.claim, attempt, claims.release],
            budget=budget,
            timeout=timeout,
            description="Takes a labelled issue to a merged pull request.",
        )


def _attempting(name: str, desk: Desk) -> Program[Claim, Outcome]:
    tracker, rules = desk.tracker, desk.rules
    shared: dict[str, Any] = {
        "repositories": [tracker.repository],
        "secret": lambda ctx, _: tracker.token(ctx),
        "budget": rules.budget,
    }
    coder = coding_agent(f"{name}-coder", instructions=rules.prompts.coder, **shared)
    reviewer = coding_agent(
        f"{name}-reviewer",
        role="review",
        answer=Verdict,
        instructions=rules.prompts.reviewer,
        **shared,
    )

    def on_an_issues_branch(task: CodingTask) -> bool:
        """So that no model's work reaches the base but through the gate."""
        return task.base == tracker.base and (task.branch or "").startswith(BRANCHES)

    coder.authorize(on_an_issues_branch)
    reviewer.authorize(on_an_issues_branch)
    line = Line(desk, Stations(desk), coder, reviewer)

    def steps(claim: Claim) -> Steps[Outcome]:
        return (yield from Attempt(line, claim).steps())

    return Program(
        f"{name}-attempt",
        steps,
        input=Claim,
        output=Outcome,
        tools=[*line.stations.tools, coder, reviewer],
        budget=rules.budget,
        timeout=rules.timeout,
        max_steps=_STEPS_A_TURN * (rules.max_turns + 1),
    )
