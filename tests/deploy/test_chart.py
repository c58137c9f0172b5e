"""The rules that every rendering of the chart keeps."""

import re
import tomllib
from importlib.metadata import version
from ipaddress import ip_address, ip_network

import kubernetes_validate
import pytest
import yaml

from tailrace.config import Settings
from tailrace.config.sandbox import SandboxConfig
from tailrace.sandbox import manifests as sandboxes
from tailrace_cli.dev.nats_config import CORE, users
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas import subjects
from tests.deploy.chart import CHART, DEPLOY, NAMESPACE, dependency, helm, nats_pod, render
from tests.deploy.keda import MemoryTrigger, scaling
from tests.support.deployment import REPOSITORY

CODERS = {
    "app": "coders",
    "image": "coders:1",
    "sandbox": {"image": "box:1", "volumeClaim": "work"},
}
MORE = {
    "pools": {"coders": CODERS | {"tenants": ["acme"]}},
    "networkPolicy": {"apiServer": [{"ipBlock": {"cidr": "10.0.0.1/32"}}]},
}
VARIANTS = {
    "example": (["example"], {}),
    "gke": (["gke", "example"], {}),
    "eks": (["eks", "example", "tls"], MORE),
}
CUSTOM = {
    "ScaledObject": "keda.sh/v1alpha1",
    "ExternalSecret": "external-secrets.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


@pytest.fixture(scope="module")
def rendered():
    return {name: render(*files, **values) for name, (files, values) in VARIANTS.items()}


@pytest.fixture(params=VARIANTS)
def manifests(request, rendered):
    return rendered[request.param]


def settings_of(manifests):
    text = manifests.of("ConfigMap")["config"]["data"]["tailrace.toml"]
    return Settings.model_validate(tomllib.loads(text))


def container_of(pod):
    [container] = pod["spec"]["containers"]
    return container


def env_of(pod):
    return {each["name"]: each.get("value") for each in container_of(pod)["env"]}


def keys_in(tree):
    if isinstance(tree, dict):
        return {*tree, *keys_in(list(tree.values()))}
    return {key for each in tree for key in keys_in(each)} if isinstance(tree, list) else set()


@pytest.mark.parametrize("file", [None, *sorted(path.stem for path in DEPLOY.glob("values/*"))])
def test_each_values_file_lints(file):
    done = helm("lint", "--strict", files=[file] if file else [])
    assert done.returncode == 0, done.stdout + done.stderr


def test_everything_fits_the_kubernetes_schemas(rendered):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "nats"}, **nats_pod()}
    distinct = {repr(each): each for all_ in rendered.values() for each in (*all_, pod)}
    for each in distinct.values():
        if each["kind"] in CUSTOM:
            assert each["apiVersion"] == CUSTOM[each["kind"]]
        else:
            kubernetes_validate.validate(each, "1.30", strict=True)


def test_cpu_is_never_set(rendered):
    for tree in (*rendered.values(), *(dependency(p.stem) for p in DEPLOY.glob("dependencies/*"))):
        assert "cpu" not in keys_in(tree)


def test_each_service_and_pool_has_its_own_of_everything(manifests):
    names = {*WITH_SCHEMAS, *(f"runner-{pool}" for pool in settings_of(manifests).pools)}
    assert manifests.of("Deployment").keys() == names
    for kind in "ServiceAccount", "PodDisruptionBudget", "ScaledObject":
        assert manifests.of(kind).keys() == names
    for name in names:
        spec = manifests.of("Deployment")[name]["spec"]
        assert "replicas" not in spec
        assert spec["template"]["spec"]["serviceAccountName"] == f"tailrace-{name}"
        assert manifests.of("PodDisruptionBudget")[name]["spec"]["selector"] == spec["selector"]
        pods = manifests.pods.items()
        assert [n for n, pod in pods if selects(spec["selector"], labels_of(pod))] == [name]
        container = container_of(spec["template"])
        assert " ".join(container["args"]).endswith(
            "--ops-host 0.0.0.0 --ops-port 9464 --log-format json"
        )
        assert container["livenessProbe"]["httpGet"]["path"] == "/healthz"
        assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"


