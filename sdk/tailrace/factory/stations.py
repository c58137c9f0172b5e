"""The tools of one attempt at an issue: read it, check a commit, propose it, wait, and merge."""

from dataclasses import dataclass, replace
from functools import partial

from tailrace import Ask, Conflict, Tool, ToolRetry
from tailrace.factory.board import Claim
from tailrace.factory.desk import Desk, patient_tool, patiently
from tailrace.factory.gate import Evidence, Gate, Ruling
from tailrace.factory.text import LONGEST_QUOTE, clipped, headline, quoted
from tailrace.factory.tracker import Context
from tailrace.sandbox import Command, Repository, open_workspace, run, sandbox_for

MERGE_SECONDS = 60.0

_FOR_EVER = 10**9
"""The run's deadline ends the wait."""
_GIT_SECONDS = 900


@dataclass(frozen=True, slots=True)
class Reading:
    title: str = ""
    body: str = ""
    stop: str | None = None


@dataclass(frozen=True, slots=True)
class Checked:
    commit: str
    is_empty: bool = False
    failure: str | None = None


class Stations:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._tracker, self._rules = desk, desk.tracker, desk.rules
        rules = desk.rules
        reviewers = 0 if isinstance(rules.approval, Ask) else rules.approval
        self._gate = Gate(desk.tracker.base, reviewers, tuple(rules.required_ci))

        self.read = patient_tool(self.read_issue, "read")
        seconds = _GIT_SECONDS + len(rules.checks) * rules.check_seconds
        self.check = patient_tool(self.run_checks, "read", timeout=seconds)
        self.propose = patient_tool(self.open_pull_request, "idempotent")
        self.watch = patient_tool(self.await_gate, "read", retries=_FOR_EVER)
        self.merge = patient_tool(self.merge_pull_request, "irreversible", timeout=MERGE_SECONDS)
        self.merge.reconcile(self.find_merge)
        self.confirm = Tool(approve_merge, effect="read")
        self.confirm.authorize(lambda: isinstance(rules.approval, Ask) and rules.approval)
        self.tools = self.read, self.check, self.propose, self.watch, self.merge, self.confirm

    async def read_issue(self, ctx: Context, claim: Claim) -> Reading:
        if ctx.parent_id != claim.run:  # A copy of a claim would be a second budget.
            return Reading(stop="The claim is another run's.")
        if (await self._desk.board(ctx)).account(claim.issue).claim != claim:
            return Reading(stop="The board does not have this claim.")
        issue = await self._desk.wanted(ctx, claim.issue)
        return Reading(stop=issue) if isinstance(issue, str) else Reading(issue.title, issue.body)

    async def run_checks(self, ctx: Context, branch: str) -> Checked:
        """On a fresh copy of what was pushed. Whatever they write is thrown away."""
        settings, tracker = ctx.settings, self._tracker
        assert settings is not None and ctx.claim is not None
        limits = settings.sandbox.limits.model_copy(update={"seconds": self._rules.check_seconds})
        async with open_workspace(
            settings,
            Repository(tracker.repository, tracker.base, partial(tracker.token, ctx)),
            tenant=ctx.tenant,
            run_id=ctx.run_id,
            claim=ctx.claim.number,
            branch=branch,
            writable=False,
        ) as workspace:
            if not await workspace.diff():
                return Checked(workspace.head, is_empty=True)
            for line in self._rules.checks:
                command = Command(
                    ["bash", "-o", "pipefail", "-c", "--", f"exec 2>&1; {line}"],
                    tenant=ctx.tenant,
                    folders=workspace.folders,
                    profile="workspace-write",
                    limits=limits,
                )
                ended = await run(sandbox_for(settings), command)
                if ended.exit.ending == "lost":  # That says nothing of the commit.
                    raise ToolRetry(f"A check {ended.exit}.")
                if not ended.exit.ok:
                    said = f"$ {line}\n{ended.stdout.decode(errors='replace')}\nIt {ended.exit}."
                    # Secrets go first, since half of one would not be recognised.
                    failure = clipped(ctx.without_secrets(said), LONGEST_QUOTE // 2)
                    return Checked(workspace.head, failure=failure)
            return Checked(workspace.head)

    async def open_pull_request(
        self,
        ctx: Context,
        claim: Claim,
        earlier: int | None,
        title: str,
        commit: str,
        summary: str,
        review: str,
    ) -> int:
        if earlier is not None:
            pull = await self._tracker.pull(ctx, earlier)
            if pull.state != "open" or pull.base != self._tracker.base:
                return earlier  # A person has had their say, which a second one would undo.
        parts = [
            f"Closes #{claim.issue}. Written by a model, in run `{claim.run}`.",
            f"These checks passed at {commit}:",
            quoted("\n".join(self._rules.checks), LONGEST_QUOTE // 4),
            "The coding agent says:",
            quoted(summary),
            "The review agent approves that commit, and says:",
            quoted(review),
        ]
        title = f"Issue {claim.issue}: {headline(title)}"
        return await self._tracker.propose(ctx, claim.branch, title, "\n\n".join(parts))

    async def await_gate(
        self, ctx: Context, issue: int, pull: int, evidence: Evidence, approved: bool
    ) -> Ruling:
        """Until there is something to do. Between looks the run is parked on a timer."""
        ruling = await self._ruling(ctx, issue, pull, evidence, approved=approved)
        if ruling.action == "wait":
            raise ToolRetry(ruling.why, after=self._rules.poll)
        return ruling

    async def merge_pull_request(
        self, ctx: Context, issue: int, pull: int, evidence: Evidence
    ) -> Ruling:
        """The only call that merges. It asks the gate again, since it may start much later."""
        ruling = await patiently(self._ruling, "read")(ctx, issue, pull, evidence, approved=True)
        if ruling.action != "merge":
            return ruling
        assert ruling.commit is not None
        try:
            await self._tracker.merge(ctx, pull, ruling.commit, f"Resolve issue {issue} (#{pull})")
        except Conflict as error:
            return Ruling("wait", error.message)
        return replace(ruling, action="merged")

    async def find_merge(self, ctx: Context, pull: int) -> Ruling | None:
        """A request that arrives later still can merge only the commit that the gate passed."""
        found = await self._tracker.pull(ctx, pull)
        return Ruling("merged", commit=found.head) if found.state == "merged" else None

    async def _ruling(
        self, ctx: Context, issue: int, number: int, evidence: Evidence, *, approved: bool
    ) -> Ruling:
        wanted = await self._desk.wanted(ctx, issue)
        # Read second, since a merge closes the issue and must not be taken for a stop.
        pull = await self._tracker.pull(ctx, number)
        if isinstance(wanted, str) and pull.state != "merged":
            return Ruling("stopped", wanted)
        # Anyone who may write can object, but only the factory's people approve.
        counted = [each for each in pull.reviews if not each.approves or self._rules.names(each.by)]
        judge = self._gate.rule if approved else self._gate.before_approval
        return judge(replace(pull, reviews=counted), evidence)


async def approve_merge(pull_request: str, commit: str) -> tuple[str, str]:
    """All that it does is to need an approval. It returns what was approved, edits included."""
    return pull_request, commit
