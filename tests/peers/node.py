"""Running a Node script, with the packages that its folder's package.json names."""

import asyncio
import os
import shutil
import subprocess

import pytest


def require_packages(folder):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node is not installed.")
    wanted, mark = (folder / "package.json").read_text(), folder / "node_modules" / ".installed"
    if not (mark.exists() and mark.read_text() == wanted):
        install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(install, cwd=folder, check=True, capture_output=True)
        mark.write_text(wanted)


async def node(script, *arguments, **env):
    """What it printed."""
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        "node", script, *arguments, env=os.environ | env, stdout=pipe, stderr=pipe
    )
    try:
        printed, complaints = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, complaints.decode()
    return printed.decode()
