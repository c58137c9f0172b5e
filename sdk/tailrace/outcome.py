"""What a finished run gives its caller."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tailrace.errors import error_from
from tailrace_schemas.conversation import Usage
from tailrace_schemas.facts import Opinion, RunResult, SideEffect


@dataclass(frozen=True, slots=True)
class Result[Output]:
    output: Output
    run_id: str
    cost_usd: Decimal
    usage: Usage
    effects: tuple[SideEffect, ...]
    context: Any
    opinions: tuple[Opinion, ...] = ()
    """Other models' answers, if the task asked for them."""

    @staticmethod
    def of[Parsed](result: RunResult, parse_output: Callable[[Any], Parsed]) -> "Result[Parsed]":
        """The typed result of a completed run. Any other ending raises its error."""
        if result.error is not None:
            raise error_from(result.error, result)
        return Result(
            parse_output(result.output),
            result.run_id,
            Decimal(result.cost_usd),
            result.usage,
            result.effects,
            result.context,
            result.opinions,
        )