def test_no_container_is_root_or_writes_its_image(manifests):
    for pod in manifests.pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert container_of(pod)["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


@pytest.mark.parametrize(("variant", "notice"), [("example", 30), ("gke", 15), ("eks", 120)])
def test_a_drain_fits_the_notice(rendered, variant, notice):
    pod = rendered[variant].pods["runner-default"]
    drain = int(env_of(pod)["TAILRACE_RUNNER__DRAIN"])
    assert 0 < drain + 5 <= pod["spec"]["terminationGracePeriodSeconds"] <= notice


def test_secrets_come_from_the_store_and_go_only_where_they_are_needed(manifests):
    assert "Secret" not in {each["kind"] for each in manifests}
    made = {
        each["spec"]["target"]["name"]: {
            entry["secretKey"]: entry["remoteRef"]["key"].removeprefix("tailrace")[1:]
            for entry in each["spec"]["data"]
        }
        for each in manifests.of("ExternalSecret").values()
    }
    settings = settings_of(manifests)
    assert made["tailrace-nats-passwords"].keys() == {*users(settings.pools, settings.tenants)}
    holders = {}
    for name, pod in manifests.pods.items():
        volumes = [each["secret"] for each in pod["spec"]["volumes"] if "secret" in each]
        assert {each["secretName"] for each in volumes} <= made.keys()
        for variable in container_of(pod)["env"]:
            assert not re.search(r"://\w+:(?!\$\()[^/]*@", variable.get("value", ""))
            if named := variable.get("valueFrom", {}).get("secretKeyRef"):
                key = made[named["name"]][named["key"]]
                holders.setdefault(key, set()).add(name.replace("register", "runner"))
    assert all(len(names) == 1 for names in holders.values())
    assert holders["operator-token"] == {"gateway"}
    assert "TAILRACE_POSTGRES_URL" not in env_of(manifests.pods["runner-default"])
    [key] = (each["valueFrom"]["secretKeyRef"] for each in dependency("qdrant")["env"])
    assert made[key["name"]][key["key"]] == "qdrant-api-key"


def test_all_scale_by_memory_and_those_with_a_queue_by_lag(manifests):
    for name, scaled_object in manifests.of("ScaledObject").items():
        spec, container = scaling(scaled_object), container_of(manifests.pods[name])
        assert spec.scale_target_ref.name == f"tailrace-{name}"
        [memory] = (each for each in spec.triggers if isinstance(each, MemoryTrigger))
        assert memory.metadata.container_name == container["name"]
        assert container["resources"]["requests"]["memory"]
        queues = [(each.account, each.stream, each.consumer) for each in spec.queues]
        if (pool := name.removeprefix("runner-")) != name:
            assert queues == [(CORE, subjects.work_stream(pool), pool)]
            assert spec.replicas_for(0) == 0
            assert container_of(manifests.pods[f"register-{pool}"])["image"] == container["image"]
        else:
            intake = (CORE, subjects.intake_stream("acme"), subjects.INTAKE_CONSUMER)
            assert queues == ([intake] if name == "gateway" else [])
            assert spec.min_replica_count > 1
        for queue in spec.queues:
            assert queue.nats_server_monitoring_endpoint == f"nats-headless.{NAMESPACE}.svc:8222"


def test_a_pool_s_zero_and_false_override_the_defaults():
    pool = {"app": "a", "image": "a:1", "replicas": {"min": 0}, "internet": False}
    manifests = render(poolDefaults={"replicas": {"min": 1}}, pools={"a": pool})
    assert scaling(manifests.of("ScaledObject")["runner-a"]).min_replica_count == 0
    assert not may(manifests, "runner-a", "203.0.113.9", 443)


def labels_of(pod):
    return pod["metadata"]["labels"]


def selects(selector, labels):
    terms = selector.get("matchExpressions", ())
    assert {term["operator"] for term in terms} <= {"In"}
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(term["key"]) in term["values"] for term in terms
    )


def may(manifests, source, target, port):
    """By the policies. Each end is a pod's name, `NAMESPACE/`, or an address outside."""
    pods = {name: labels_of(pod) for name, pod in manifests.pods.items()}
    pods |= {name: {"app.kubernetes.io/name": name} for name in ("nats", "qdrant", "stranger")}

    def is_(peer, end):
        if block := peer.get("ipBlock"):
            ranges = [block["cidr"], *block.get("except", ())] if end[0].isdigit() else []
            inside = [ip_address(end) in ip_network(each) for each in ranges]
            return inside[:1] == [True] and not any(inside[1:])
        if "namespaceSelector" in peer:
            return selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": end[:-1]})
        return end in pods and selects(peer["podSelector"], pods[end])

    def allows(end, direction, side, other):
        policies = [
            spec
            for spec in (each["spec"] for each in manifests.of("NetworkPolicy").values())
            if end in pods and selects(spec["podSelector"], pods[end])
            if direction.title() in spec["policyTypes"]
        ]
        return not policies or any(
            port in [each["port"] for each in rule["ports"]]
            and any(is_(peer, other) for peer in rule[side] or [{"podSelector": {}}])
            for spec in policies
            for rule in spec.get(direction, ())
        )

    return allows(source, "egress", "to", target) and allows(target, "ingress", "from", source)


