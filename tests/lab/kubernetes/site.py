"""The lab's two nodes as a Kubernetes cluster, with the chart installed and Prometheus set up from it."""

import json
import shutil
import tarfile
from pathlib import Path

import yaml

from tests.deploy.test_chart import CHART, OPERATOR
from tests.lab import cluster, image
from tests.lab.kubernetes import images
from tests.lab.kubernetes.control_plane import ControlPlane
from tests.support.monitoring import Alertmanager, Prometheus
from tests.support.waiting import wait_for

RELEASE = (
    *("ibexporter", CHART, "--namespace=monitoring"),
    "--set=image.repository=localhost/ibexporter,image.tag=lab,cluster=lab,maxUnavailable=100%",
)
PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
PLUGINS = ("bridge", "host-local", "loopback")


class Site(cluster.Cluster):
    def prepare(self, processes):
        """Whatever needs a download, before the lab's namespace cuts those off."""
        shutil.copytree(Path(__file__).parent / "guest", self.share)
        self.disk = image.cached_image()
        self.api = ControlPlane(processes, self.directory, self.share)
        (self.share / "images").mkdir()
        builder = images.Builder(self.directory / "buildah", self.share / "images")
        builder.pause_and_workload()
        builder.exporter("localhost/ibexporter:lab")
        with tarfile.open(self.share / "runtime.tar", "w", dereference=True) as archive:
            archive.add(self.api.programs / "kubelet", "bin/kubelet")
            for name in PROGRAMS:
                archive.add(next(images.runtime().glob(f"usr/*bin/{name}")), f"bin/{name}")
            for name in PLUGINS:
                archive.add(images.runtime() / "usr/lib/cni" / name, f"lib/cni/{name}")

    def start(self, processes):
        cluster.enter_private_network()
        # The third host plays a pod's client.
        cluster.ip("route add 10.244.1.0/24 via 192.0.2.1")
        self.api.start()
        self.boot(self.disk, processes)
        self.run_everywhere("sh /lab/node.sh")

    def install(self, *options):
        self.api.helm("upgrade", "--install", "--create-namespace", *RELEASE, *options)
        wait_for(lambda: len(self.exporters()) == 2, seconds=300, every=2)
        self.api.kubectl("rollout", "status", "-n", "monitoring", "daemonset/ibexporter", "--timeout=400s")

    def exporters(self):
        return self.api.pods("monitoring", "app.kubernetes.io/name=ibexporter")

    def monitor(self, processes):
        """Does the Prometheus Operator's part, from the chart's own PodMonitor and rules."""
        objects = list(filter(None, yaml.safe_load_all(self.api.helm("template", *RELEASE, *OPERATOR))))
        rules = []
        for each in objects:
            if each["kind"] == "PrometheusRule":
                rules.append(self.directory / f"{each['metadata']['name']}.yml")
                rules[-1].write_text(json.dumps(each["spec"]))
        (monitor,) = [each["spec"] for each in objects if each["kind"] == "PodMonitor"]
        spelling = {"targetLabel": "target_label", "sourceLabels": "source_labels"}
        scraping = {
            "job_name": "podMonitor",
            "static_configs": [_target(pod, monitor) for pod in self.exporters()],
            "relabel_configs": [
                {spelling.get(key, key): value for key, value in step.items()}
                for step in monitor["podMetricsEndpoints"][0]["relabelings"]
            ],
        }
        self.alertmanager = Alertmanager(processes, self.directory / "alertmanager")
        self.prometheus = Prometheus(
            processes, self.directory / "prometheus", [scraping], None, self.alertmanager.address, rules
        )


def _target(pod, monitor):
    daemon = pod["spec"]["containers"][0]
    return {
        "targets": [f"{pod['status']['podIP']}:{daemon['ports'][0]['containerPort']}"],
        "labels": {
            "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"],
            "job": pod["metadata"]["labels"][monitor["jobLabel"]],
            "namespace": pod["metadata"]["namespace"],
            "pod": pod["metadata"]["name"],
            "container": daemon["name"],
        },
    }
