"""Workloads, from a made-up API server. The lab has a real one."""

import json
import queue
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from ibexporter import config
from ibexporter.cluster.prometheus import Client, Query
from ibexporter.model.workload import Pods
from ibexporter.sampler.jobs import pods
from ibexporter.schedulers import kubernetes
from tests.daemon.test_security import certify
from tests.support import testbed as net
from tests.support.daemon import COMMAND
from tests.support.simulation import Node
from tests.support.testbed import Bed
from tests.support.tree import write
from tests.support.waiting import wait_for


def uid(number):
    return f"0a1b2c3d-1111-2222-3333-{number:012}"


def pod(number=0, name="worker-0", owner=None, labels=None, annotations=None):
    owners = [{"kind": owner[0], "name": owner[1], "controller": True}] if owner else []
    about = {
        "name": name,
        "namespace": "team",
        "uid": uid(number),
        "resourceVersion": "1",
        "ownerReferences": owners,
    }
    container = {"ports": [{"containerPort": 8000}], "env": [{"name": "SECRET", "value": "x"}]}
    return {
        "metadata": about | {"labels": labels or {}, "annotations": annotations or {}},
        "spec": {"containers": [container]},
    }


@pytest.mark.parametrize(
    ("described", "have_siblings"),
    [
        (pod(owner=("PyTorchJob", "llm"), labels={"training.kubeflow.org/job-name": "llm"}), True),
        (pod(owner=("Job", "llm-launcher"), labels={"training.kubeflow.org/job-name": "llm"}), True),
        (pod(owner=("Job", "llm-workers-0"), labels={"jobset.sigs.k8s.io/jobset-name": "llm"}), True),
        (pod(owner=("RayCluster", "llm"), labels={"ray.io/cluster": "llm"}), True),
        (pod(owner=("Job", "llm"), labels={"volcano.sh/job-name": "llm"}), True),
        (pod(owner=("Job", "llm"), annotations={"batch.kubernetes.io/job-completion-index": "3"}), True),
        (pod(owner=("Job", "llm")), False),
        (pod(owner=("ReplicaSet", "llm-5d4f"), labels={"pod-template-hash": "5d4f"}), False),
        (pod(name="llm"), False),
        (pod(name="llm", owner=("Node", "n1")), False),
    ],
)
def test_each_kind_of_workload_has_one_readable_id(described, have_siblings):
    member = kubernetes.member(msgspec.convert(described, kubernetes.Pod))
    assert (member.job_id, member.pods.have_siblings, member.pods.service_ports) == (
        "team/llm",
        have_siblings,
        {8000},
    )


