"""Claude Code, by `claude --print` and its stream of JSON."""

import msgspec

from tailrace.harness.contract import Heard, Json, Turn
from tailrace_schemas.routes import Permissions

_TOOLS: dict[Permissions, str] = {
    "no-tools": "",
    "read-only": "Bash,Read",
    "workspace-write": "Bash,Read,Edit",
}
# Nothing of the repository's: no hook, setting, MCP server, skill or CLAUDE.md.
_PLAIN = "--bare", "--setting-sources=", "--strict-mcp-config", "--disable-slash-commands"


async def run(turn: Turn) -> str:
    arguments = [
        *("--print", "--verbose", "--output-format=stream-json", "--no-session-persistence"),
        *_PLAIN,
        f"--model={turn.model.id}",
        f"--tools={_TOOLS[turn.route.permission_profile]}",
        "--permission-mode=bypassPermissions",  # The sandbox is what holds it.
        f"--append-system-prompt-file={turn.put('instructions.md', turn.instructions)}",
    ]
    if turn.answer is not None and (turn.answer.schema or {}).get("type") == "object":
        arguments.append(f"--json-schema={msgspec.json.encode(turn.answer.schema).decode()}")
    env = {
        "ANTHROPIC_BASE_URL": turn.inside.url,
        "ANTHROPIC_API_KEY": turn.inside.token,
        # Its side calls must go to the one model that the run may use.
        **{
            f"ANTHROPIC_DEFAULT_{size}_MODEL": turn.model.id for size in ("HAIKU", "SONNET", "OPUS")
        },
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(turn.model.max_output_tokens),
        "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return await turn.converse(arguments, env, read)


def read(heard: Heard, event: Json) -> None:
    if event.get("type") != "result":
        return
    heard.is_done = True
    match event:
        case {"subtype": "success", "is_error": False, "structured_output": dict(answer)}:
            heard.message = msgspec.json.encode(answer).decode()
        case {"subtype": "success", "is_error": False, "result": str(text)}:
            heard.message = text
        case _:
            heard.error = str(event.get("result") or event.get("errors") or event.get("subtype"))
