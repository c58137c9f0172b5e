"""Another framework's agent as one of ours: its whole loop is one tool call of a program."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from tailrace.agent import Input, Output
from tailrace.context import ToolContext
from tailrace.errors import ConfigError, ToolFailed
from tailrace.program import Program
from tailrace.proxy import ModelAccess
from tailrace.steps import Steps, step
from tailrace.tools import Tool
from tailrace_schemas.conversation import Effect


def host(
    name: str,
    loop: Callable[[ToolContext[Any], ModelAccess, Input], Awaitable[Output]],
    *,
    models: Sequence[str],
    input: type[Input] | None = None,
    output: type[Output] | None = None,
    effect: Effect = "write",
    timeout: float = 600,
    **options: Any,
) -> Program[Input, Output]:
    """`effect` is the gravest of all that `loop` can do. The other options are a Program's."""
    if isinstance(models, str) or not models:
        raise ConfigError(f'Agent {name!r}: models is a list of aliases, like ["smart"].')

    async def run(ctx: ToolContext[Any], input: Any) -> Any:
        async with AsyncExitStack() as stack:
            try:
                access = await stack.enter_async_context(ctx.model_proxy(*models))
            except ConfigError as error:  # Nothing has run, so there is no outcome to doubt.
                raise ToolFailed(error.message) from error
            return await loop(ctx, access, input)

    run.__annotations__ |= {"input": input or str, "return": output or str}
    # Nothing is known of where its tools send what it is given.
    tool = Tool(run, effect=effect, timeout=timeout, sends=True)

    def steps(given: Input) -> Steps[Output]:
        answer: Output = yield from step(tool, input=given)
        return answer

    return Program(name, steps, tools=[tool], input=input, output=output, **options)
