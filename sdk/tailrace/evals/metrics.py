"""The metrics that every eval has. Each applies to the cases that give it something to check."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from tailrace.agent import Agent
from tailrace.evals.cases import Call, Case, brief, canonical
from tailrace.evals.fitting import validator
from tailrace.evals.report import AMOUNTS, COST, LATENCY, Score, Trial

type Scored = Score | float | bool | None
type Metric = Callable[[Trial], Scored | Awaitable[Scored]]

BUILT_IN = "ending", "exact", "schema", "trajectory", *AMOUNTS


def built_in_scores(trial: Trial, agent: Agent[Any, Any]) -> dict[str, Score]:
    case, faults = trial.case, {"ending": _ending(trial)}
    if case.error is None:
        failed = trial.error and f"The run failed with {trial.error.code}."
        output = None if failed else agent.output.dump(trial.output)
        if case.expected is not None:
            faults["exact"] = failed or next(differences(case.expected, output, "output"), "")
        if case.schema is not None or not agent.output.is_text:
            faults["schema"] = failed or _misfit(trial, output)
    if case.tools is not None or case.forbidden:
        faults["trajectory"] = _detour(case, trial.calls)
    scores = {metric: Score(0.0 if fault else 1.0, fault) for metric, fault in faults.items()}
    return scores | {COST: Score(float(trial.cost_usd)), LATENCY: Score(trial.seconds)}


async def custom_score(metric: Metric, trial: Trial) -> Score | None:
    given = metric(trial)
    given = await given if inspect.isawaitable(given) else given
    if given is None:
        return None
    value, reason = (given.value, given.reason) if isinstance(given, Score) else (given, "")
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"it gave {value!r:.60}, and a score is a bool or a number from 0 to 1")
    return Score(float(value), str(reason))


def differences(expected: Any, found: Any, place: str) -> Iterator[str]:
    """Of an object, only the fields that are expected count."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for name, value in expected.items():
            yield from differences(value, found.get(name), f"{place}.{name}")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(*pair, f"{place}.{index}")
    elif not _is_equal(expected, found):
        yield f"{place} is {brief(found)}, not {brief(expected)}."


def _is_equal(expected: object, found: object) -> bool:
    if isinstance(expected, str) and isinstance(found, str):
        return canonical(expected) == canonical(found)
    if isinstance(expected, bool) != isinstance(found, bool):
        return False
    if isinstance(expected, int | float) and isinstance(found, str):  # A decimal, in JSON.
        with suppress(ValueError):
            return expected == float(found)
    if isinstance(expected, float) and isinstance(found, float):
        return math.isclose(expected, found, rel_tol=1e-14)
    return expected == found


def _ending(trial: Trial) -> str:
    error, wanted = trial.error, trial.case.error
    if (error.code if error else None) == wanted:
        return ""
    if error is None:
        return f"The run completed, and should have failed with {wanted}."
    return f"The run failed with {error.code}: {error.message}"


def _misfit(trial: Trial, output: Any) -> str:
    if trial.repairs:
        return "The model's first answer was rejected."
    for error in validator(trial.case.schema).iter_errors(output) if trial.case.schema else ():
        return f"{'.'.join(map(str, ['output', *error.instance_path]))}: {error.message[:200]}"
    return ""


def _detour(case: Case, made: Sequence[Call]) -> str:
    if forbidden := [call.tool for call in made if call.tool in case.forbidden]:
        return f"It called {forbidden[0]}, which is forbidden."
    if case.tools is None:
        return ""
    wanted = [Call(each) if isinstance(each, str) else each for each in case.tools]
    if case.order == "in_order":
        rest = iter(made)
        is_followed = all(any(_is_like(one, call) for call in rest) for one in wanted)
    elif len(wanted) != len(made):
        is_followed = False
    elif case.order == "exact":
        is_followed = all(map(_is_like, wanted, made))
    else:
        is_followed = _pair_off(wanted, made)
    return "" if is_followed else f"It called {listed(made)}, not {listed(wanted)}."


def _is_like(wanted: Call, made: Call) -> bool:
    return wanted.tool == made.tool and not any(differences(wanted.arguments, made.arguments, ""))


def _pair_off(wanted: Sequence[Call], made: Sequence[Call]) -> bool:
    """A loose expectation must not take the one call that a stricter one needs."""
    taken_by: dict[int, Call] = {}

    def place(one: Call, tried: set[int]) -> bool:
        for at, call in enumerate(made):
            if at not in tried and _is_like(one, call):
                tried.add(at)
                if at not in taken_by or place(taken_by[at], tried):
                    taken_by[at] = one
                    return True
        return False

    return all(place(one, set()) for one in wanted)


def listed(calls: Sequence[Call]) -> str:
    shown = (f"{call.tool}{brief(call.arguments, 100) if call.arguments else ''}" for call in calls)
    return " → ".join(shown) or "nothing"
