"""Commands that see one run's workspace and nothing else. See docs/sandbox.md."""

from tailrace.sandbox.choosing import sandbox_for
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
from tailrace.sandbox.git import GitFailed
from tailrace.sandbox.repository import Repository, checked_branch
from tailrace.sandbox.tools import sandbox_tools
from tailrace.sandbox.workspace import (
    BranchMoved,
    Deposed,
    Workspace,
    empty_folders,
    open_workspace,
)

__all__ = [
    "HOME",
    "PROFILES",
    "SERVICE_URL",
    "WORKSPACE",
    "BranchMoved",
    "Command",
    "Deposed",
    "Exit",
    "Finished",
    "Folders",
    "GitFailed",
    "NoSandbox",
    "Process",
    "Repository",
    "Sandbox",
    "Service",
    "Workspace",
    "checked_branch",
    "empty_folders",
    "open_workspace",
    "run",
    "sandbox_for",
    "sandbox_tools",
]
