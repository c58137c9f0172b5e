"""Folders that stand in for a workspace, and push nothing."""

from tailrace.sandbox import Folders, Workspace


class Scratch(Workspace):
    def __init__(self, folders: Folders) -> None:
        self.folders, self.head, self.resumed = folders, "", False

    async def checkpoint(self, message: str = "", *, key: str = "") -> str:
        return self.head

    async def has_saved(self, key: str) -> bool:
        return False
