"""The Helm chart, as Helm renders it. tests/lab/kubernetes installs it."""

import json
import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

import msgspec
import pytest
import yaml

from ibexporter import __version__
from ibexporter.cli.main import build_parser
from ibexporter.config import Config
from tests.support.building import PROJECT, output

pytestmark = pytest.mark.needs("micromamba")

CHART = PROJECT / "deploy/helm"
HELM = "kubernetes-helm=4.2.0"
OPERATOR = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
IMAGE = "--set=image.repository=registry.example/ibexporter"


def from_conda_forge(*packages):
    """The folder with these packages' programs, which are fetched once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ibexporter-tools"
    prefix = cache / "+".join(packages).replace("=", "-")
    if not prefix.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            create = (
                "micromamba",
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel=conda-forge",
            )
            output(*create, "--prefix", f"{partial}/new", *packages)
            os.rename(f"{partial}/new", prefix)
    return prefix / "bin"


def helm(*arguments):
    command = [from_conda_forge(HELM) / "helm", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def render(*options):
    result = helm(
        "template", "fabric", CHART, "--namespace=monitoring", "--kube-version=1.31.0", IMAGE, *options
    )
    assert result.returncode == 0, result.stderr
    return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_of(objects):
    return of_kind(objects, "DaemonSet")[0]["spec"]["template"]


@pytest.fixture(scope="module")
def plain():
    return render()


@pytest.fixture(scope="module")
def full():
    return render(
        *OPERATOR,
        "--set=umad.enabled=true,port=9999,cluster=7,extraArgs={--no-collector.ethtool},config.jobs.labels={name}",
        "--set=priorityClassName=high,nodeSelector.rdma=yes,image.pullSecrets[0].name=registry",
        "--set=podAnnotations.a=b,dashboards.annotations.folder=Fabric,podMonitor.labels.release=stack",
    )


def test_it_lints_and_has_the_products_version():
    result = helm("lint", "--strict", "--kube-version=1.31.0", CHART, IMAGE)
    assert result.returncode == 0, result.stdout
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_every_object_is_valid(plain, full):
    from kubernetes_validate import validate

    for each in plain + full:
        if each["apiVersion"] != "monitoring.coreos.com/v1":
            validate(each, "1.31", strict=True)
        assert len(json.dumps(each)) < 256 * 1024  # `kubectl apply` keeps a copy in an annotation


def test_the_operators_kinds_are_made_only_where_it_is_installed_or_on_request(plain, full):
    def kinds(objects):
        return {each["kind"] for each in objects} & {"PodMonitor", "PrometheusRule"}

    assert kinds(plain) == set()
    assert kinds(full) == {"PodMonitor", "PrometheusRule"}
    assert kinds(render("--set=podMonitor.enabled=true")) == {"PodMonitor"}
    assert kinds(render(*OPERATOR, "--set=podMonitor.enabled=false")) == {"PrometheusRule"}


@pytest.mark.parametrize("setting", ["image.repository=", "podMonitor.enabled=maybe"])
def test_a_bad_value_is_named(setting):
    result = helm("template", CHART, "--kube-version=1.31.0", IMAGE, f"--set={setting}")
    assert result.returncode == 1
    assert setting.partition("=")[0] in result.stderr


def test_the_containers_use_real_flags_and_meet_at_the_same_sockets(full):
    containers = pod_of(full)["spec"]["containers"]
    daemon, inspector, umad = parsed = [build_parser().parse_args(each["args"]) for each in containers]
    assert [each.command for each in parsed] == ["serve", "inspector", "umad"]
    assert (daemon.inspector, daemon.umad) == (inspector.inspector, umad.umad)
    assert (daemon.addresses, daemon.ethtool) == ([":9999"], False)
    assert containers[0]["ports"][0]["containerPort"] == 9999


def test_privileges_are_the_least(plain, full):
    assert of_kind(plain, "ClusterRole")[0]["rules"] == [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    ]
    assert not any(each["securityContext"].get("privileged") for each in pod_of(plain)["spec"]["containers"])
    pod = pod_of(full)["spec"]
    assert pod["automountServiceAccountToken"] is False
    for volume, user in {"api": "daemon", "pod-logs": "inspector", "devices": "umad"}.items():
        assert [c["name"] for c in pod["containers"] for m in c["volumeMounts"] if m["name"] == volume] == [
            user
        ]


def test_the_configuration_is_the_daemons_and_a_change_rolls_the_pods(plain, full):
    def config(objects):
        (text,) = [
            m["data"]["config.yml"] for m in of_kind(objects, "ConfigMap") if "config.yml" in m["data"]
        ]
        return msgspec.yaml.decode(text, type=Config)

    assert config(plain) == Config()
    assert config(full).jobs.labels == ("name",)
    assert len({pod_of(each)["metadata"]["annotations"]["checksum/config"] for each in (plain, full)}) == 2


def test_the_monitor_finds_the_pods_and_labels_them_as_the_rules_expect(full):
    monitor, pod = of_kind(full, "PodMonitor")[0]["spec"], pod_of(full)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert "ibexporter" in pod["metadata"]["labels"][monitor["jobLabel"]]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert endpoint["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]
    instance, cluster, drop = endpoint["relabelings"]
    assert instance["sourceLabels"] == ["__meta_kubernetes_pod_node_name"]
    assert (cluster["targetLabel"], cluster["replacement"]) == ("cluster", "7")
    assert re.fullmatch(drop["regex"], "pod")


def test_rules_and_dashboards_are_the_projects_files(full):
    files = [PROJECT / "deploy/prometheus" / name for name in ("alerts.yml", "recording.yml")]
    rules = sorted(of_kind(full, "PrometheusRule"), key=lambda each: each["metadata"]["name"])
    assert [each["spec"] for each in rules] == [yaml.safe_load(file.read_text()) for file in files]
    assert {
        name: json.loads(text)
        for each in of_kind(full, "ConfigMap")
        if each["metadata"]["labels"].get("grafana_dashboard") == "1"
        for name, text in each["data"].items()
    } == {
        f"ibexporter-{f.name}": json.loads(f.read_text()) for f in PROJECT.glob("grafana/dashboards/*.json")
    }


def test_the_links_in_alerts_can_be_set():
    links = "--set=prometheusRule.grafanaUrl=https://g.example/,prometheusRule.manualUrl=https://m.example"
    groups = [
        g for each in of_kind(render(*OPERATOR, links), "PrometheusRule") for g in each["spec"]["groups"]
    ]
    (labels,) = [r["labels"] for g in groups for r in g["rules"] if r.get("record") == "site:ib_links:info"]
    assert labels == {"grafana": "https://g.example", "manual": "https://m.example"}


def test_a_packaged_chart_carries_the_linked_files(tmp_path):
    assert helm("package", CHART, "--destination", tmp_path).returncode == 0
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as archive:
        for name in ("alerts.yml", "dashboards/job.json"):
            assert archive.getmember(f"ibexporter/files/{name}").size > 1000
