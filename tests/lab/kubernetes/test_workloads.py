"""The chart and the image, on a real API server, kubelet and containerd."""

import json
import socket
import time

import pytest

from tests.lab.jobs import VERBS, error, settled
from tests.lab.kubernetes.workloads import MpiJob, pod_spec
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.exhaustive, pytest.mark.needs("root", "micromamba", "buildah")]

TCP = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self"


def job_ids(node):
    return node.scrape().labels("ib_job_transport", "job_id")


def api_health(site):
    return {node.scrape().value("ibexporter_source_success", source="kubernetes") for node in site.nodes}


def ask(site, *arguments):
    pod = site.exporters()[0]["metadata"]["name"]
    return site.api.attempt("exec", "-n", "monitoring", pod, "--", "ibexporter", *arguments)


def never_alerted(site, job_id):
    assert site.prometheus.query(f'count_over_time(ib_job_transport{{job_id="{job_id}"}}[1h])')
    return not site.prometheus.query(f'count_over_time(ALERTS{{job_id="{job_id}"}}[1h])')


def check_bytes(site, job, family, figure, **labels):
    counted = job.stop()
    for node in site.nodes:
        metrics = settled(node)
        sent, received = (
            error(metrics.total(family.format(direction), job_id=job.id, **labels), counted)
            for direction in ("transmitted", "received")
        )
        figure(f"{node.name} is off by {sent:+.2%} sent, {received:+.2%} received, of {counted / 1e6:.0f} MB")
        assert max(abs(sent), abs(received)) < 0.03


def test_two_pods_on_tcp_are_one_job_with_one_alert_even_without_the_api_server(site, figure):
    job = MpiJob(site, "fallback", TCP)
    job.wait_for("started")
    began = time.monotonic()
    job.verdict_becomes("tcp_fallback")
    pods = job.pods()
    for node in site.nodes:
        assert job_ids(node) == {job.id}  # and not the exporter's own pod
        assert node.scrape().labels("ib_job_pod_info", "pod", job_id=job.id) == {pods[node.name]}
    assert api_health(site) == {1}

    def notifications():
        return [n for n in site.alertmanager.notifications if n["groupLabels"].get("submission") == job.id]

    (alert,) = wait_for(notifications, seconds=180, every=1)[0]["alerts"]
    figure(f"one notification after {time.monotonic() - began:.0f} s: {alert['annotations']['description']}")
    expected = {"alertname": "IBJobTcpFallback", "cluster": "lab", "cause": "openmpi_forced_tcp"}
    assert expected.items() <= alert["labels"].items()
    scraped = site.prometheus.query(f'ib_job_pod_info{{job_id="{job.id}"}}')
    assert {labels["instance"]: labels["pod"] for labels, _ in scraped} == pods

    report = ask(site, "job", job.id)
    figure(f"the report:\n{report.stdout}")
    assert report.returncode == 1, report.stderr
    assert "OMPI_MCA_btl" in report.stdout

    for node in site.nodes:  # by now the watch has had a bookmark
        assert node.scrape().value("ibexporter_source_errors_total", source="kubernetes") == 0
    site.api.stop_api_server()
    try:
        wait_for(lambda: api_health(site) == {0}, every=1)
        for _ in range(15):
            time.sleep(2)
            assert job.verdicts() == {"tcp_fallback"}
            assert all(job_ids(node) == {job.id} for node in site.nodes)
    finally:
        site.api.start_api_server()
    wait_for(lambda: api_health(site) == {1}, seconds=180, every=1)
    assert [notification["status"] for notification in notifications()] == ["firing"]
    check_bytes(site, job, "ib_job_tcp_{}_bytes_total", figure, peer="job")


def test_two_pods_on_rdma_have_their_bytes(site, figure):
    # Soft-RoCE's addresses are those of the node's own interface.
    job = MpiJob(site, "verbs", VERBS.removeprefix("export "), hostNetwork=True)
    job.wait_for("started")
    job.verdict_becomes("rdma")
    for _ in range(15):
        time.sleep(2)
        assert job.verdicts() == {"rdma"}
    assert json.loads(ask(site, "job", job.id, "--json").stdout)["verdict"] == "rdma"
    check_bytes(site, job, "ib_job_rdma_{}_bytes_total", figure)
    assert never_alerted(site, job.id)


def test_a_server_with_a_busy_client_raises_nothing(site, figure):
    metadata = {"name": "server", "labels": {"app": "server"}}
    spec = pod_spec("python3 /lab/server.py", nodeName="n1")
    site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    wait_for(lambda: site.api.attempt("logs", "server").stdout, seconds=200, every=2)
    address = wait_for(lambda: site.api.pods("default", "app=server")[0]["status"].get("podIP"), every=1)

    verdicts, message = set(), bytes(1 << 18)
    with socket.create_connection((address, 8000), timeout=60) as client, client.makefile("rb") as replies:
        for _ in range(30):
            until = time.monotonic() + 2
            while time.monotonic() < until:
                client.sendall(message)
                replies.read(len(message))
                time.sleep(0.02)
            verdicts.add(site.n1.scrape().verdict("default/server"))
    sent = site.n1.scrape().total(
        "ib_job_tcp_transmitted_bytes_total", job_id="default/server", peer="external"
    )
    figure(f"{sent / 1e6:.0f} MB to its client, with the verdicts {verdicts}")
    assert sent > 50e6
    assert not verdicts & {"tcp_fallback", "mixed"}
    assert never_alerted(site, "default/server")


def test_an_upgrade_rolls_the_pods_and_without_rbac_each_pod_is_a_job(site):
    before = {pod["metadata"]["name"] for pod in site.exporters()}
    site.install("--set=config.jobs.labels={name},rbac.create=false,umad.enabled=true")
    after = site.exporters()
    assert not before & {pod["metadata"]["name"] for pod in after}
    assert [each["ready"] for pod in after for each in pod["status"]["containerStatuses"]] == [True] * 6

    job = MpiJob(site, "unnamed", TCP)
    job.wait_for("started")
    nodes = {node.name: node for node in site.nodes}
    for pod in site.api.pods("default", "job-name=unnamed"):
        node, uid = nodes[pod["spec"]["nodeName"]], pod["metadata"]["uid"]
        names = wait_for(lambda n=node, u=uid: n.scrape().labels("ib_job_info", "name", job_id=u), every=1)
        assert names == {pod["metadata"]["name"]}
    assert api_health(site) == {0}
