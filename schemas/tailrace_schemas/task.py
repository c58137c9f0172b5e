"""The task that a product publishes."""

import re
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, TypeGuard

from msgspec import Meta, Struct, ValidationError, convert

from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.money import Usd, to_nanos

TASK_REQUESTED = "tailrace.task.requested.v1"

MAX_TASK_BYTES = 1 << 20
MAX_TASK_DEPTH = 64
"""Levels of JSON nesting in a task's data, which is itself the first."""
MAX_BATCH_TASKS = 1000
MAX_BATCH_BYTES = 4 << 20

_LABEL = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,256}")

Label = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class RunBudget(Struct, frozen=True, forbid_unknown_fields=True):
    usd: Usd

    def __post_init__(self) -> None:
        to_nanos(self.usd)  # In Python, the `$` of the type's pattern lets a final newline through.


class Task(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The data of a `tailrace.task.requested.v1` event."""

    agent: Annotated[str, Meta(pattern=f"^{names.AGENT.pattern}$")]
    input: Any
    user: Label | None = None
    session: Label | None = None
    project: Label | None = None
    context: Annotated[Any, Meta(description="Reaches code and the result, never a model.")] = None
    budget: Annotated[
        RunBudget | None, Meta(description="A ceiling for this run, up to the agent's own.")
    ] = None
    timeout: (
        Annotated[float, Meta(gt=0, le=1e8, description="Seconds until the run's deadline.")] | None
    ) = None
    stream: Annotated[bool, Meta(description="Publish the model's text as it is written.")] = False
    models: Annotated[
        tuple[Label, ...], Meta(max_length=8, description="Aliases to ask for second opinions.")
    ] = ()
    stepped: Annotated[
        bool, Meta(description="Wait to be advanced before each model or tool step.")
    ] = False
    untrusted: Annotated[
        bool,
        Meta(description="An outsider wrote the input, so the taint rule holds from the start."),
    ] = False
    scopes: Annotated[
        tuple[Label, ...] | None, Meta(description="The run holds no scope beyond these.")
    ] = None


def is_label(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and _LABEL.fullmatch(value) is not None


def task_from(data: object) -> Task:
    """Read the decoded data of a task event, or raise Invalid."""
    if not isinstance(data, dict):
        raise _invalid('its data must be a JSON object, such as {"agent": "...", "input": "..."}')
    # The credential decides the tenant.
    fields = {name: value for name, value in data.items() if name != "tenant"}
    for name in fields:
        if name not in Task.__struct_fields__:
            raise _invalid(f"it has an unknown field {name[:64]!r}; {_hint(name[:64])}")

    agent = fields.get("agent")
    if isinstance(agent, str) and not names.AGENT.fullmatch(agent):
        raise _invalid(
            f"no agent can be named {agent[:80]!r}; a name is 1 to 64 letters, digits, '-' or '_'"
        )
    for name in ("user", "session", "project"):
        if fields.get(name) is not None and not is_label(fields[name]):
            raise _invalid(f"{name} must be a string of 1 to 256 characters, none a control code")
    if fields.get("budget") is not None:
        fields["budget"] = _budget(fields["budget"])
    try:
        return convert(fields, Task)
    except ValidationError as error:
        raise _invalid(str(error)) from error


def _budget(given: object) -> RunBudget:
    amount = given["usd"] if isinstance(given, dict) and given.keys() == {"usd"} else given
    if type(amount) in (int, float):
        amount = f"{Decimal(repr(amount)):f}"  # The shortest digits that give this number.
    try:
        return convert({"usd": amount}, RunBudget)
    except ValidationError as error:
        raise _invalid(
            'budget must be like {"usd": "0.10"}: not negative, '
            "and with at most 9 digits on each side of the point"
        ) from error


def _hint(unknown: str) -> str:
    for close in get_close_matches(unknown.lower(), Task.__struct_fields__, n=1):
        return f"did you mean {close!r}?"
    return f"the fields are {', '.join(Task.__struct_fields__)}, and your own go in context"


def _invalid(cause: str) -> Invalid:
    return Invalid(ErrorCode.INVALID_TASK, f"the task is not valid: {cause}")
