import shlex
import subprocess
import sys

import pytest

from tailrace.config_loader import load_settings
from tailrace.models import build_model

NO_KEYS = {"ANTHROPIC_API_KEY": "", "OPENAI_API_KEY": ""}


def test_the_commands_that_it_prints_work(deployment):
    printed = deployment.cli("init", env=NO_KEYS).stdout
    assert "Model: scripted" in printed
    [suggested] = (line for line in printed.splitlines() if "tailrace run" in line)

    deployment.dev()

    assert "cancel_order A-1001: done" in deployment.cli(*shlex.split(suggested)[1:]).stdout
    tests = [sys.executable, "-m", "pytest", "-q"]
    assert b"2 passed" in subprocess.run(tests, cwd=deployment.folder, capture_output=True).stdout


@pytest.mark.parametrize(
    ("variable", "api"),
    [("ANTHROPIC_API_KEY", "anthropic"), ("OPENAI_API_KEY", "openai-responses")],
)
async def test_a_key_chooses_a_model_whose_price_is_known(deployment, monkeypatch, variable, api):
    printed = deployment.cli("init", "new/shop", env=NO_KEYS | {variable: "sk-hunter2"}).stdout
    path = deployment.folder / "new/shop/tailrace.toml"
    monkeypatch.setenv(variable, "sk-hunter2")

    config = load_settings(path).models["smart"]
    await build_model("smart", config).aclose()

    assert (config.api, config.price) == (api, None)
    assert f"{config.model}, because {variable} is set" in printed
    assert "cd new/shop" in printed
    assert "hunter2" not in printed + path.read_text()


def test_it_overwrites_nothing(deployment):
    mine = {name: deployment.folder / name for name in (".gitignore", "agents.py")}
    for path in mine.values():
        path.write_text("mine")

    refused = deployment.cli("init", check=False)
    assert (refused.returncode, "agents.py" in refused.stderr) == (1, True)
    assert {path.name: path.read_text() for path in deployment.folder.iterdir()} == dict.fromkeys(
        mine, "mine"
    )

    mine["agents.py"].unlink()
    deployment.cli("init")
    assert mine[".gitignore"].read_text() == "mine"
