"""What each kind of rule looks for."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, assert_never

from tailrace.guards.builtin import INLINE_BYTES
from tailrace.guards.custom import Guard, located
from tailrace.guards.horizon import Horizon, of_programs, of_rules
from tailrace.guards.injection import injection_scanner
from tailrace.guards.links import ADDRESS, Hosts
from tailrace.guards.parsing import BadPolicy, any_of, any_term
from tailrace.guards.redaction import EDGE, Finding
from tailrace.guards.rules import PATTERN_KINDS, personal_scanner
from tailrace.threads import is_async
from tailrace_schemas import policy
from tailrace_schemas.checks import Check

if TYPE_CHECKING:
    from tailrace.guards.ner import NameFinder

PULSE: Finding = (-1, -1, "")
"""No finding: a long search yields it, so that it can be stopped."""

_INLINE_STEPS = 200_000
"""Bytes times instructions: about a millisecond for a pattern that defeats RE2's automaton."""
_NAME_KINDS = frozenset({"person", "place"})


@dataclass(frozen=True, slots=True)
class Subject:
    """What every rule of a check is shown. One rule's redaction hides nothing from another."""

    check: Check
    """Its text is without secrets."""
    view: bytes
    in_json: bool
    secrets: frozenset[str]
    """The kinds of secret that it had."""
    judged: int = 0
    """In a stream, how much of the view is only there to be looked back on."""

    @property
    def quoted(self) -> bytes:
        """The view, as the writer of a pattern expects it."""
        return self.view.replace(EDGE, b'"') if self.in_json else self.view


@dataclass(frozen=True, slots=True)
class Finder:
    """A finding with an empty span is about the text as a whole."""

    find: Callable[[Subject], Iterable[Finding] | Awaitable[Iterable[Finding]]]
    inline_bytes: float = INLINE_BYTES
    """A larger text is searched in a thread."""
    horizon: Horizon | None = None
    """None if it can judge only a whole text."""


@dataclass(frozen=True, slots=True)
class Equipment:
    """What the operator has configured, for rules to use."""

    custom: Mapping[str, Guard]
    names: "NameFinder | None"


def about_the_call(kind: str, applies: Callable[[Check], bool]) -> Finder:
    return Finder(lambda it: [(0, 0, kind)] if applies(it.check) else [], float("inf"))


def finder_for(rule: policy.Rule, equipment: Equipment) -> Finder:
    match rule:
        case policy.SecretsRule():
            return Finder(
                lambda it: [(0, 0, kind) for kind in it.secrets], float("inf"), of_programs([])
            )
        case policy.PersonalDataRule():
            return _personal_data(rule, equipment.names)
        case policy.InjectionRule():
            scanner = injection_scanner()
            return Finder(lambda it: scanner.find(it.view), horizon=of_rules(scanner.rules))
        case policy.ContentRule():
            return _content(rule)
        case policy.OutputRule():
            return _output(rule)
        case policy.ToolsRule():
            tools, if_listed = frozenset(rule.named or rule.allowed or ()), rule.named is not None
            return about_the_call("tool", lambda check: (check.tool in tools) == if_listed)
        case policy.CustomRule():
            return _custom(rule, equipment.custom)
    assert_never(rule)


def _personal_data(rule: policy.PersonalDataRule, names: "NameFinder | None") -> Finder:
    kinds = frozenset(rule.kinds or {*PATTERN_KINDS, "card", *(_NAME_KINDS if names else ())})
    if kinds & _NAME_KINDS and names is None:
        raise BadPolicy("people and places need a model. Remove them, or set guards.ner_model")
    model, scanner = names if kinds & _NAME_KINDS else None, personal_scanner()

    def find(it: Subject) -> Iterator[Finding]:
        if "card" in kinds & it.secrets:
            yield 0, 0, "card"
        yield from (found for found in scanner.find(it.view) if found[2] in kinds)
        if model is not None:
            for window in model.windows(it.view):
                yield from (found for found in window if found[2] in kinds)
                yield PULSE

    return Finder(find, -1) if model else Finder(find, horizon=of_rules(scanner.rules))


def _content(rule: policy.ContentRule) -> Finder:
    programs = [any_term(rule.terms)] if rule.terms else []
    programs += [any_of(rule.patterns)] if rule.patterns else []
    return Finder(
        lambda it: _matches(programs, it, "content"), _inline_for(programs), of_programs(programs)
    )


def _output(rule: policy.OutputRule) -> Finder:
    required = [any_of([pattern]) for pattern in rule.required]
    forbidden = [any_of(rule.forbidden)] if rule.forbidden else []
    hosts = None if rule.allowed_hosts is None else Hosts(rule.allowed_hosts)

    def find(it: Subject) -> Iterator[Finding]:
        if rule.max_characters and len(it.check.text) > rule.max_characters:
            yield 0, 0, "too_long"
        text = it.quoted
        if not all(program.search(text) for program in required):
            yield 0, 0, "required_missing"
        yield from _matches(forbidden, it, "forbidden")
        if hosts is not None:
            yield from hosts.outside(it.view)

    piecewise = not (rule.max_characters or required)
    horizon = of_programs([*forbidden, ADDRESS] if hosts else forbidden) if piecewise else None
    return Finder(find, _inline_for(required + forbidden), horizon)


def _custom(rule: policy.CustomRule, guards: Mapping[str, Guard]) -> Finder:
    if rule.use not in guards:
        known = ", ".join(guards) or "none"
        raise BadPolicy(
            f"`use` must be a name in the operator's [guards.custom], which has {known}"
        )
    guard = guards[rule.use]

    def find(it: Subject) -> Iterable[Finding] | Awaitable[Iterable[Finding]]:
        objection = guard(it.check)
        if not inspect.isawaitable(objection):
            return located(objection, it.quoted)

        async def awaited() -> Iterable[Finding]:
            return located(await objection, it.quoted)

        return awaited()

    return Finder(find, float("inf") if is_async(guard) else -1)


def _matches(programs: Iterable[Any], it: Subject, kind: str) -> Iterator[Finding]:
    for program in programs:
        for found in program.finditer(it.quoted, it.judged):
            yield found.start(), found.end(), kind


def _inline_for(programs: Iterable[Any]) -> float:
    # Finding every match of `a*b|a` is quadratic, so even a small program gets little time inline.
    return _INLINE_STEPS / max(100, sum(int(program.programsize) for program in programs))
