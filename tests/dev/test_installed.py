"""Installed outside the checkout, as a user would, the first commands work."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.deployment import REPOSITORY, Deployment

UV = REPOSITORY / "scripts" / "uv"

# On a machine with an empty package cache, most of this is download time.
pytestmark = pytest.mark.timeout(600)


def run(*command):
    # From the repository, where pyenv knows which Python has uv.
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(folder):
    run(UV, "build", "--python", sys.executable, "--out-dir", folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """A new repository of the work tree, so that uncommitted changes are tested too."""
    shutil.copytree(REPOSITORY, folder, ignore=shutil.ignore_patterns(".*"))
    shutil.copy(REPOSITORY / ".gitignore", folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=test")
    return f"tailrace @ git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_init_dev_and_run_work(tmp_path, source):
    venv = tmp_path / "venv"
    pins = REPOSITORY / "constraints.txt"
    run(UV, "venv", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--python", venv, "-c", pins, source(tmp_path / "source"))

    with Deployment(tmp_path / "shop", command=venv / "bin" / "tailrace") as project:
        # Neither the checkout nor a provider's key, which `init` would choose to spend.
        project.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PYTHON") and not name.endswith("_API_KEY")
        }
        project.cli("init")
        dev = project.dev(initdb=True)
        shown = project.cli("run", "orders", "Please cancel order A-1001", "--user=ada", "--json")
        result = json.loads(shown.stdout)
        assert result["status"] == "completed"
        assert [effect["status"] for effect in result["effects"]] == ["done"]
        assert dev.stop() == 0
        assert project.survivors() == []
