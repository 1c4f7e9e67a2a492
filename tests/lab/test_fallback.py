"""Real Open MPI under real Slurm: verdicts, bytes, causes and alerts."""

import gzip
import json
import time
from http.server import BaseHTTPRequestHandler

import pytest

from tests.lab.cluster import BRIDGES, RECREATE_ADAPTER
from tests.lab.jobs import UNLIMITED, VERBS, error, settled
from tests.support import daemon
from tests.support.monitoring import serve
from tests.support.waiting import wait_for

DIRECTIONS = ("transmitted", "received")
LARGEST_PACKET_BYTES = 4096


class Dataset(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        try:
            for _ in range(100_000):
                self.wfile.write(bytes(1 << 16))
        except OSError:
            pass

    def log_message(self, *_):
        pass


def never_alerted(lab, job):
    assert lab.prometheus.query(f'count_over_time(ib_job_transport{{job_id="{job.id}"}}[1h])')
    return not lab.prometheus.query(f'count_over_time(ALERTS{{job_id="{job.id}"}}[1h])')


def check_bytes(lab, job, family, figure, **labels):
    job.stop()
    counted = job.wait_for("bytes", 2)[0]["bytes"]
    job.wait()
    for node in lab.nodes:
        metrics = settled(node)
        errors = [
            error(metrics.total(family.format(d), job_id=job.id, **labels), counted) for d in DIRECTIONS
        ]
        figure(
            f"{node.name} is off by {errors[0]:+.2%} sent, {errors[1]:+.2%} received, of {counted / 1e6:.0f} MB"
        )
        assert max(map(abs, errors)) < 0.03
    return counted


def pasted(report):
    return "\n".join(line.strip() for line in report.splitlines() if line.startswith(" " * 12))


def check_shared_memory(lab, jobs, setup):
    """Two ranks on one node use neither TCP nor the adapter. A mapped segment would not show that."""

    def counters():
        files = (
            "/sys/class/net/lo/statistics/tx_bytes /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"
        )
        return [int(number) for text in lab.run_everywhere(f"cat {files}") for number in text.split()]

    before = counters()
    job = jobs.mpi(setup, "--seconds 3", nodes=1)
    exchanged = job.wait_for("bytes", 2)[0]["bytes"]
    advances = [after - first for first, after in zip(before, counters(), strict=True)]
    assert sum(advances[::2]) + LARGEST_PACKET_BYTES * sum(advances[1::2]) < exchanged / 10


def test_a_job_over_verbs_reads_rdma_even_while_it_downloads(lab, jobs, figure):
    # The server is on the fabric's own subnet, as storage often is.
    url = f"http://{BRIDGES['fabric']}:{serve(jobs, Dataset, BRIDGES['fabric'])}/"
    download = f"curl -s --limit-rate 3M -o /dev/null {url} & python3 /lab/exchange.py --seconds 280 --until {{stop}}"
    job = jobs.submit(f"sh -c '{download}; kill $!'", f"{UNLIMITED}; {VERBS}")
    job.wait_for("started", 2)
    job.verdict_becomes("rdma")
    seen = set()
    for _ in range(20):
        time.sleep(1)
        seen |= {node.scrape().verdict(job.id) for node in lab.nodes}
    assert seen == {"rdma"}
    assert lab.n1.scrape().total("ib_job_tcp_received_bytes_total", job_id=job.id, peer="external") > 10e6

    counted = check_bytes(lab, job, "ib_job_rdma_{}_bytes_total", figure, attribution="exclusive")
    assert lab.n1.scrape().total("ib_job_tcp_received_bytes_total", job_id=job.id, peer="job") < 1e5
    assert never_alerted(lab, job)
    total = f'sum(max_over_time(run:ib_job_bytes:sum{{job_id="{job.id}",path=~"rdma.*"}}[1h]))'
    wait_for(lambda: abs(error(lab.prometheus.value(total) or 0, 2 * counted)) < 0.03, every=1)


def test_a_single_node_job_is_local(lab, jobs):
    job = jobs.mpi(nodes=1, arguments="--pause 0.01")
    node = {node.name: node for node in lab.nodes}[job.wait_for("started", 2)[0]["node"]]
    job.verdict_becomes("local_only", [node])
    wait_for(
        lambda: lab.prometheus.query(f'ib_job_transport{{job_id="{job.id}",verdict="local_only"}}'), every=1
    )
    wait_for(lambda: job.report(node)["ranks_on_shared_memory"] == 2, seconds=120)
    assert never_alerted(lab, job)


def check_recording(lab, live, figure):
    """The file is replayed on the host, which has no adapter."""
    lab.n2.run("systemctl stop recording && cp /tmp/job.rec /lab/job.rec")
    recording = lab.share / "job.rec"
    reports = map(json.loads, daemon.run("replay", "--json", recording).stdout.splitlines())
    (replayed,) = (report for report in reports if report["job_id"] == live["job_id"])

    def outcome(report):
        return report["verdict"], [cause["code"] for cause in report["causes"]]

    def peer_bytes(report):
        return sum(row[f"{way}_bytes"] for row in report["tcp"] if row["peer"] == "job" for way in DIRECTIONS)

    figure(f"replayed {outcome(replayed)} with {peer_bytes(replayed)} bytes, and live {peer_bytes(live)}")
    assert outcome(replayed) == outcome(live)
    # The daemon and the recorder sample at different moments, which can matter for a short connection.
    assert abs(error(peer_bytes(replayed), peer_bytes(live))) < 0.001
    text = gzip.decompress(recording.read_bytes()).decode()
    assert live["peers"]
    assert [name for name in ('"n1', '"n2', '"lab"', "/etc/openmpi", *live["peers"]) if name in text] == []


def test_the_default_fallback_is_caught_alerted_explained_and_fixed(lab, jobs, figure):
    lab.n2.run("systemd-run --unit recording ibexporter record --seconds 900 /tmp/job.rec")
    lab.n2.run("until test -e /tmp/job.rec; do sleep 0.2; done")
    job = jobs.mpi()
    began = job.wait_for("started", 2)[-1]["at"]
    figure(f"tcp_fallback on both nodes after {job.verdict_becomes('tcp_fallback') - began:.1f} s")

    def notifications():
        return [n for n in lab.alertmanager.notifications if n["groupLabels"].get("submission") == job.id]

    firing = f'ALERTS{{alertname="IBJobTcpFallback",alertstate="firing",job_id="{job.id}"}}'
    assert len(wait_for(lambda: lab.prometheus.query(firing), seconds=180, every=0.5)) == 1
    figure(f"IBJobTcpFallback fires after {time.monotonic() - began:.0f} s, scraping every 5 s")
    (alert,) = wait_for(notifications)[0]["alerts"]
    assert alert["labels"]["cause"] == "openmpi_forced_tcp"
    assert "on 2 node(s)" in alert["annotations"]["description"]
    assert all(part in alert["annotations"]["description"] for part in ("n1 n2", "Partition: lab", "Fix: "))

    # Half of it goes over the RoCE interface's own address, which no node name resolves to.
    assert lab.n2.scrape().labels(
        "ib_job_tcp_received_bytes_total", "interface", job_id=job.id, peer="job"
    ) == {"eth0", "eth1"}
    own = lab.n1.attempt(f"ibexporter job {job.id}", "user1")
    assert own.returncode == 1
    assert "/etc/openmpi/openmpi-mca-params.conf:" in own.stdout
    figure(f"the report:\n{own.stdout}")
    foreign = lab.n1.attempt(f"ibexporter job {job.id}", "user2")
    assert (foreign.returncode, foreign.stdout) == (4, "")
    assert "is not yours" in foreign.stderr

    check_bytes(lab, job, "ib_job_tcp_{}_bytes_total", figure, peer="job")
    report = job.report(lab.n2)
    assert (report["ended"], report["verdict"]) == (True, "tcp_fallback")
    assert f'"job_id": "{job.id}"' in lab.n2.run("journalctl -u ibexporter -g 'job ended' -o cat")
    check_recording(lab, report, figure)

    check_shared_memory(lab, jobs, pasted(own.stdout))
    fixed = jobs.mpi(pasted(own.stdout))
    fixed.wait_for("started", 2)
    fixed.verdict_becomes("rdma")
    wait_for(lambda: notifications()[-1]["status"] == "resolved", seconds=180, every=1)
    assert [notification["status"] for notification in notifications()] == ["firing", "resolved"]


UCX = "export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any"
SETTINGS = {
    "openmpi_forced_tcp": "export OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self",
    "ucx_forced_tcp": f"{UCX} UCX_TLS=tcp,self",
    "ucx_devices_unmatched": f"{UCX} UCX_NET_DEVICES=eth1",
    "libfabric_forced_tcp": "export OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_mtl_ofi_provider_include=tcp",
}


@pytest.mark.exhaustive  # `make stacks` has the same causes
@pytest.mark.parametrize("cause", SETTINGS)
def test_a_setting_that_forces_tcp_is_named_and_fixed(lab, jobs, cause):
    job = jobs.mpi(f"{UNLIMITED}; {SETTINGS[cause]}")
    job.wait_for("started", 2)
    job.verdict_becomes("tcp_fallback")
    assert lab.n2.scrape().labels("ib_job_main_cause", "cause", job_id=job.id) == {cause}
    setup = "\n".join([UNLIMITED, SETTINGS[cause], *job.report(lab.n2)["causes"][0]["commands"]])
    job.stop()
    job.wait()

    check_shared_memory(lab, jobs, setup)
    fixed = jobs.mpi(setup)
    fixed.wait_for("started", 2)
    fixed.verdict_becomes("rdma")


@pytest.mark.parametrize(
    ("cause", "break_it", "mend_it"),
    [
        ("device_not_accessible", "chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*"),
        ("no_active_port", "ip link set eth1 down", f"ip link set eth1 up; {RECREATE_ADAPTER}"),
    ],
    ids=["device_not_accessible", "no_active_port"],
)
def test_a_fault_of_the_node_is_named(lab, jobs, cause, break_it, mend_it):
    lab.run_everywhere(break_it)
    try:
        job = jobs.mpi(UNLIMITED)
        job.wait_for("started", 2)
        job.verdict_becomes("tcp_fallback")
        wait_for(
            lambda: lab.n2.scrape().labels("ib_job_main_cause", "cause", job_id=job.id) == {cause}, every=1
        )
        assert lab.n1.attempt(f"{UNLIMITED}; ibexporter doctor", "user1").returncode == 1
    finally:
        lab.run_everywhere(mend_it)
    for node in lab.nodes:
        wait_for(lambda node=node: node.scrape().value("ib_state_id") == 4, every=1)


def test_storage_over_rdma_does_not_clear_a_fallback(lab, jobs, figure):
    lab.n2.run(
        "mkdir -p /srv/nfs && mount -t tmpfs none /srv/nfs && chmod 777 /srv/nfs && modprobe rpcrdma"
        " && echo '/srv/nfs *(rw,insecure,fsid=0,no_subtree_check)' > /etc/exports"
        " && printf '[nfsd]\\nrdma=20049\\ngrace-time=10\\nlease-time=10\\n' > /etc/nfs.conf"
        " && systemctl restart nfs-server"
    )
    jobs.callback(lab.n2.run, "systemctl stop nfs-server; umount /srv/nfs")
    lab.n1.run(f"mount -t nfs4 -o proto=rdma,port=20049 {lab.n2.fabric_address}:/ /mnt && echo > /mnt/ready")
    jobs.callback(lab.n1.run, "umount -f -l /mnt")
    writing = (
        "while [ ! -e {stop} ]; do dd if=/dev/zero of=/mnt/out bs=1M count=64 oflag=direct status=none; done"
    )
    exchange = "python3 /lab/exchange.py --seconds 280 --until {stop} --pause 0.1"
    job = jobs.submit(f"sh -c '{writing} & {exchange} 7<>/dev/infiniband/uverbs0; wait'")
    job.wait_for("started", 2)
    job.verdict_becomes("tcp_fallback")

    before = lab.n1.scrape()
    seen = set()
    for _ in range(15):
        time.sleep(1)
        seen |= {node.scrape().verdict(job.id) for node in lab.nodes}
    after = lab.n1.scrape()

    def advance(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    storage, tcp = (
        advance("ib_port_data_transmitted_bytes_total"),
        advance("ib_job_tcp_transmitted_bytes_total", job_id=job.id),
    )
    kernel = advance("ib_unattributed_transmitted_bytes_total", reason="kernel")
    figure(
        f"{storage / 1e6:.0f} MB of NFS beside {tcp / 1e6:.0f} MB of TCP; {kernel / storage:.1%} seen as the kernel's"
    )
    assert seen == {"tcp_fallback"}
    assert after.value("ib_job_port_info", job_id=job.id) == 1
    assert storage > tcp
    assert advance("ib_job_rdma_transmitted_bytes_total", job_id=job.id) < 0.05 * storage
    job.stop()
    job.wait()
