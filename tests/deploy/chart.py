"""Rendering the chart, and reading what it rendered."""

import json
import subprocess
from functools import cache

import pytest
import yaml

from tests.support.deployment import REPOSITORY

DEPLOY = REPOSITORY / "deploy"
CHART = DEPLOY / "chart"
NAMESPACE = "agents"


@cache
def program(name):
    found = subprocess.run(
        [REPOSITORY / "scripts/conda-tool", name], capture_output=True, text=True
    )
    if found.returncode:
        pytest.skip(f"No `{name}`: install it, or micromamba and `scripts/setup --for-tests`")
    return found.stdout.strip()


def helm(*arguments, files=(), **values):
    named = [f"--values={DEPLOY / 'values' / name}.yaml" for name in files]
    command = [program("helm"), *arguments, CHART, f"--namespace={NAMESPACE}", *named, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(*files, **values):
    done = helm("template", "tailrace", "--kube-version=1.33.0", files=files, **values)
    assert done.returncode == 0, done.stderr
    return Manifests(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))


def dependency(name):
    return yaml.safe_load((DEPLOY / "dependencies" / f"{name}.yaml").read_text())


class Manifests(list):
    def of(self, kind, namespace=NAMESPACE):
        """By name, less the release's."""
        return {
            each["metadata"]["name"].removeprefix("tailrace-"): each
            for each in self
            if each["kind"] == kind and each["metadata"].get("namespace") == namespace
        }

    @property
    def pods(self):
        owners = self.of("Deployment") | self.of("Job")
        return {name: owner["spec"]["template"] for name, owner in owners.items()}


def nats_pod():
    """What dependencies/nats.yaml adds to the pod of NATS's chart, and the parts it relies on."""
    values = dependency("nats")
    server = {"name": "nats", "volumeMounts": [{"name": "pid", "mountPath": "/var/run/nats"}]}
    server |= values["container"]["merge"]
    pod = {"spec": {"containers": [server], "volumes": [{"name": "pid", "emptyDir": {}}]}}
    pod["spec"] |= values["podTemplate"]["merge"]["spec"]
    for target, patches in (server, values["container"]), (pod, values["podTemplate"]):
        for patch in patches["patch"]:
            _, *path, last = patch["path"].split("/")
            assert (patch["op"], last) == ("add", "-")
            place = target
            for step in path:
                place = place[step]
            place.append(patch["value"])
    return pod
