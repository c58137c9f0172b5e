"""LangChain's tools in Tailrace, and Tailrace's in LangChain and LangGraph."""

from collections.abc import Callable
from typing import Any, Unpack

from pydantic import ValidationError

from tailrace.context import ToolContext
from tailrace.errors import ToolFailed
from tailrace.models.extras import needs_extra
from tailrace.portable.lending import Borrower, BorrowerOptions, Failure, call_for, lendable
from tailrace.portable.schema_tool import SchemaTool
from tailrace.residents import on_shared_loop
from tailrace.shapes import problems_in
from tailrace.tools import ToolOptions

with needs_extra("langchain", __name__):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool, ToolException
    from langchain_core.utils.function_calling import convert_to_openai_tool


def from_langchain(theirs: BaseTool, **options: Unpack[ToolOptions]) -> SchemaTool:
    """Its `RunnableConfig` has the context, as `config["configurable"]["tailrace"]`."""

    async def call(ctx: ToolContext[Any], arguments: dict[str, Any]) -> object:
        # Once it has been invoked, an error of validation might have come from its body.
        if isinstance(model := theirs.args_schema and theirs.tool_call_schema, type):
            try:
                model(**arguments)
            except ValidationError as error:
                raise ToolFailed(f"The arguments are invalid: {problems_in(error)}") from None
        asked = {"type": "tool_call", "name": theirs.name, "args": arguments, "id": ctx.run_id}
        try:
            answer = await theirs.ainvoke(asked, {"configurable": {"tailrace": ctx}})
        except ToolException as error:
            raise ToolFailed(str(error)) from error
        if not isinstance(answer, ToolMessage):
            return answer
        if answer.status == "error":
            raise ToolFailed(answer.text)
        return answer.content

    schema = convert_to_openai_tool(theirs)["function"]["parameters"]
    return SchemaTool(call, theirs.description, schema, **(ToolOptions(name=theirs.name) | options))


def to_langchain(given: Callable[..., Any], **borrower: Unpack[BorrowerOptions]) -> BaseTool:
    tool = lendable(given)
    return _Lent(
        name=tool.name,
        description=tool.spec.description,
        args_schema=tool.spec.parameters,
        handle_tool_error=True,
        ours=tool,
        borrower=Borrower(**borrower),
    )


class _Lent(BaseTool):
    """Not a StructuredTool, which would take an argument named `config` for its own."""

    ours: Any
    borrower: Any

    def _run(self, /, **arguments: Any) -> str:
        return on_shared_loop(self._arun(**arguments))

    async def _arun(self, /, **arguments: Any) -> str:
        try:
            return (await call_for(self.borrower, self.ours, arguments)).text
        except Failure as failure:
            if failure.code == "unknown":  # A model that was told of it might well do it again.
                raise failure.in_doubt(self.ours) from failure
            raise ToolException(failure.message) from failure
