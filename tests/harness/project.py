"""A real git repository, and settings that let a coding agent work on it."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tailrace.config import Settings
from tailrace.harness import CodingTask
from tailrace_schemas.routes import RouteDecided


class Origin:
    def __init__(self, folder, files):
        self.folder = folder
        self.path = folder / "repositories" / "shop.git"
        seed = folder / "seed"
        for name, text in files.items():
            (seed / name).parent.mkdir(parents=True, exist_ok=True)
            (seed / name).write_text(text)
        _git(seed, "init", "--initial-branch=main")
        _git(seed, "add", "--force", ".")
        _git(seed, "-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-m", "Begin")
        _git(seed, "clone", "--bare", ".", str(self.path))

    def git(self, *arguments):
        return _git(self.path, *arguments)

    def branches(self):
        return self.git("for-each-ref", "--format=%(refname:short)").split()

    def task(self, prompt="Greet the world.", **fields):
        return CodingTask(prompt=prompt, repository=str(self.path), **fields)

    def tables(self, **sandbox):
        local = [str(self.path.parent)]
        return {"folder": str(self.folder / "workspaces"), "local_repositories": local, **sandbox}

    def settings(self, models, path=(), **harness):
        """Only the harnesses that the policy names are probed."""
        programs = dict(harness.pop("programs", {}))
        for name in ("claude-code", "codex", "opencode"):
            if name not in repr(harness):
                programs.setdefault(name, {"enabled": False})
        return Settings(
            models=models, sandbox=self.tables(path=path), harness=harness | {"programs": programs}
        )


def _git(folder, *arguments):
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    return done.stdout.decode().strip()


def program(folder: Path, script):
    """A stand-in for a CLI, in Python, as a `command`."""
    path = folder / "programs" / f"cli-{len(list(folder.glob('programs/*')))}"
    path.parent.mkdir(exist_ok=True)
    opening = '#!/bin/sh\n[ "$1" = --version ] && echo 1.0 && exit\n'
    path.write_text(
        f'{opening}exec "$SANDBOX_PYTHON" -I -S /dev/fd/3 "$@" 3<<\'END\'\n{script}\nEND\n'
    )
    path.chmod(0o755)
    return [str(path)]


@dataclass
class Record:
    """A tracer."""

    events: list = field(default_factory=list)

    def record(self, event):
        self.events.append(event)

    @property
    def decisions(self):
        return [event.data for event in self.events if isinstance(event.data, RouteDecided)]
