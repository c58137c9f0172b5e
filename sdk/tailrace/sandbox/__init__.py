"""Commands that see one run's workspace and nothing else. See docs/sandbox.md."""

from tailrace.sandbox.contract import (
    HOME,
    PROFILES,
    SERVICE_URL,
    WORKSPACE,
    Command,
    Exit,
    Finished,
    Folders,
    NoSandbox,
    Process,
    Sandbox,
    Service,
    run,
)

__all__ = [
    "HOME",
    "PROFILES",
    "SERVICE_URL",
    "WORKSPACE",
    "Command",
    "Exit",
    "Finished",
    "Folders",
    "NoSandbox",
    "Process",
    "Sandbox",
    "Service",
    "run",
]
