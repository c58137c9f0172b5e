"""Whether something that happened starts a run, and with what task. No I/O."""

import re
from collections.abc import Iterable
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, Literal

from tailrace.config.webhooks import ANYONE, RuleConfig, SenderConfig
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.webhooks.sender import Happening, Sender, at
from tailrace_schemas import names
from tailrace_schemas.task import is_label

type Passed = Literal["own_message", "too_old", "no_rule", "not_allowed"]

_REDELIVERY = timedelta(days=3)
"""For how long GitHub lets a delivery be sent again. Plane's retries end far sooner."""
_TAG = re.compile(r"\[([^\[\]\s]{1,64})\](?!\()")  # Not the text of a link.


def choose(config: SenderConfig, happening: Happening, remembered: timedelta) -> int | Passed:
    """The index of the first rule that fits and allows the actor, or why there is none."""
    if happening.is_own or _names(config, config.bot, happening):
        return "own_message"
    # What is no longer remembered could not be told from a new event.
    if happening.time and SYSTEM_CLOCK.now() - happening.time > min(_REDELIVERY, remembered):
        return "too_old"
    passed: Passed = "no_rule"
    for index, rule in enumerate(config.rules):
        if _fits(rule, happening):
            if _allows(config, rule, happening):
                return index
            passed = "not_allowed"
    return passed


def _fits(rule: RuleConfig, happening: Happening) -> bool:
    return (
        any(fnmatchcase(happening.event, pattern) for pattern in rule.on)
        and (rule.places is None or _share(rule.places, [happening.place]))
        and (rule.labels is None or _share(rule.labels, happening.labels))
        and (rule.mention is None or _mentions(happening.said, rule.mention))
    )


def _allows(config: SenderConfig, rule: RuleConfig, happening: Happening) -> bool:
    if happening.is_bot:  # Only by name, or two bots could answer each other for ever.
        return _names(
            config, (each for each in rule.allow if "association:" not in each), happening
        )
    return ANYONE in rule.allow or _names(config, rule.allow, happening)


def _names(config: SenderConfig, listed: Iterable[str], happening: Happening) -> bool:
    if config.kind == "standard":  # Whose ids may differ in case alone.
        return not set(listed).isdisjoint(happening.names)
    return _share(listed, happening.names)


def _share(these: Iterable[str], those: Iterable[str]) -> bool:
    return not set(map(str.lower, these)).isdisjoint(map(str.lower, those))


def _mentions(text: str, mention: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(mention)}(?![\w-])", text, re.IGNORECASE))


def task_for(sender: Sender, rule: RuleConfig, happening: Happening) -> dict[str, Any]:
    about = {"sender": sender.name, "event": happening.event, "thread": happening.thread}
    return {
        "agent": rule.agent,
        "input": _input(rule, happening),
        "untrusted": True,
        "user": happening.actor and sender.user(happening.actor),
        "session": _session(sender.name, rule, happening),
        "context": {"webhook": about},
        "models": models_for(rule, happening.said),
        "budget": None if rule.budget_usd is None else {"usd": rule.budget_usd},
        "timeout": rule.timeout,
    }


def models_for(rule: RuleConfig, said: str) -> list[str]:
    allowed = {alias.lower(): alias for alias in rule.tags}
    tagged = (allowed.get(tag.lower()) for tag in _TAG.findall(said))
    return list(dict.fromkeys([*rule.models, *filter(None, tagged)]))


def _input(rule: RuleConfig, happening: Happening) -> Any:
    if isinstance(rule.input, str):
        return happening.text if rule.input == "text" else happening.payload
    found = {name: at(happening.payload, pointer) for name, pointer in rule.input.items()}
    return {name: value for name, value in found.items() if value is not None}


def _session(sender: str, rule: RuleConfig, happening: Happening) -> str | None:
    if rule.session == "none" or (rule.session == "thread" and not happening.thread):
        return None
    where = happening.place if rule.session == "place" else "/".join(happening.thread.values())
    session = f"{sender}:{where}"
    return session if is_label(session) else f"{sender}:{names.digest(where)}"
