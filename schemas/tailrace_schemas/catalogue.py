"""What a pool tells the gateway about its agents."""

from msgspec import Struct

from tailrace_schemas.conversation import JsonSchema, ToolSpec


class AgentSpec(Struct, frozen=True):
    name: str
    version: str
    input_schema: JsonSchema | None
    """None where the value is plain text; so too for the output."""
    output_schema: JsonSchema | None
    tools: tuple[ToolSpec, ...]
    timeout: float | None = None
    lenient_input_schema: JsonSchema | None = None
    """Wider than `input_schema`, as Pydantic is: the gateway refuses only what fails this."""
    description: str = ""
