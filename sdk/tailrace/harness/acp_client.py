"""Any agent that speaks the Agent Client Protocol, such as OpenCode."""

from contextlib import suppress
from typing import Any, cast

import acp
import msgspec
from acp import schema
from pydantic import ValidationError

from tailrace.harness import opencode
from tailrace.harness.contract import HarnessFailed, Json, Turn
from tailrace.sandbox import Process

_CHANGES = "edit", "delete", "move"


class _Pipes:
    """The SDK's transport, over a sandboxed program's standard streams."""

    def __init__(self, turn: Turn, process: Process) -> None:
        self._turn, self._process = turn, process

    async def send(self, message: Json) -> None:
        await self._process.write(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> Json | None:
        return await self._turn.next_event(self._process)

    async def close(self) -> None:
        with suppress(ConnectionError):
            await self._process.close_stdin()


class _Editor:
    """It lends no files and no terminal, which would be outside the sandbox."""

    def __init__(self, *, may_write: bool) -> None:
        self.pieces: list[str] = []
        self._may_write = may_write

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self.pieces.append(text)
            case schema.ToolCallStart():  # What came before it was not the last message.
                self.pieces.clear()

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        allowed = self._may_write or tool_call.kind not in _CHANGES
        kind = "allow" if allowed else "reject"
        for option in options:
            if option.kind.startswith(kind):
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))


async def run(turn: Turn) -> str:
    editor = _Editor(may_write=turn.route.permission_profile == "workspace-write")
    name = turn.route.harness
    env = turn.inside.env | opencode.environment(turn) | {"TAILRACE_MODEL": turn.model.id}
    async with turn.start((), env) as process:
        # The SDK answers "method not found" for whatever a client leaves out.
        agent = acp.connect_to_agent(cast("acp.Client", editor), _Pipes(turn, process))
        try:
            hello = await agent.initialize(acp.PROTOCOL_VERSION, schema.ClientCapabilities())
            if hello.protocol_version != acp.PROTOCOL_VERSION:
                raise HarnessFailed(f"{name} speaks version {hello.protocol_version} of ACP.")
            session = await agent.new_session(opencode.starting_folder(turn), mcp_servers=[])
            # In the prompt, which is the one place that every agent must read.
            said = schema.TextContentBlock(
                type="text", text=f"{turn.instructions}\n\n{turn.prompt}"
            )
            ended = await agent.prompt(session.session_id, [said])
        except ConnectionError:
            raise await turn.failure(process) from None
        except (acp.RequestError, ValidationError) as error:
            raise HarnessFailed(f"{name} failed: {str(error)[:2000]}") from None
        finally:
            await agent.close()
    if ended.stop_reason != "end_turn":
        raise HarnessFailed(f"{name} stopped early: {ended.stop_reason}.")
    return "".join(editor.pieces)
