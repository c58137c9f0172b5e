"""Finding a harness's program, and what the sandbox must show for it to run."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from tailrace.config import Settings
from tailrace.errors import NotFound
from tailrace.sandbox import Command, Folders


def command_for(settings: Settings, argv: Sequence[str], tenant: str, folders: Folders) -> Command:
    """With no tools and no network; or raise NotFound. A Job's image must hold the program."""
    program, mounts = argv[0], []
    if settings.sandbox.kubernetes is None:
        searched = os.pathsep.join([*settings.sandbox.path, *os.get_exec_path()])
        found = shutil.which(program, path=searched)
        if found is None:
            raise NotFound(f"{program} is not on sandbox.path or PATH.")
        real = Path(found).resolve()
        # An npm package's program needs the packages beside it.
        modules = [folder for folder in real.parents if folder.name == "node_modules"]
        program, mounts = str(real), modules[-1:] or [real]
    return Command(
        [program, *argv[1:]],
        tenant=tenant,
        folders=folders,
        profile="no-tools",
        network=False,
        mounts=mounts,
    )
