"""All that a Temporal worker, or a replayer, needs to be given."""

from collections.abc import Mapping
from dataclasses import replace

from temporalio.plugin import SimplePlugin
from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from tailrace.client import Client
from tailrace.temporal.activities import Activities, TaskMaker
from tailrace.temporal.stepped import SteppedRun


class TailracePlugin(SimplePlugin):
    """`tasks` are the functions that make a workflow's tasks, by name. A replayer needs neither
    them nor a client."""

    def __init__(
        self, client: Client | None = None, *, tasks: Mapping[str, TaskMaker] | None = None
    ) -> None:
        super().__init__(
            "tailrace",
            activities=Activities(client, tasks or {}).all if client else None,
            workflows=[SteppedRun],
            workflow_runner=_sharing_our_modules,
        )


def _sharing_our_modules(given: WorkflowRunner | None) -> WorkflowRunner:
    """Or the sandbox would import the whole kit again for every workflow."""
    runner = given or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    shared = runner.restrictions.with_passthrough_modules("tailrace", "tailrace_schemas")
    return replace(runner, restrictions=shared)
