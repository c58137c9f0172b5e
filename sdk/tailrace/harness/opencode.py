"""OpenCode's settings. ACP has no standard way to give an agent a provider or to confine it."""

import json
import os

from tailrace.harness.contract import Turn
from tailrace.sandbox import HOME, WORKSPACE

_PACKAGES = {
    "anthropic": "@ai-sdk/anthropic",
    "openai-responses": "@ai-sdk/openai",
    "openai-chat": "@ai-sdk/openai-compatible",
}
_SWITCHED_OFF = (
    *("PROJECT_CONFIG", "CLAUDE_CODE", "EXTERNAL_SKILLS", "DEFAULT_PLUGINS"),
    *("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD"),
)
_DENIED = "webfetch", "websearch", "question", "skill", "task"
_PROJECT_FILES = ".opencode", "opencode.json", "opencode.jsonc"


def starting_folder(turn: Turn) -> str:
    """OpenCode 1.19 runs the plugins of the folder that it starts in, whatever its switches say."""
    files = turn.folders.files
    return HOME if any(os.path.lexists(files / name) for name in _PROJECT_FILES) else WORKSPACE


def environment(turn: Turn) -> dict[str, str]:
    model, access = turn.model, turn.inside
    denied = [*_DENIED, *["edit"] * (turn.route.permission_profile != "workspace-write")]
    config = {
        "model": "tailrace/model",
        "small_model": "tailrace/model",
        "enabled_providers": ["tailrace"],
        "provider": {
            "tailrace": {
                "npm": _PACKAGES[model.api],
                "options": {"baseURL": access.openai_url, "apiKey": access.token},
                "models": {
                    "model": {
                        "id": model.id,
                        "limit": {"context": 0, "output": model.max_output_tokens},
                    }
                },
            }
        },
        "permission": {"*": "allow", **dict.fromkeys(denied, "deny")},
        "agent": {"title": {"disable": True}},  # A paid call, for a title that nobody sees.
        "share": "disabled",
        "snapshot": False,
        # Each would run programs that the repository chooses.
        "formatter": False,
        "lsp": False,
    }
    return {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_PURE": "1",
        **{f"OPENCODE_DISABLE_{name}": "1" for name in _SWITCHED_OFF},
    }
