"""Pydantic AI's tools and agents in Tailrace, and Tailrace's tools in Pydantic AI."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Unpack

from pydantic import ValidationError
from pydantic_core import to_json

from tailrace.context import Ask, ToolContext
from tailrace.errors import ConfigError, RunError, ToolFailed
from tailrace.models.extras import needs_extra
from tailrace.portable.hosted import host
from tailrace.portable.lending import Borrower, BorrowerOptions, Failure, call_for, lendable
from tailrace.portable.schema_tool import SchemaTool
from tailrace.program import Program
from tailrace.proxy import ModelAccess
from tailrace.shapes import problems_in
from tailrace.tools import ToolOptions
from tailrace_schemas import names

with needs_extra("pydantic-ai", __name__):
    import pydantic_ai
    from pydantic_ai.models import Model
    from pydantic_ai.models.test import TestModel

type Theirs = pydantic_ai.Tool[Any]


def from_pydantic_ai(
    given: Theirs | Callable[..., Any], **options: Unpack[ToolOptions]
) -> SchemaTool:
    """Its `RunContext` has the run's `deps` and id, and no conversation."""
    theirs: Theirs = given if isinstance(given, pydantic_ai.Tool) else pydantic_ai.Tool(given)
    if theirs.prepare or theirs.args_validator:
        raise ConfigError(
            f"Tool {theirs.name!r}: prepare and args_validator would not be run. "
            "Leave them out, and put their checks in an authorize rule."
        )
    function = theirs.function_schema

    async def call(ctx: ToolContext[Any], arguments: dict[str, Any]) -> object:
        try:
            valid = function.validator.validate_json(to_json(arguments))
        except ValidationError as error:
            raise ToolFailed(f"The arguments are invalid: {problems_in(error)}") from None
        context = pydantic_ai.RunContext(
            deps=ctx.deps,
            model=TestModel(),
            usage=pydantic_ai.RunUsage(),
            run_id=ctx.run_id,
            tool_name=theirs.name,
            tool_call_id=ctx.idempotency_key,
            deadline=ctx.deadline,
        )
        try:
            result = await function.call(valid, context)
        except (pydantic_ai.ModelRetry, pydantic_ai.ToolFailed) as error:
            raise ToolFailed(error.message) from error  # Both are for the model to answer.
        except pydantic_ai.ApprovalRequired as error:
            raise ToolFailed("It needs an approval that it cannot ask for here.") from error
        return result.return_value if isinstance(result, pydantic_ai.ToolReturn) else result

    defaults = ToolOptions(name=theirs.name)
    if theirs.timeout is not None:
        defaults["timeout"] = theirs.timeout
    tool = SchemaTool(call, theirs.description or "", function.json_schema, **(defaults | options))
    if theirs.requires_approval:
        tool.authorize(lambda: Ask("The tool requires approval."))
    return tool


def to_pydantic_ai(given: Callable[..., Any], **borrower: Unpack[BorrowerOptions]) -> Theirs:
    """Its `ctx.deps` is the Pydantic AI run's, unless `deps` is given."""
    tool = lendable(given)

    async def call(context: pydantic_ai.RunContext[Any], /, **arguments: Any) -> object:
        run = context.run_id or ""
        key = names.digest(run, str(context.run_step), context.tool_call_id or "")
        asking = replace(Borrower(context.deps, run_id=run, idempotency_key=key), **borrower)
        try:
            returned = await call_for(asking, tool, arguments)
        except Failure as failure:
            if failure.code == "unknown":  # A model that was told of it might well do it again.
                raise failure.in_doubt(tool) from failure
            if failure.code in ("invalid", "retryable"):
                raise pydantic_ai.ModelRetry(failure.message) from failure
            raise pydantic_ai.ToolFailed(failure.message) from failure
        if not returned.attachments:
            return returned.value
        files = [
            pydantic_ai.BinaryContent(each.data, media_type=each.media_type)
            for each in returned.attachments
        ]
        return pydantic_ai.ToolReturn(returned.value, content=files)

    return pydantic_ai.Tool.from_schema(
        call,
        tool.name,
        tool.spec.description,
        tool.spec.parameters,
        takes_ctx=True,
        sequential=tool.effect != "read",
    )


def host_pydantic_ai(
    name: str, theirs: pydantic_ai.Agent[Any, Any], *, model: str = "smart", **options: Any
) -> Program[Any, Any]:
    """It runs on the alias `model`, in place of its own. The options are `host`'s."""

    async def loop(ctx: ToolContext[Any], access: ModelAccess, given: Any) -> Any:
        prompt = given if isinstance(given, str) else to_json(given).decode()
        async with AsyncExitStack() as stack:
            proxied = await _proxied(access, model, stack)
            result = await theirs.run(prompt, model=proxied, deps=ctx.deps)
        if isinstance(result.output, pydantic_ai.DeferredToolRequests):
            raise RunError("The agent asked for an approval, which a hosted agent cannot do.")
        return result.output

    if isinstance(theirs.output_type, type):
        options.setdefault("output", theirs.output_type)
    return host(name, loop, models=[model], **options)


async def _proxied(access: ModelAccess, alias: str, closing: AsyncExitStack) -> Model:
    """Under the provider's id, from which Pydantic AI tells what the model can do."""
    model = access.models[alias]
    if model.api == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic = AsyncAnthropic(base_url=access.url, api_key=access.token)
        await closing.enter_async_context(anthropic)
        return AnthropicModel(model.id, provider=AnthropicProvider(anthropic_client=anthropic))

    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    openai = AsyncOpenAI(base_url=access.openai_url, api_key=access.token)
    await closing.enter_async_context(openai)
    kind = OpenAIChatModel if model.api == "openai-chat" else OpenAIResponsesModel
    return kind(model.id, provider=OpenAIProvider(openai_client=openai))
