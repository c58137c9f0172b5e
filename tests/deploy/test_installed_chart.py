"""The built wheel, with the commands, variables and NATS configuration that the chart renders."""

import asyncio
import re
from contextlib import ExitStack

import nats
import pytest
from prometheus_client.parser import text_string_to_metric_families
from promql_parser import MatchOp

from tailrace import Client
from tailrace.config.tls import TlsFiles, tls_context
from tailrace_cli.backup.manifest import verified
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas.facts import RunReleased
from tailrace_schemas.tenants import TenantAccess
from tests.deploy.installation import Installation
from tests.deploy.keda import lag, scaling
from tests.deploy.kubelet import get
from tests.deploy.promql import QUERIES, selectors
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with ExitStack() as closing:
        installation = Installation(tmp_path_factory.mktemp("chart"), closing)
        installation.start()
        yield installation


@pytest.fixture
async def installed(started):
    await ready(*started.services.values())
    yield started
    for process in started.kubelet.processes:
        print(f"--- {process.log.name}\n{process.output()[-1500:]}")


async def ready(*pods):
    await eventually(lambda: all(pod.is_ready() for pod in pods), timeout=120, interval=0.2)


def operator(installed):
    token = installed.kubelet.store["tailrace-operator-token"]
    return Client(installed.services["gateway"].url("http"), token, tenant="acme")


def register(installed, pool):
    job = installed.kubelet.start(f"register-{pool}").process
    assert job.wait(120) == 0, job.output()


def feed_the_dashboard(pods):
    """Whether its queries and the alerts' find series, but for those that need trouble."""
    families = (f for p in pods for f in text_string_to_metric_families(scrape(p)))
    samples = [sample for family in families for sample in family.samples]
    only_in_trouble = r"up|.*_(errors|releases|spans)_total|.*_(open_runs|queue_depth|held_usd)"
    missing = [
        (name, equal)
        for query in QUERIES
        for name, matchers in selectors(query)
        if not re.fullmatch(only_in_trouble, name)
        for equal in [{m.name: m.value for m in matchers if m.op == MatchOp.Equal}]
        if equal != {"status": "failed"}
        and not any(
            each.name == name and equal.items() <= (each.labels | {"job": "tailrace"}).items()
            for each in samples
        )
    ]
    assert not missing
    return True


def scrape(pod):
    return get(f"{pod.url('ops')}/metrics")[1]


async def test_a_task_sent_to_a_pool_at_zero_runs_through_every_service(installed):
    register(installed, "default")
    async with operator(installed) as client:
        run = await client.submit("orders", {"message": "Please cancel order A-1001"}, user="ada")
        runner = installed.kubelet.start("runner-default")
        result = await client.result(run)
        assert result.output == {"reply": "Order A-1001 is cancelled.", "cancelled": True}
        assert result.cost_usd > 0
        assert (await client.request("GET", "/v1/collections", dict))["collections"] == []

    pods = [runner, *installed.services.values()]
    await ready(*pods)
    assert {pod.probe(kind) for pod in pods for kind in ("startup", "liveness")} == {200}
    await eventually(lambda: feed_the_dashboard(pods), interval=0.2)
    grace = runner.spec["terminationGracePeriodSeconds"]
    assert runner.process.stop(grace) == 0


async def test_the_cron_job_backs_up_and_the_restore_job_leaves_a_live_deployment_alone(installed):
    kubelet = installed.kubelet
    installed.upgrade(backup={"volumeClaim": "backups"})
    job = kubelet.manifests.of("CronJob")["backup"]["spec"]["jobTemplate"]
    pod = kubelet.pod(job["spec"]["template"])
    backup = kubelet.run(pod, *pod.spec["containers"])
    assert backup.wait(120) == 0, backup.output()
    [folder] = (pod.root / "var/backups").iterdir()
    assert {schema.name for schema in verified(folder).schemas} == set(WITH_SCHEMAS)

    installed.upgrade(stopped=True, backup={"restore": folder.name})
    restoring = kubelet.manifests.pods["restore"]["spec"]
    installed.upgrade(stopped=False, backup={"restore": ""})
    restore = kubelet.run(pod, *restoring["containers"])  # In that pod, for the claim's files.
    assert restore.wait(120) != 0
    assert "needs empty stores" in restore.output()