def test_the_network_is_closed_but_for_what_is_needed(rendered):
    manifests = rendered["example"]
    ours = set(manifests.pods)
    pools = {"runner-default", "register-default"}
    everyone = {*ours, "nats", "qdrant", "stranger", "shop/", "keda/", "monitoring/", "other/"}
    expected = {
        ("nats", 4222): {*ours, "nats", "shop/"},
        ("nats", 6222): {"nats"},
        ("nats", 8222): {"keda/"},
        ("qdrant", 6333): {"memory"},
        ("gateway", 8080): {"shop/", "runner-default"},
        ("runner-default", 8080): set(),
        ("ledger", 9464): {"monitoring/"},
        ("stranger", 80): set(),
        ("postgres/", 5432): set(WITH_SCHEMAS),
        ("monitoring/", 4318): ours,
        ("kube-system/", 53): {*ours, "nats"},
        ("203.0.113.9", 443): {"gateway", "memory", *pools},
        ("10.1.2.3", 443): set(),
    }
    for (target, port), sources in expected.items():
        is_outside = target not in everyone or target.endswith("/")
        asking = {each for each in everyone if not (is_outside and each.endswith("/"))}
        assert {each for each in asking if may(manifests, each, target, port)} == sources, target


def test_runners_are_sent_to_the_gateways_service_for_the_model_proxy(rendered):
    manifests = rendered["example"]
    service = manifests.of("Service")["gateway"]
    name, [port] = service["metadata"]["name"], service["spec"]["ports"]
    url = env_of(manifests.pods["gateway"])["TAILRACE_PROXY__URL"]
    assert url == f"http://{name}.{NAMESPACE}.svc:{port['port']}"


def test_only_a_pool_with_a_sandbox_reaches_kubernetes_and_only_in_its_own_namespace(rendered):
    manifests = rendered["eks"]
    coders = {"runner-coders", "register-coders"}
    pods = manifests.pods.items()
    assert {name for name, pod in pods if pod["spec"]["automountServiceAccountToken"]} == coders
    assert {name for name, _ in pods if may(manifests, name, "10.0.0.1", 443)} == coders
    jobs = yaml.safe_load(env_of(manifests.pods["runner-coders"])["TAILRACE_SANDBOX__KUBERNETES"])
    namespace = SandboxConfig(kubernetes=jobs).kubernetes.namespace
    assert namespace != NAMESPACE and not manifests.of("Role")
    assert manifests.of("RoleBinding", namespace)["runner"]["subjects"] == [
        {"kind": "ServiceAccount", "name": "tailrace-runner-coders", "namespace": NAMESPACE}
    ]
    policies = list(manifests.of("NetworkPolicy", namespace).values())
    sandboxes.require_isolation(policies, sandboxes.LABELS)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"defaults": {"resources": {"limits": {"cpu": 1}}}}, "resources"),
        ({"services": {"ledger": {"memory": {"cpu": "1"}}}}, "cpu"),
        ({"services": {"ledger": {"replicas": {"min": 0}}}}, "only a pool can go to zero"),
        ({"services": {"ledger": {"replicas": {"min": 9}}}}, "above replicas.max"),
        ({"pools": {"a_b": {"app": "a", "image": "a:1"}}}, "a_b"),
        ({"pools": {"a": {"app": "a"}}}, "image"),
        ({"pools": {"a": CODERS}}, "networkPolicy.apiServer"),
        ({"config": {"operator_token": "hunter2"}}, "operator_token"),
        ({"config": {"tenants": {"acme": {"token": "hunter2"}}}}, "token"),
        ({"nats": {"tls": {"ca": "ca"}}}, "enabled"),
        ({"nats": {"tls": {"enabled": True, "cert": "cert"}}}, "key"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, named):
    done = helm("template", "--kube-version=1.33.0", **values)
    assert done.returncode != 0 and named in done.stderr


def test_the_application_names_files_that_exist():
    ours, *others = yaml.safe_load((DEPLOY / "argocd.yaml").read_text())["spec"]["sources"]
    assert (REPOSITORY / ours["path"], ours["helm"]["releaseName"]) == (CHART, "tailrace")
    files = [CHART / name for name in ours["helm"]["valueFiles"]]
    for source in others:
        assert source["helm"]["releaseName"] == source["chart"]
        names = source["helm"]["valueFiles"]
        files += [REPOSITORY / name.removeprefix(f"${ours['ref']}/") for name in names]
    assert len(files) > 2 and all(file.is_file() for file in files)


def test_every_file_names_this_version():
    files = [*DEPLOY.rglob("*.yaml"), REPOSITORY / "compose.yaml", REPOSITORY / "Dockerfile"]
    named = r"(?:tailrace(?:-pool)?:|^(?:appV|v)ersion: |targetRevision: v)(\d\S*)"
    found = {each for file in files for each in re.findall(named, file.read_text(), re.MULTILINE)}
    assert found == {version("tailrace")}
