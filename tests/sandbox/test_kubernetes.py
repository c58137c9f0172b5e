import json
import re
from pathlib import Path

import pytest
import yaml

from tailrace.config.sandbox import SandboxLimits
from tailrace.errors import Unavailable
from tailrace.sandbox import NoSandbox
from tailrace.sandbox.manifests import LABELS, require_isolation
from tests.sandbox.kubernetes_fake import NAMESPACE, network_policy, validate


async def test_the_job_is_valid_bare_and_deleted(clustered):
    limits = SandboxLimits(seconds=0.5)
    script = 'echo "$TOKEN"; sleep 600 # private-words'
    async with clustered.start(script, env={"TOKEN": "run-token"}, limits=limits) as process:
        assert (await process.wait()).ending == "time"
    (job,) = clustered.cluster.submitted
    validate(job)
    pod = job["spec"]["template"]["spec"]
    assert (pod["runtimeClassName"], pod["automountServiceAccountToken"]) == ("gvisor", False)
    memory = {"memory": "2176Mi"}
    assert pod["containers"][0]["resources"] == {"requests": memory, "limits": memory}
    assert not re.search("run-token|private-words", json.dumps(job))
    assert clustered.cluster.jobs == clustered.cluster.pods == {}


@pytest.mark.parametrize(
    ("waiting", "error"), [("ImagePullBackOff", NoSandbox), ("ContainerCreating", Unavailable)]
)
async def test_a_pod_that_does_not_start_is_explained_and_deleted(clustered, waiting, error):
    clustered.cluster.waiting = waiting
    clustered.config["kubernetes"]["start_timeout"] = 1
    with pytest.raises(error, match=waiting):
        await clustered.run("true")
    assert clustered.cluster.jobs == {}


async def test_nothing_runs_without_the_policy_or_the_account(clustered, tmp_path):
    clustered.cluster.policies = []
    with pytest.raises(NoSandbox, match="No NetworkPolicy"):
        await clustered.run("true")
    clustered.config["kubernetes"]["account_folder"] = str(tmp_path)
    with pytest.raises(NoSandbox, match="service account"):
        await clustered.run("true")
    assert clustered.cluster.submitted == []


def opening(selector):
    spec = {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]}
    return [network_policy(NAMESPACE), {"metadata": {"name": "open"}, "spec": spec}]


def test_another_policy_must_not_open_the_pods():
    def term(operator):
        ((key, value),) = LABELS.items()
        return {"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}

    for selector in ({"matchLabels": {"app": "runner"}}, term("NotIn"), term("DoesNotExist")):
        require_isolation(opening(selector), LABELS)
    for selector in ({}, {"matchLabels": LABELS}, term("In"), term("Exists")):
        with pytest.raises(NoSandbox, match="open gives sandboxes a network"):
            require_isolation(opening(selector), LABELS)


def test_the_manuals_policy_is_the_one_that_is_required():
    manual = (Path(__file__).parents[2] / "docs" / "sandbox.md").read_text()
    policy = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    validate(policy)
    assert policy == network_policy(NAMESPACE)