class Api(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.pods, self.events, self.status, self.asked = [], queue.Queue(), 200, []
        certify(directory, "ca", signer=None)
        certify(directory, "api")
        self.refusal = None  # the status and body with which each watch ends at once
        context = self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(directory / "api.pem", directory / "api.key")
        self.socket = context.wrap_socket(self.socket, server_side=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            api = self.server
            api.asked.append((self.path, self.headers["Authorization"]))
            if "watch=1" in self.path and api.refusal:
                self.send_response(api.refusal[0])
                self.end_headers()
                self.wfile.write(api.refusal[1])
                return
            self.send_response(api.status)
            self.end_headers()
            if "watch=1" not in self.path:
                self.wfile.write(
                    json.dumps({"metadata": {"resourceVersion": "1"}, "items": api.pods}).encode()
                )
            for kind, changed in iter(api.events.get, None) if "watch=1" in self.path else ():
                self.wfile.write(json.dumps({"type": kind, "object": changed}).encode() + b"\n")

        def do_POST(self):
            """As Prometheus answers a query."""
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"status": "success"}')

        def log_message(self, *_):
            pass


@pytest.fixture
def api(tmp_path, node, monkeypatch):
    monkeypatch.setattr(pods, "LONGEST_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(pods, "FIRST_RETRY_SECONDS", 0.05)
    with Api(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        write(tmp_path, {"token": "first"})
        files = {"token_file": str(tmp_path / "token"), "ca_file": str(tmp_path / "ca.pem")}
        node.config = {
            "kubernetes": {"url": f"https://127.0.0.1:{server.server_port}", "node": "n1", **files}
        }
        yield server
        server.events.put(None)
        server.shutdown()


def start(tree, number, mapped=("/opt/libnccl.so.2", "/dev/shm/nccl-a1"), **options):
    pause = tree.process(100 + 2 * number, "pause", uid=65535)
    rank = tree.process(101 + 2 * number, uid=0, mapped=mapped, **options)
    tree.cgroup(f"kubepods/pod{uid(number)}/sandbox", pause)
    tree.cgroup(f"kubepods/pod{uid(number)}/main", rank)


def worker(number):
    return pod(number, f"llm-{number}", labels={"training.kubeflow.org/job-name": "llm"})


def jobs(node):
    metrics = node.tick()
    return {
        job: metrics.labels("ib_job_pod_info", "pod", job_id=job)
        for job in metrics.labels("ib_job_info", "job_id")
    }


def problem(node):
    return next(source.error for source in node.sample().sources if source.name == "kubernetes")


@pytest.mark.needs("openssl")
def test_a_workloads_pods_are_one_job_and_outlast_the_api_server(tree, node, api, tmp_path):
    api.pods = [worker(0), pod(9, "coredns")]
    start(tree, 0)
    start(tree, 9, mapped=())
    wait_for(lambda: jobs(node) == {"team/llm": {"llm-0"}})
    api.events.put(("BOOKMARK", {"metadata": {"resourceVersion": "2"}, "spec": {"containers": None}}))
    api.events.put(("ADDED", worker(1)))
    start(tree, 1)
    wait_for(lambda: jobs(node) == {"team/llm": {"llm-0", "llm-1"}})
    assert all("fieldSelector=spec.nodeName%3Dn1" in path for path, _ in api.asked)

    write(tmp_path, {"token": "second"})
    api.events.put(("DELETED", worker(1)))  # its processes are still there
    api.status = 403
    api.events.put(None)
    wait_for(lambda: "403" in problem(node))
    assert jobs(node) == {"team/llm": {"llm-0", "llm-1"}}
    start(tree, 2)
    wait_for(lambda: uid(2) in jobs(node))
    api.pods, api.status = [worker(0), worker(2)], 200
    wait_for(lambda: jobs(node) == {"team/llm": {"llm-0", "llm-1", "llm-2"}})
    assert (problem(node), api.asked[-1][1]) == ("", "Bearer second")


@pytest.mark.needs("openssl")
def test_each_replica_of_a_leader_worker_set_is_a_job(tree, node, api):
    for number, (name, replica) in enumerate([("llm-0", "0"), ("llm-0-1", "0"), ("llm-1", "1")]):
        labels = {
            "leaderworkerset.sigs.k8s.io/name": "llm",
            "leaderworkerset.sigs.k8s.io/group-index": replica,
        }
        api.pods.append(pod(number, name, ("StatefulSet", name.rpartition("-")[0]), labels))
        start(tree, number)
    wait_for(lambda: jobs(node) == {"team/llm-0": {"llm-0", "llm-0-1"}, "team/llm-1": {"llm-1"}})


@pytest.fixture
def old_authority(api, tmp_path, monkeypatch):
    """The server's authority has no key usage or key identifier, and Python has the defaults of 3.13."""
    write(tmp_path, {"bare.cnf": "[req]\ndistinguished_name=name\n[name]\n"})
    request = "openssl req -x509 -config bare.cnf -days 2 -addext subjectKeyIdentifier=none"
    for options in (
        "-key ca.key -out ca.pem -subj /CN=ca -addext basicConstraints=critical,CA:TRUE",
        "-key api.key -out api.pem -subj /CN=api -addext subjectAltName=IP:127.0.0.1 -CA ca.pem -CAkey ca.key",
    ):
        command = f"{request} -addext authorityKeyIdentifier=none {options}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    api.context.load_cert_chain(tmp_path / "api.pem", tmp_path / "api.key")
    create = ssl.create_default_context

    def create_strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.mark.needs("openssl")
@pytest.mark.usefixtures("old_authority")
def test_an_older_authority_is_accepted_for_pods_and_for_prometheus(tree, node, api, tmp_path):
    api.pods = [worker(0)]
    start(tree, 0)
    wait_for(lambda: jobs(node) == {"team/llm": {"llm-0"}})
    settings = config.Prometheus(url=f"https://127.0.0.1:{api.server_port}", ca_file=str(tmp_path / "ca.pem"))
    assert Client(settings).ask(Query("up", 0)) == []


@pytest.mark.needs("openssl")
@pytest.mark.parametrize(
    ("certificate", "reason"), [({"signer": None}, "self-signed"), ({"alternative": "DNS:other"}, "mismatch")]
)
def test_a_wrong_chain_or_name_is_refused(tree, node, api, tmp_path, certificate, reason):
    certify(tmp_path, "api", **certificate)
    api.context.load_cert_chain(tmp_path / "api.pem", tmp_path / "api.key")
    start(tree, 0)
    wait_for(lambda: reason in problem(node))
    assert api.asked == []


def is_seeing(node):
    (sample,) = node.tick().find("ibexporter_source_success", source="kubernetes")
    return bool(sample.value)


def watches(api):
    return sum("watch=1" in path for path, _ in api.asked)


@pytest.mark.needs("openssl")
@pytest.mark.parametrize(
    "refusal",
    [(403, b""), (200, b""), (200, b'{"type": "ERROR", "object": {"code": 410}}\n')],
    ids=["forbidden", "cut off", "expired"],
)
def test_a_watch_in_back_off_is_a_failed_source_until_one_lasts(tree, node, api, monkeypatch, refusal):
    api.refusal = refusal
    start(tree, 0, mapped=())
    assert jobs(node) == {}
    wait_for(lambda: watches(api) > pods.FAILED_WATCHES)
    assert not is_seeing(node)
    api.refusal = None
    api.events.put(("ADDED", worker(0)))
    wait_for(api.events.empty)
    assert not is_seeing(node)
    monkeypatch.setattr(pods, "STEADY_SECONDS", 0)
    wait_for(lambda: is_seeing(node))


@pytest.mark.needs("openssl")
def test_a_server_that_has_never_answered_is_a_failed_source(tree, node, api):
    api.shutdown()  # Its socket still takes connections.
    start(tree, 0, mapped=())
    assert problem(node) == pods.NO_ANSWER


@pytest.mark.needs("openssl")
@pytest.mark.parametrize("last_words", [b"", b'{"type": "MODI'], ids=["closed", "broken"])
def test_a_watch_that_lasts_and_then_reconnects_is_no_failure(tree, node, api, monkeypatch, last_words):
    monkeypatch.setattr(pods, "STEADY_SECONDS", 0)
    api.refusal = (200, last_words)
    start(tree, 0, mapped=())
    node.tick()
    wait_for(lambda: watches(api) > 2 * pods.FAILED_WATCHES)
    (status,) = [source for source in node.sample().sources if source.name == "kubernetes"]
    assert (status.success, status.errors) == (True, 0)


def test_with_no_api_each_pod_is_a_job_and_the_exporter_says_why(tree, node):
    start(tree, 0)
    start(tree, 1, mapped=(), holds=[tree.device()])
    for number in range(2, 40):
        start(tree, number, mapped=())
    assert jobs(node).keys() == {uid(0), uid(1)}
    assert problem(node) == pods.NO_ACCESS


def test_a_pod_gets_its_peers_and_cause_and_its_name_through_the_inspector(tmp_path):
    with Bed(tmp_path) as bed:
        bed.tree.device()
        write(tmp_path / "pods", {f"team_trainer-0_{uid(0)}/log": ""})
        flags = ("--path.inspector", "/run/inspector.sock")
        bed.start([*bed.inside, *COMMAND, "inspector", *flags])
        bed.start_daemon(*flags, jobs={"labels": ["name"], "pod_logs": str(tmp_path / "pods")})
        environment = {"NCCL_IB_DISABLE": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        rank = bed.rank({"host": net.N2_UNNAMED}, maps=net.NCCL, environment=environment)
        bed.tree.cgroup(f"kubepods/pod{uid(0)}/main", rank.pid)
        wait_for(lambda: bed.scrape().verdict(uid(0)), every=0.3)
        rank.go()
        metrics = bed.verdict_becomes(uid(0), "tcp_fallback")
        assert metrics.labels("ib_job_main_cause", "cause") == {"nccl_ib_disabled"}
        assert metrics.labels("ib_job_info", "name") == {"trainer-0"}


def test_the_pause_process_does_not_speak_for_root_ranks(tree, node):
    tree.device()
    start(tree, 0, environment={"NCCL_IB_SL": "3"})
    assert node.tick(times=2).labels("ib_job_requested_info", "requested") == {"3"}


def test_a_device_that_has_moved_into_a_pod_is_said_to_be_out_of_sight():
    node = Node()
    job = node.job("team/llm", "nccl")
    ranks = tuple(msgspec.structs.replace(p, devices=("uverbs77",)) for p in job.reading.processes)
    job.reading, job.tcp_rate = (
        msgspec.structs.replace(job.reading, processes=ranks, pods=Pods(("llm-0",), True)),
        1e8,
    )
    observe = node.observe
    node.observe = lambda seconds: msgspec.structs.replace(observe(seconds), own_network=2)
    state = node.run(20).view("team/llm").state
    assert (state.verdict, state.unknown_reason) == ("unknown", "device_in_pod")