async def test_a_tenant_added_while_running_gets_its_account_over_tls(installed):
    async with operator(installed) as client:
        added = await client.request("POST", "/v1/tenants", TenantAccess, body={"name": "initech"})
    assert added.nats_ready and added.nats_url.startswith("tls://initech:")
    await (await nats.connect(added.nats_url, tls=tls_context(TlsFiles(**installed.files)))).close()


class Autoscaler:
    def __init__(self, installed, name):
        self._installed, self._name = installed, name
        self._scaling = scaling(installed.kubelet.manifests.of("ScaledObject")[name])
        self.pods, self.removed = [], []

    def lag(self):
        return lag(*self._scaling.queues, self._installed.monitors)

    def poll(self):
        wanted = self._scaling.replicas_for(self.lag())
        while len(self.pods) < wanted:
            self.pods.append(self._installed.kubelet.start(self._name))
        while len(self.pods) > wanted:
            self.removed.append(self.pods.pop().process)
            self.removed[-1].ask_to_stop()
        return wanted

    async def until(self, condition):
        await eventually(lambda: condition(self.poll()), timeout=120, interval=0.1)

    async def until_zero(self):
        await self.until(lambda replicas: replicas == 0)
        await eventually(lambda: None not in [each.exit_code for each in self.removed])
        assert {each.exit_code for each in self.removed} == {0}


async def test_a_new_pool_scales_from_zero_to_three_and_back_and_loses_nothing(installed, tmp_path):
    busy = {"app": "agents", "image": "busy:1", "slots": 4, "replicas": {"max": 3}}
    installed.upgrade(pools={"busy": busy | {"env": {"JOBS": str(tmp_path)}}})
    old, new = installed.services["gateway"], installed.kubelet.start("gateway")
    await ready(new)
    installed.services["gateway"] = new
    assert old.process.stop() == 0
    register(installed, "busy")
    keda = Autoscaler(installed, "runner-busy")
    assert keda.poll() == 0

    def runners_of_jobs():
        return {file.stem: file.read_text().split() for file in tmp_path.glob("*.begun")}

    def let_go(jobs):
        for job in jobs:
            (tmp_path / f"{job}.go").touch()

    async with operator(installed) as client:
        parked = [await client.submit("asker", "Ask.") for _ in range(3)]
        await keda.until(lambda replicas: replicas == 1)
        await eventually(lambda: has_status(client, parked, "waiting"), timeout=120)
        await keda.until_zero()

        jobs = [f"job-{number}" for number in range(30)]
        runs = await asyncio.gather(*(client.submit("worker", job) for job in jobs))
        await keda.until(lambda _: len(runners_of_jobs()) >= 12 and all(runners_of_jobs().values()))
        await eventually(lambda: keda.lag() == 30)  # Those in hand and those queued; none parked.
        assert len(runners_of_jobs()) == 12  # No runner takes more than its slots.
        kept = {pid: job for job, [pid] in runners_of_jobs().items()}
        assert kept.keys() == {str(pod.process.pid) for pod in keda.pods} and len(kept) == 3

        # Each runner is in the middle of a write when two of them are told to stop.
        let_go(set(jobs) - set(kept.values()))
        await keda.until(lambda replicas: replicas == 1)
        await eventually(lambda: all("Draining" in each.output() for each in keda.removed))
        let_go(jobs)
        results = await asyncio.gather(*map(client.result, runs))
        await keda.until_zero()

        assert [result.output for result in results] == ["Done."] * 30
        assert {job: len(pids) for job, pids in runners_of_jobs().items()} == dict.fromkeys(jobs, 1)
        events = [event for run in runs async for event in client.events(run)]
        assert sum(isinstance(event.data, RunReleased) for event in events) >= 2
        assert await has_status(client, parked, "waiting") and keda.lag() == 0

        [question, *_] = (await client.approvals.pending()).approvals
        await client.approvals.answer(question.id, "Yes.")
        await keda.until(lambda replicas: replicas == 1)
        assert (await client.result(question.run_id)).output == "Done."
        await keda.until_zero()


async def has_status(client, runs, status):
    return {(await client.status(run)).status for run in runs} == {status}
