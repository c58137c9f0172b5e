"""What a harness is told besides its task. It is the same whichever harness it is."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.config.harness import HarnessConfig
from tailrace.sandbox import WORKSPACE
from tailrace.shapes import Shape
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.routes import Permissions


@dataclass(frozen=True, slots=True)
class Briefing:
    own: str
    """The agent's instructions."""
    answer: Shape[Any] | None
    phrases: Phrases

    def instructions(
        self, policy: HarnessConfig, permissions: Permissions, project: str | None, diff: str | None
    ) -> str:
        """`diff` is the path of the branch's changes, if it has any."""
        phrases, scope = self.phrases, policy.projects.get(project or "", "")
        workspace = {"workspace-write": phrases.may_write, "read-only": phrases.may_read}
        schema = msgspec.json.encode(self.answer.schema).decode() if self.answer else None
        parts = [
            self.own,
            phrases.unattended,
            workspace.get(permissions, "").format(folder=WORKSPACE),
            diff and phrases.branch_diff.format(path=diff),
            # Only a name that the operator wrote: the task's own could be an outsider's text.
            scope and phrases.project_scope.format(project=project, scope=scope),
            policy.preferences and phrases.operator_preferences.format(text=policy.preferences),
            policy.rules and phrases.behaviour_rules.format(text=policy.rules),
            schema and phrases.answer_format.format(schema=schema),
        ]
        return "\n\n".join(filter(None, parts))

    @staticmethod
    def prompt(recalled: str | None, task: str) -> str:
        """Memory may hold an outsider's words, so it is never among the instructions."""
        return f"{recalled}\n\n{task}" if recalled else task
