"""A policy, made ready to apply."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import get_args

from tailrace.guards.finders import Equipment, Finder, about_the_call, finder_for
from tailrace.guards.parsing import BadPolicy, stages_of
from tailrace_schemas.checks import Action, Check, Stage
from tailrace_schemas.policy import (
    Autonomy,
    OutputRule,
    PersonalDataRule,
    Policy,
    Rule,
    ToolsRule,
)

_STAGES: tuple[Stage, ...] = get_args(Stage.__value__)
_LEVELS: dict[Autonomy, tuple[Action, str, Callable[[Check], bool]]] = {
    "propose": (
        "block",
        "This agent may only propose: say what should be done instead of doing it.",
        lambda check: check.effect != "read" or check.sends,
    ),
    "ask": ("ask", "Every write needs approval.", lambda check: check.effect != "read"),
}


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    policy: str
    rule: str
    action: Action
    finder: Finder
    stages: tuple[Stage, ...]
    agents: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    message: str = ""
    dry_run: bool = False
    reversible: bool = False
    is_hard: bool = False
    """No `allow` rule skips it."""
    judges_the_result: bool = False
    """It must also hold for the text that redaction leaves."""
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "guard"))
    """Its own, so that a guard that hangs holds up no other rule and no other tenant."""

    def covers(self, check: Check) -> bool:
        return (self.agents is None or check.agent in self.agents) and (
            self.tools is None or check.tool in self.tools
        )


class CompiledPolicy:
    def __init__(self, steps: list[Step]) -> None:
        self.steps = {stage: [step for step in steps if stage in step.stages] for stage in _STAGES}
        self._reversible = [step for step in steps if step.reversible and not step.dry_run]

    def uses_placeholders(self, agent: str) -> bool:
        return any(step.agents is None or agent in step.agents for step in self._reversible)


def compile_policy(label: str, policy: Policy, equipment: Equipment) -> CompiledPolicy:
    """`label` names the policy in verdicts. Raises BadPolicy if a rule lacks its equipment."""
    steps = list(_autonomy(label, policy))
    for position, rule in enumerate(policy.rules, 1):
        try:
            steps.append(_step(label, rule, finder_for(rule, equipment), policy.dry_run))
        except BadPolicy as mistake:
            raise BadPolicy(f"rule {position} ({rule.name!r}): {mistake}") from None
    return CompiledPolicy(steps)


def unusable(label: str, why: str) -> CompiledPolicy:
    """Stands for a policy that is in force but cannot be applied here: it blocks everything."""
    always = about_the_call("unusable_policy", lambda _: True)
    return CompiledPolicy([Step(label, "policy", "block", always, _STAGES, message=why)])


def _step(label: str, rule: Rule, finder: Finder, dry_run: bool) -> Step:
    return Step(
        label,
        rule.name,
        rule.action,
        finder,
        stages_of(rule),
        rule.agents,
        rule.tools,
        rule.message,
        dry_run or rule.dry_run,
        reversible=isinstance(rule, PersonalDataRule) and rule.reversible,
        is_hard=isinstance(rule, ToolsRule) and rule.allowed is not None,
        judges_the_result=isinstance(rule, OutputRule) and rule.action != "allow",
    )


def _autonomy(label: str, policy: Policy) -> Iterator[Step]:
    def step(level: Autonomy) -> Step:
        action, message, concerns = _LEVELS[level]

        def applies(check: Check) -> bool:
            at_level = policy.agent_autonomy.get(check.agent, policy.autonomy) == level
            return at_level and concerns(check)

        return Step(
            label,
            "autonomy",
            action,
            about_the_call(level, applies),
            ("tool_arguments",),
            message=message,
            dry_run=policy.dry_run,
            is_hard=True,
        )

    used = {policy.autonomy, *policy.agent_autonomy.values()}
    return (step(level) for level in _LEVELS if level in used)
