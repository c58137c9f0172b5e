"""compose.yaml and the Dockerfiles, as far as they can be checked with no container engine."""

import json
import os
import re
import shutil
import subprocess
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest

from tailrace.config_loader import configured_settings
from tailrace_cli.commands.init import init
from tailrace_cli.dev.accounts_file import password_variables
from tailrace_cli.services import WITH_SCHEMAS
from tests.deploy.chart import DEPLOY, dependency, program
from tests.support.deployment import REPOSITORY


@pytest.fixture
def project(tmp_path):
    init(tmp_path / "my $hop", json=True)
    return tmp_path / "my $hop"


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "checkout/deploy")
    shutil.copy(REPOSITORY / "compose.yaml", tmp_path / "checkout")
    return tmp_path / "checkout"


def prepare(checkout, project):
    subprocess.run([checkout / "deploy/compose/prepare", project], check=True)
    return dict(line.split("=", 1) for line in (checkout / ".env").read_text().splitlines())


def config(checkout):
    command = [program("docker-compose"), "config", "--format=json"]
    env = {"PATH": os.defpath, "HOME": str(checkout)}
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)


def test_secrets_are_generated_once_and_have_no_default(checkout, project):
    assert "required variable" in config(checkout).stderr
    first = prepare(checkout, project)
    assert prepare(checkout, project) == first
    assert len(set(first.values())) == len(first) > 10
    assert min(map(len, first.values())) > 32
    assert (checkout / ".env").stat().st_mode & 0o077 == 0


def test_the_stack_is_pinned_checked_and_on_loopback(checkout, project):
    prepare(checkout, project)
    done = config(checkout)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    for name, service in services.items():
        assert re.fullmatch(r"[a-z/-]+:v?\d+\.\d+\S*", service["image"])
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        assert "healthcheck" in service or name in ("setup", "roles", "accounts", "collector")
    for name in "nats", "postgres", "qdrant":
        assert {volume["type"] for volume in services[name]["volumes"]} == {"volume"}
    assert not services["runner"]["networks"].keys() & services["postgres"]["networks"].keys()
    assert services["nats"]["image"] == f"nats:{dependency('nats')['container']['image']['tag']}"

    given = services["nats"]["environment"]
    wanted = password_variables(configured_settings(project / "tailrace.toml"))
    assert {f"${name}" for name in given} == set(wanted.values())
    for name in (*WITH_SCHEMAS, "runner", "accounts"):
        url = urlsplit(services[name]["environment"]["TAILRACE_NATS_URL"])
        assert given[f"NATS_PASSWORD_{url.username}"] == url.password
    for name in WITH_SCHEMAS:
        url = urlsplit(services[name]["environment"]["TAILRACE_POSTGRES_URL"])
        assert f"--set={name}_password={url.password}" in services["roles"]["command"]


def test_neither_image_ends_as_root_or_takes_in_credentials(project):
    users = re.findall(r"^USER (.*)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    assert users == ["10001:10001"]
    pool = (project / "Dockerfile").read_text()
    assert f"ARG BASE=tailrace:{version('tailrace')}\nFROM ${{BASE}}\n" in pool
    assert "\nUSER" not in pool
    assert ".tailrace" in (project / ".dockerignore").read_text().splitlines()
