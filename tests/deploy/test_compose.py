"""compose.yaml and the Dockerfiles, as far as they can be checked with no container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest
import yaml

from tailrace.config_loader import configured_settings
from tailrace_cli.commands.init import init
from tailrace_cli.dev.accounts_file import password_variables
from tailrace_cli.services import WITH_SCHEMAS
from tests.deploy.chart import DEPLOY, dependency, program
from tests.deploy.installation import recent_nats_server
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
    command = [program("docker-compose"), "--profile=admin", "config", "--format=json"]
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
        assert "healthcheck" in service or name in ("setup", "roles", "accounts")
    for name in "nats", "postgres", "qdrant":
        assert {volume["type"] for volume in services[name]["volumes"]} == {"volume"}
    assert not services["runner"]["networks"].keys() & services["postgres"]["networks"].keys()
    assert services["nats"]["image"] == f"nats:{dependency('nats')['container']['image']['tag']}"
    assert services["qdrant"]["image"] == f"qdrant/qdrant:{dependency('qdrant')['image']['tag']}"
    assert services["admin"]["networks"].keys() == {"default", "stores"}
    assert services["admin"]["depends_on"].keys() == {"nats", "roles"}  # And no service.

    given = services["nats"]["environment"]
    wanted = password_variables(configured_settings(project / "tailrace.toml"))
    assert {f"${name}" for name in given} == set(wanted.values())
    for name in (*WITH_SCHEMAS, "runner", "accounts", "admin"):
        url = urlsplit(services[name]["environment"]["TAILRACE_NATS_URL"])
        assert given[f"NATS_PASSWORD_{url.username}"] == url.password
    for name in WITH_SCHEMAS:
        url = urlsplit(services[name]["environment"]["TAILRACE_POSTGRES_URL"])
        assert f"--set={name}_password={url.password}" in services["roles"]["command"]


def test_nats_accepts_its_files_as_they_are_mounted(checkout, project, tmp_path):
    prepare(checkout, project)
    stack = json.loads(config(checkout).stdout)
    nats, root = stack["services"]["nats"], tmp_path / "root"
    for each in nats["configs"]:
        (target := root / each["target"][1:]).parent.mkdir(parents=True)
        shutil.copy(stack["configs"][each["source"]]["file"], target)
    [mount] = (root / each["target"][1:] for each in nats["volumes"] if each.get("read_only"))
    mount.mkdir()
    write = [sys.executable, "-m", "tailrace_cli", "setup", "accounts", mount / "accounts.conf"]
    subprocess.run(write, cwd=project, env={}, check=True)

    option, file = nats["command"]
    check = [recent_nats_server(tmp_path / "unused"), "-t", option, root / file[1:]]
    subprocess.run(check, env=nats["environment"], check=True)
    # Runners share its network, and this port names every tenant's streams.
    assert 'http: "127.0.0.1:8222"' in check[-1].read_text()


def test_qdrant_s_chart_is_of_its_image_and_the_docs_install_what_argo_would():
    _, *sources = yaml.safe_load((DEPLOY / "argocd.yaml").read_text())["spec"]["sources"]
    charts = {each["chart"]: each["targetRevision"] for each in sources}
    assert dependency("qdrant")["image"]["tag"] == f"v{charts['qdrant']}"
    docs = (REPOSITORY / "docs/deploy.md").read_text()
    assert dict(re.findall(r"helm install (\w+) \S+ --version (\S+)", docs)) == charts


def test_neither_image_ends_as_root_or_takes_in_credentials(project):
    users = re.findall(r"^USER (.*)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    assert users == ["10001:10001"]
    pool = (project / "Dockerfile").read_text()
    assert f"ARG BASE=tailrace:{version('tailrace')}\nFROM ${{BASE}}\n" in pool
    assert "\nUSER" not in pool
    assert ".tailrace" in (project / ".dockerignore").read_text().splitlines()
