"""The chart's backups, and the stop that a restore needs."""

import kubernetes_validate
import pytest

from tests.deploy.chart import helm, render
from tests.deploy.test_chart import CUSTOM, keys_in, may

RESTORING = {"stopped": True, "backup": {"volumeClaim": "backups", "restore": "monday"}}


@pytest.fixture(scope="module")
def restoring():
    return render("gke", "example", "tls", **RESTORING)


def test_while_it_is_stopped_only_the_restore_runs(restoring):
    assert {each["spec"]["replicas"] for each in restoring.of("Deployment").values()} == {0}
    for each in restoring.of("ScaledObject").values():
        assert each["metadata"]["annotations"] == {"autoscaling.keda.sh/paused-replicas": "0"}
    assert restoring.of("Job").keys() == {"restore"}
    assert restoring.of("CronJob")["backup"]["spec"]["suspend"] is True


def test_its_pod_fits_the_schemas_and_reaches_both_stores_and_no_more(restoring):
    assert "cpu" not in keys_in(restoring)
    for each in restoring:
        if each["kind"] not in CUSTOM and each["metadata"]["name"].endswith(("backup", "restore")):
            kubernetes_validate.validate(each, "1.30", strict=True)
    ends = [("nats", 4222), ("10.64.0.3", 5432), ("qdrant", 6333), ("203.0.113.9", 443)]
    assert [end for end in ends if may(restoring, "restore", *end)] == ends[:2]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"stopped": False}, "stopped: true"),
        ({"backup": {"restore": "monday"}}, "backup.volumeClaim"),
        ({"backup": {"volumeClaim": "backups", "restore": "../monday"}}, "restore"),
    ],
)
def test_a_restore_that_cannot_work_is_refused(change, named):
    done = helm("template", "--kube-version=1.33.0", **RESTORING | change)
    assert done.returncode != 0 and named in done.stderr
