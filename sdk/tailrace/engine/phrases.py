"""Every line that the kit itself says to a model."""

from collections.abc import Sequence


def answer_format(schema_json: str) -> str:
    return f"Give your final answer as JSON alone, valid under this JSON Schema:\n{schema_json}"


def repair(problems: str) -> str:
    return f"That answer does not fit the schema: {problems}\nAnswer again, with the JSON alone."


def no_such_tool(known: Sequence[str]) -> str:
    return f"Denied: there is no such tool. The tools are: {', '.join(known) or 'none'}."


def too_many_calls(cap: int) -> str:
    return f"Denied: at most {cap} calls run in one turn. Ask for this one again if you need it."


def invalid_arguments(problems: str) -> str:
    return f"Not run, because the arguments are invalid: {problems}"


def needs_approval(why: str) -> str:
    return f"Denied: this call needs a person's approval, and none is given. {why}"


def not_authorized() -> str:
    return "Denied: this call is not authorized."


def tool_raised(kind: str) -> str:
    return f"The tool failed with {kind}."


def timed_out(seconds: float) -> str:
    return f"The tool did not answer within {seconds:g} s."


def did_not_happen() -> str:
    return "The call did not take effect."


def done_earlier(content: str) -> str:
    return f"This was already done earlier, and was not done again. The result then: {content}"


def withheld(reason: str) -> str:
    return f"The tool ran, but its result is withheld. {reason}"
