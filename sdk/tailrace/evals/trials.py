"""Running one case once, in library mode, and scoring it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from msgspec import structs

from tailrace.agent import RunOptions
from tailrace.errors import ConfigError, InvalidInput, RunError
from tailrace.evals.cases import Case
from tailrace.evals.judging import Exhibit, Judge
from tailrace.evals.metrics import Metric, built_in_scores, custom_score
from tailrace.evals.people import approver_of
from tailrace.evals.purse import Purse
from tailrace.evals.recorded import calls_in
from tailrace.evals.report import Score, Trial
from tailrace.evals.shielded_memory import ShieldedMemory
from tailrace.evals.stand_ins import MEMORY, SCENE, Scene, Stage
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace_schemas import facts
from tailrace_schemas.events import Event

_SHARED_WITH_JUDGES = "tenant", "settings", "guardrail", "tracer"


class Witness(MemoryJournal):
    """Nothing is done before it is journaled, so an agent that is refused here does nothing."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._staged = {agent.name for agent in stage.agents}
        self.events: list[Event[facts.Fact]] = []

    async def append(self, events: Sequence[Event[facts.Fact]], after: int) -> int:
        if (agent := events[0].agent) not in self._staged:
            raise ConfigError(f"An eval cannot stand in for the tools of the agent {agent}.")
        position = await super().append(events, after)
        self.events += events
        return position


class Bench:
    def __init__(
        self, stage: Stage, metrics: Mapping[str, Metric | Judge], purse: Purse, options: RunOptions
    ) -> None:
        self._stage = stage
        self._metrics = metrics
        self._purse = purse
        self._options = options.copy()
        if MEMORY not in stage.live:
            self._options["memory"] = ShieldedMemory(options.get("memory"))
        self.unscored: Counter[str] = Counter()
        self.first_faults: dict[str, str] = {}
        """By metric: why it first gave no score."""

    async def trial(self, case: Case, repeat: int) -> Trial | None:
        """None if the eval's budget cut it short."""
        if (trial := await self._run(case, repeat)) is None:
            return None
        scores = built_in_scores(trial, self._stage.agent)
        trial = structs.replace(trial, scores=scores)
        for name, metric in self._metrics.items() if case.error is None else ():
            if (score := await self._score(name, metric, trial)) is not None:
                scores[name] = score
        return trial

    async def judged(self, judge: Judge, exhibit: Exhibit, about: str) -> Score | None:
        shared = {key: each for key, each in self._options.items() if key in _SHARED_WITH_JUDGES}
        with self._purse.account() as account:
            options = cast("RunOptions", shared | {"budget_policy": account})
            try:
                ruled = (await judge.agent.run(exhibit, **options)).output
            except (RunError, InvalidInput) as error:
                if not account.was_refused:
                    self._note_fault(judge.name, about, f"{error.code}: {error.message}")
                return None
        return Score(float(ruled.passed), ruled.reason)

    async def _run(self, case: Case, repeat: int) -> Trial | None:
        witness, output, error = Witness(self._stage), None, None
        given = {"user": case.user, "project": case.project, "context": case.context}
        own: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        if case.untrusted:
            own["untrusted"] = True
        if case.approvals:
            own["approve"] = approver_of(case.approvals, self._options.get("approve"))
        SCENE.set(Scene(case))
        with self._purse.account() as account:
            # With keys of its own, a trial never finds that another has done its operation.
            own |= {"budget_policy": account, "journal": witness, "keys": MemoryKeyValue()}
            try:
                options = cast("RunOptions", self._options | own)
                output = (await self._stage.agent.run(case.input, **options)).output
            except (RunError, InvalidInput) as failure:
                error = failure.info
        if account.was_refused:
            return None
        events = [event for event in witness.events if event.run == witness.events[0].run]
        if not events:  # It was refused at the door.
            return Trial(case, repeat, None, error, [], 0, "0.00", 0.0)
        began = next((e for e in events if isinstance(e.data, facts.RunClaimed)), events[0])
        ended = events[-1]
        assert isinstance(ended.data, facts.RunResult)
        return Trial(
            case,
            repeat,
            output,
            error,
            calls_in(events, ended.run),
            sum(isinstance(event.data, facts.OutputRejected) for event in events),
            ended.data.cost_usd,
            round(max(0.0, (ended.time - began.time).total_seconds() - account.waited), 4),
        )

    async def _score(self, name: str, metric: Metric | Judge, trial: Trial) -> Score | None:
        case = trial.case
        if trial.error is not None:  # Left out, a failure would raise the mean.
            return Score(0.0, f"The run failed with {trial.error.code}.")
        if isinstance(metric, Judge):
            output = self._stage.agent.output.dump(trial.output)
            exhibit = Exhibit(input=case.input, expected=case.expected, output=output)
            return await self.judged(metric, exhibit, case.id)
        try:
            return await custom_score(metric, trial)
        except Exception as error:
            self._note_fault(name, case.id, f"{type(error).__name__}: {error}")
            return None

    def _note_fault(self, metric: str, about: str, fault: str) -> None:
        self.unscored[metric] += 1
        self.first_faults.setdefault(metric, f"On {about}, {fault[:500]}")
