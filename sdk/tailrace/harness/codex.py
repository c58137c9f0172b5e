"""Codex CLI, by `codex exec --json`."""

import tomlkit

from tailrace.harness.contract import Heard, Json, Turn
from tailrace.sandbox import WORKSPACE

_SWITCHED_OFF = (
    *("apps", "hooks", "plugins", "goals", "image_generation", "tool_suggest"),
    *("browser_use", "computer_use", "daemon_auto_start", "daemon_updates", "shell_snapshot"),
    *("enable_request_compression", "unbounded_connection_retries"),
)


async def run(turn: Turn) -> str:
    config = {
        "model": turn.model.id,
        "model_provider": "tailrace",
        "developer_instructions": turn.instructions,
        "approval_policy": "never",
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "project_doc_max_bytes": 0,
        "agents": {"enabled": False},
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "otel": {"metrics_exporter": "none"},
        "skills": {"include_instructions": False},
        "features": dict.fromkeys(_SWITCHED_OFF, False),
        # So its .codex folder, with any settings, hooks and MCP servers, is not read.
        "projects": {WORKSPACE: {"trust_level": "untrusted"}},
        "model_providers": {
            "tailrace": {
                "name": "Tailrace",
                "base_url": turn.inside.openai_url,
                "env_key": "OPENAI_API_KEY",
                "wire_api": "responses",
            }
        },
    }
    turn.put(".codex/config.toml", tomlkit.dumps(config))
    arguments = [
        *("exec", "--json", "--ephemeral", "--skip-git-repo-check", "--ignore-rules"),
        "--sandbox=danger-full-access",  # Its own sandbox cannot be nested in ours.
        "-",
    ]
    return await turn.converse(arguments, {"OPENAI_API_KEY": turn.inside.token}, read)


def read(heard: Heard, event: Json) -> None:
    """An `error` event alone is not the end: Codex reports each retry with one."""
    match event:
        case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
            heard.message = text
        case {"type": "turn.completed"}:
            heard.is_done, heard.error = True, None
        case {"type": "turn.failed", "error": {"message": said}} | {
            "type": "error",
            "message": said,
        }:
            heard.error = str(said)
