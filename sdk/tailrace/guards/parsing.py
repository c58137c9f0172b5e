"""Checking a policy as it was written. Each refusal names the rule, and says what to change."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import msgspec
import re2  # type: ignore[import-untyped]

from tailrace.guards.redaction import encoded
from tailrace_schemas.checks import PLACEHOLDER_STAGES, Action, Stage
from tailrace_schemas.policy import (
    MAX_RULES,
    ContentRule,
    CustomRule,
    InjectionRule,
    OutputRule,
    PersonalDataRule,
    PersonalKind,
    Policy,
    PolicyDraft,
    Rule,
    SecretsRule,
    ToolsRule,
)

_TO_A_MODEL: tuple[Stage, ...] = ("input", "tool_result")
_DEFAULT_STAGES: dict[type, tuple[Stage, ...]] = {
    SecretsRule: ("input", "tool_arguments", "output"),
    PersonalDataRule: _TO_A_MODEL,
    InjectionRule: _TO_A_MODEL,
    ContentRule: ("input", "output"),
    OutputRule: ("output",),
    ToolsRule: ("tool_arguments",),
    CustomRule: ("input", "output"),
}
_GUARDS = {kind.__struct_config__.tag: kind for kind in get_args(Rule.__value__)}
_CHOICES = {"action": Action, "stages": Stage, "kinds": PersonalKind}
_HOST = re.compile(r"(\*\.)?[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*")
_LARGEST_PROGRAM = 20_000

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.never_capture = True


class BadPolicy(ValueError):
    pass


def parse_policy(draft: PolicyDraft) -> Policy:
    if len(draft.rules) > MAX_RULES:
        raise BadPolicy(f"it has {len(draft.rules)} rules, and the limit is {MAX_RULES}")
    rules: dict[str, Rule] = {}
    for position, given in enumerate(draft.rules, 1):
        try:
            rule = _rule_from(given)
            _check_stages(rule)
            _check_guard(rule)
            if rules.setdefault(rule.name, rule) is not rule:
                raise BadPolicy("an earlier rule has that name. Rename one")
        except BadPolicy as mistake:
            named = f" ({str(given['name'])[:64]!r})" if "name" in given else ""
            raise BadPolicy(f"rule {position}{named}: {mistake}") from None
    return Policy(draft.autonomy, draft.agent_autonomy, draft.dry_run, tuple(rules.values()))


def stages_of(rule: Rule) -> tuple[Stage, ...]:
    if rule.stages:
        return rule.stages
    if rule.tools:
        is_for_a_model = isinstance(rule, PersonalDataRule | InjectionRule)
        return ("tool_result",) if is_for_a_model else ("tool_arguments", "tool_result")
    return _DEFAULT_STAGES[type(rule)]


def any_of(patterns: Iterable[str]) -> Any:
    """One RE2 program, for UTF-8, that matches what any of the patterns does."""
    return _compiled("|".join(f"(?:{pattern})" for pattern in patterns), "the patterns together")


def any_term(terms: Iterable[str]) -> Any:
    def whole(term: str) -> str:
        # RE2 knows the edges of ASCII words only.
        first, last = (
            r"\b" if end.isascii() and end.isalnum() else "" for end in (term[0], term[-1])
        )
        return first + r"\s+".join(map(re2.escape, term.split())) + last

    longest_first = sorted((term.strip() for term in terms), key=len, reverse=True)
    return _compiled(f"(?i){'|'.join(map(whole, longest_first))}", "the terms together")


def _compiled(pattern: str, what: str) -> Any:
    try:
        program = re2.compile(encoded(pattern), _OPTIONS)
    except re2.error as error:
        why = error.args[0].decode(errors="replace")[:200]
        raise BadPolicy(
            f"RE2 refuses {what}: {why}. It has no look-around and no back-references"
        ) from None
    if program.programsize > _LARGEST_PROGRAM:
        raise BadPolicy(f"{what} would be too slow to match. Use fewer, or smaller repeat counts")
    return program


def _rule_from(given: Mapping[str, Any]) -> Rule:
    guard = given.get("guard")
    if not isinstance(guard, str) or guard not in _GUARDS:
        raise BadPolicy(f"set `guard` to one of: {', '.join(map(str, _GUARDS))}")
    keys = ("guard", *_GUARDS[guard].__struct_fields__)
    if unknown := [key for key in given if key not in keys]:
        raise BadPolicy(f"`{unknown[0][:64]}` is not a key of {guard}. Use: {', '.join(keys)}")
    try:
        rule: Rule = msgspec.convert(given, _GUARDS[guard])
    except msgspec.ValidationError as error:
        said = str(error).replace("`$.", "`")
        for key, choices in _CHOICES.items():
            if f"`{key}" in said:
                fix = f"`{key}` takes: {', '.join(get_args(choices.__value__))}"
                raise BadPolicy(f"{said[:300]}. {fix}") from None
        raise BadPolicy(said[:300]) from None
    return rule


def _check_stages(rule: Rule) -> None:
    stages = set(stages_of(rule))
    if isinstance(rule, ToolsRule):
        if rule.tools or stages != {"tool_arguments"}:
            raise BadPolicy("remove `tools` and `stages`, and list tools in `allowed` or `named`")
    elif rule.tools and not stages <= {"tool_arguments", "tool_result"}:
        raise BadPolicy("with `tools`, the only `stages` are tool_arguments and tool_result")
    is_reversible = isinstance(rule, PersonalDataRule) and rule.reversible
    if is_reversible and (rule.action != "redact" or not stages <= PLACEHOLDER_STAGES):
        raise BadPolicy('`reversible` needs action = "redact", at input or tool_result only')


def _check_guard(rule: Rule) -> None:
    match rule:
        case ContentRule():
            if not (rule.terms or rule.patterns):
                raise BadPolicy("it would find nothing. Add `terms` or `patterns`")
            if not all(map(str.strip, rule.terms)):
                raise BadPolicy("one of `terms` is blank. Remove it")
            any_term(rule.terms)
            _check_patterns("patterns", rule.patterns)
        case OutputRule():
            _check_output(rule)
        case ToolsRule():
            if (rule.allowed is None) == (rule.named is None):
                raise BadPolicy("give either `allowed` or `named`")
            if rule.action == "redact":
                raise BadPolicy('a call cannot be redacted. Use action = "block" or "ask"')


def _check_output(rule: OutputRule) -> None:
    demands = rule.max_characters or rule.required
    if not (demands or rule.forbidden) and rule.allowed_hosts is None:
        raise BadPolicy("add `max_characters`, `required`, `forbidden` or `allowed_hosts`")
    if demands and rule.action == "redact":
        raise BadPolicy(
            'redacting cannot meet `max_characters` or `required`. Use action = "block"'
        )
    _check_patterns("required", rule.required)
    _check_patterns("forbidden", rule.forbidden)
    for host in rule.allowed_hosts or ():
        if not _HOST.fullmatch(host):
            raise BadPolicy(f"{host!r} is not a host. Write example.com or *.example.com")


def _check_patterns(key: str, patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        what = f"{pattern[:80]!r} in `{key}`"
        if _compiled(pattern, what).search(b""):
            raise BadPolicy(f"{what} matches even an empty text. Make it match a character or more")
    any_of(patterns)
