"""scripts/conda-tool, in a checkout of its own and with a stand-in for micromamba."""

import shutil
import subprocess
from pathlib import Path

import pytest

MICROMAMBA = """#!/bin/sh
echo "$@" >>"$0.calls"
mkdir -p "$5/bin" && : >"$5/bin/helm" && chmod +x "$5/bin/helm"
[ "$9" = kubernetes-helm ]
"""


@pytest.fixture
def programs(tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name in ("dirname", "rm", "mkdir", "chmod"):
        (folder / name).symlink_to(shutil.which(name))
    return folder


@pytest.fixture
def conda_tool(tmp_path, programs):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "scripts/conda-tool", tmp_path / "scripts")

    def run(*arguments):
        env = {"PATH": str(programs)}
        ran = subprocess.run([script, *arguments], env=env, capture_output=True, text=True)
        return ran.returncode, ran.stdout.strip()

    return run


def test_it_installs_once_and_never_trusts_a_failed_install(conda_tool, programs, tmp_path):
    assert conda_tool("helm", "kubernetes-helm") == (3, "")
    (programs / "micromamba").write_text(MICROMAMBA)
    (programs / "micromamba").chmod(0o755)
    assert conda_tool("helm", "broken") == conda_tool("helm") == (3, "")
    found = 0, str(tmp_path / ".cache/conda/helm/bin/helm")
    assert conda_tool("helm", "kubernetes-helm") == conda_tool("helm", "kubernetes-helm") == found
    assert conda_tool("helm") == found
    assert len((programs / "micromamba.calls").read_text().splitlines()) == 2


def test_it_prefers_the_path_and_takes_only_a_name(conda_tool, programs):
    assert conda_tool("rm", "coreutils") == (0, str(programs / "rm"))
    assert conda_tool("--own", "rm") == (3, "")
    assert conda_tool("../x", "y") == conda_tool() == (2, "")
