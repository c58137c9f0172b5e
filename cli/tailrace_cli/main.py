"""The `tailrace` command."""

import gc
import sys
from typing import TYPE_CHECKING, NoReturn

from cyclopts import App, Group

if TYPE_CHECKING:
    from tailrace.errors import TailraceError

# A command's module is imported only when it runs, which keeps `--help` quick.
_START = {
    "init": ("commands.init:init", "Write a small working project."),
    "dev": ("dev.command:dev", "Run the whole stack here, with a private NATS and Postgres."),
    "run": ("commands.run:run", "Run an agent, and show its trace, output and cost."),
    "console": ("commands.console:console", "Print a link that signs a browser in to the console."),
    "doctor": ("commands.doctor:doctor", "Check the project, its servers and its runners."),
    "new": ("commands.new:app", "Write an agent or a tool, with a passing test."),
    "completion": ("commands.completion:completion", "Print a shell completion script."),
}
_RUNS = {
    "runs": ("commands.runs:app", "List, inspect and steer runs."),
    "approvals": ("commands.approvals:app", "List and decide what runs ask of people."),
    "sessions": ("commands.sessions:app", "List sessions, and read what was said in one."),
    "agents": ("commands.run:agents", "List the agents that a tenant can use."),
    "room": ("commands.room:app", "Talk in rooms of several people and agents."),
    "schedule": ("commands.schedule:app", "Run agents at set times."),
}
_TESTING = {
    "eval": ("commands.evals:app", "Score an agent on a dataset, and compare it with a baseline."),
    "replay": ("commands.replay:replay", "Run a recorded run offline against today's code."),
    "check": ("commands.replay:check", "Say which runs this code could not continue."),
}
_MEMORY = {
    "memory": ("commands.memory:app", "Read, write and clear what agents remember."),
    "collection": ("commands.collection:app", "Ingest documents, and search them."),
    "vocabulary": ("commands.vocabulary:app", "Set and look up a tenant's preferred terms."),
    "erase": ("commands.erase:erase", "Erase a user, or all of a tenant's data."),
}
_SPENDING = {
    "usage": ("commands.usage:usage", "Show what was spent, by user, agent, model or day."),
    "budget": ("commands.budget:app", "List, set and remove budgets."),
    "ledger": ("commands.ledger:app", "Check the ledger against the journal."),
}
_CONNECTIONS = {
    "consumer": ("commands.consumer:app", "Add, list and remove durable consumers of results."),
    "webhooks": ("commands.webhooks:app", "List and resend deliveries, and make a secret."),
    "mcp": ("commands.mcp:app", "Pin the tools of MCP servers."),
    "a2a": ("commands.mcp:a2a", "Pin the cards of A2A peers."),
    "tools": ("commands.mcp:contracts", "Print the contracts of the agents' tools, as JSON."),
    "route": ("commands.route:app", "See and change which harness does a coding task."),
}
_ACCESS = {
    "tenant": ("commands.tenant:app", "Add, list, disable and remove tenants."),
    "key": ("commands.credentials:keys", "Create, list and revoke API keys."),
    "token": ("commands.credentials:token", "Mint a short-lived token for one user."),
    "audit": ("commands.audit:audit", "Show who changed what, and when."),
    "guard": ("commands.guard:app", "Scan files, and manage guardrail policies."),
    "stop": ("commands.switches:stop", "Halt a tenant's runs, an agent's, or all of them."),
    "resume": ("commands.switches:resume", "Let stopped runs go on."),
    "switches": ("commands.switches:switches", "List what is stopped."),
}
_DEPLOYMENT = {
    "serve": ("serve:serve", "Run one or more services in this process."),
    "register": ("serve:register", "Publish the agents' schemas without starting a runner."),
    "setup": ("commands.setup:app", "Print the NATS configuration and SQL for a deployment."),
    "backup": ("commands.backup:backup", "Copy all stored state to a folder, while it runs."),
    "restore": ("commands.backup:restore", "Put a backup into an empty NATS and Postgres."),
}
COMMANDS = {
    "Start": _START,
    "Runs": _RUNS,
    "Testing": _TESTING,
    "Memory": _MEMORY,
    "Spending": _SPENDING,
    "Connections": _CONNECTIONS,
    "Access and safety": _ACCESS,
    "Deployment": _DEPLOYMENT,
}


def _version() -> str:
    from importlib.metadata import version

    return version("tailrace")


app = App(
    name="tailrace",
    help="A durable, guarded, budgeted runtime for AI agents.",
    help_format="plaintext",
    version=_version,
)
for heading, commands in COMMANDS.items():
    group = Group.create_ordered(heading)
    for position, (name, (target, summary)) in enumerate(commands.items()):
        module = f"tailrace_cli.{target}"
        app.command(module, name=name, help=summary, group=group, sort_key=position)
app["--help"].group = app["--version"].group = Group.create_ordered("Options")


def main() -> None:
    # Collecting what a command imports, as it loads and again at exit, takes a third of its time.
    gc.set_threshold(50_000, 20, 20)  # A run's objects, too, mostly die by reference count.
    try:
        app.parse_commands()
        gc.freeze()  # Before any of the user's code, whose files must still be closed at exit.
        app()
    except Exception as error:
        if (expected := _expected(error)) is None:
            raise
        _fail(expected)


def _expected(error: BaseException) -> "TailraceError | None":
    """The error to report in a line, or None for a fault, which deserves its traceback."""
    from tailrace.errors import TailraceError

    if isinstance(error, BaseExceptionGroup):
        causes = [_expected(inner) for inner in error.exceptions]
        return causes[0] if all(causes) else None
    return error if isinstance(error, TailraceError) else None


def _fail(error: "TailraceError") -> NoReturn:
    from tailrace_cli.commands.terminal import err, plain, print_json

    if "--json" in sys.argv:
        print_json({"error": error.info})
    else:
        err.print(plain(f"error: {error.message}"), soft_wrap=True)
    sys.exit(1)
