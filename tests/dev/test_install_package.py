"""scripts/install-package, against package managers that only say how they were called."""

import shutil
import subprocess

import pytest

from tests.support.deployment import REPOSITORY

INSTALL = "apt-get install -qq -y --no-install-recommends a b"


def install(tmp_path, user_id, programs):
    bodies = {
        "id": f"echo {user_id}",
        "sudo": 'echo sudo; exec "$@"',
        "apt-get": 'echo apt-get "$@"',
        "brew": 'echo brew "$@"',
    }
    for name in ("id", *programs):
        (tmp_path / name).write_text(f"#!/bin/sh\n{bodies[name]}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "env").symlink_to(shutil.which("env"))
    command = [REPOSITORY / "scripts" / "install-package", "a b", "c"]
    return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("user_id", "programs", "expected"),
    [
        (0, ["apt-get", "sudo"], ["Installing a b with apt-get.", "apt-get update -qq", INSTALL]),
        (
            1000,
            ["apt-get", "sudo"],
            ["Installing a b with sudo apt-get.", "sudo", "apt-get update -qq", "sudo", INSTALL],
        ),
        (501, ["brew", "sudo"], ["Installing c with Homebrew.", "brew install c"]),
    ],
)
def test_it_says_what_it_will_install_and_then_does(tmp_path, user_id, programs, expected):
    done = install(tmp_path, user_id, programs)
    assert (done.returncode, done.stderr.splitlines()) == (0, expected)


@pytest.mark.parametrize("programs", [[], ["apt-get"]])
def test_it_names_what_it_cannot_install(tmp_path, programs):
    done = install(tmp_path, 1000, programs)
    assert done.returncode == 1
    assert done.stderr.startswith("Missing: a b.")
