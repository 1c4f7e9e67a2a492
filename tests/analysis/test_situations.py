"""Situations in which "TCP high, RDMA low" is the wrong test.

Most share one daemon and run side by side, on real sockets. Those that turn on queue pairs are in test_verdicts.py.
"""

import subprocess
import sys
import time

import pytest

from tests.support import testbed as net
from tests.support.testbed import MPI, NCCL, ONE_NODE, TWO_NODES, Bed
from tests.support.tree import SLURM_SCOPE, write
from tests.support.waiting import wait_for

MIB = 1 << 20
PEER = {"host": net.N2}
POD = "0a1b2c3d-1111-2222-3333-444455556666"


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("bed")) as bed:
        tree = bed.tree
        ipoib = tree.device("mlx5_0", netdev="ib0")
        ports = {n: tree.device(f"mlx4_{n}", "mlx4_core") for n in (4, 13, 28)}
        ports |= {n: tree.device(f"mlx5_{n}") for n in (20,)}
        ports[21] = tree.device("mlx4_21", "mlx4_core")
        ports[6] = tree.device("roce0", "bnxt_en", link_layer="Ethernet", netdev="eth1")
        ports[22] = tree.device("i40iw0", "i40e", standard=())
        ports[22].counters(port_xmit_data="N/A (no PMA)", port_rcv_data="N/A (no PMA)")
        for number in (4, 6, 13, 20, 28):
            bed.keep_busy(ports[number])

        def move_ipoib():
            ipoib.move(2076 * 100)
            packets = ipoib.sent // 2076
            totals = {"bytes": packets * 2044, "packets": packets}
            write(
                ipoib.device_path / "device/net/ib0/statistics",
                {f"{d}_{k}": v for d in ("tx", "rx") for k, v in totals.items()},
            )

        bed.keep_busy(ipoib, move_ipoib)
        (bed.directory / "exempt").mkdir()
        (bed.directory / "exempt/242").touch()
        exempt = {"jobs": ["24"], "directory": str(bed.directory / "exempt")}
        bed.start_daemon(
            exempt=exempt, peers={"subnets": ["203.0.113.3/32"], "name_templates": ["fast.{node}.net"]}
        )

        outside = bed.rank(PEER, {"host": net.STORAGE, "port": 9000}, maps=())
        downloads = [
            {"host": host, "kind": kind}
            for host in (net.STORAGE, net.STORAGE_FABRIC)
            for kind in ("download", "sink")
        ]
        jobs = {
            1: [bed.rank()],
            2: [bed.rank({"host": net.STORAGE}, maps=()), bed.rank()],
            3: [bed.rank(*downloads, {"host": net.STORAGE_FABRIC, "port": 9000})],
            4: [bed.rank(PEER, holds=ports[4])],
            5: [bed.rank({"host": net.N2_FABRIC}, holds=ipoib, maps=NCCL)],
            6: [bed.rank(holds=ports[6])],
            61: [bed.rank({"host": net.N2_UNNAMED})],
            7: [
                bed.rank({"host": net.STORAGE_FABRIC}, environment=ONE_NODE, maps=(*MPI, "shm/sm_segment.0"))
            ],
            8: [
                bed.rank(
                    *({"host": host} for host in ("127.0.0.2", "::1", "192.0.2.1", "2001:db8::1")),
                    {"host": "198.51.100.1", "mapped": True},
                )
            ],
            9: [
                bed.rank(
                    PEER | {"seconds": 0, "delay": 2, "burst": 50, "keep": True},
                    PEER | {"size": 100, "pause": 0.2},
                )
            ],
            10: [bed.rank(PEER, maps=(), name=name) for name in ("srun", "ssh", "prterun")] + [bed.rank()],
            101: [bed.rank(PEER, name="srun")],
            11: [bed.rank(PEER, maps=(*NCCL[:2], *MPI), threads=["gloo_tcp_loop"])],
            12: [bed.rank(maps=NCCL), bed.rank(PEER, maps=())],
            13: [bed.rank(PEER, holds=ports[13])],
            131: [bed.rank(holds=ports[13])],
            18: [bed.rank(PEER | {"size": 8, "pause": 0.001})],
            19: [bed.rank(PEER | {"seconds": 10, "keep": True})],
            20: [bed.rank(holds=ports[20])],
            21: [bed.rank(PEER, holds=ports[21], maps=NCCL)],
            22: [bed.rank(holds=ports[22])],
            23: [bed.rank(maps=NCCL)],
            24: [bed.rank(PEER)],
            242: [bed.rank(PEER)],
            25: [bed.rank({"host": net.N2_FAST, "kind": "sink"})],
            251: [bed.rank({"host": "203.0.113.9", "accept_on": "203.0.113.1"})],
            26: [bed.rank(PEER | {"seconds": 6, "burst": 400})],
            28: [
                bed.rank(
                    holds=ports[28],
                    environment=TWO_NODES | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"},
                )
            ],
        }
        for number, ranks in jobs.items():
            tree.slurm_job(number, *(rank.pid for rank in ranks))
        pod = bed.rank({"host": "203.0.113.3", "kind": "sink"}, environment={})
        tree.cgroup(f"kubepods/pod{POD}/container", pod.pid)
        step_daemon = bed.rank(PEER, maps=())
        tree.cgroup(f"{SLURM_SCOPE}/job_10/step_0/slurm", step_daemon.pid)
        wait_for(lambda: len(bed.scrape().find("ib_job_info")) == len(jobs) + 1, every=0.5)
        for rank in (outside, pod, step_daemon, *(rank for ranks in jobs.values() for rank in ranks)):
            rank.go()
        bed.jobs = jobs
        # Long enough for any of them to have been misjudged.
        bed.verdict_becomes(61, "tcp_fallback")
        time.sleep(5)
        yield bed


SITUATIONS = {
    "1 storage over TCP belongs to no job": (1, "idle"),
    "2 a FUSE client inside the job": (2, "idle"),
    "3 downloads, uploads and services, on the fabric's subnet too": (3, "idle"),
    "4 TCP beside port bytes that may be storage, with no netlink to tell": (4, "unknown"),
    "5 TCP over IPoIB": (5, "tcp_fallback"),
    "6 RDMA on a RoCE port that also carries TCP": (6, "rdma"),
    "6 TCP on that RoCE port": (61, "tcp_fallback"),
    "7 a single-node job": (7, "local_only"),
    "8 TCP to itself": (8, "idle"),
    "9 bootstrap and heartbeats": (9, "idle"),
    "10 launchers": (10, "idle"),
    "10 a rank that calls itself a launcher": (101, "tcp_fallback"),
    "11 Gloo, with NCCL and MPI merely loaded": (11, "tcp_by_design"),
    "12 bulk TCP from a process that is no rank": (12, "tcp_by_design"),
    "13 the same on a shared port": (13, "unknown"),
    "13 its neighbour": (131, "rdma"),
    "15 a pod whose peers the site names": (POD, "tcp_fallback"),
    "18 latency-bound": (18, "tcp_fallback"),
    "20 no listed queue pairs": (20, "rdma"),
    "21 a device that is open but unused": (21, "tcp_fallback"),
    "22 counters that cannot be read": (22, "unknown"),
    "23 multi-node NVLink": (23, "idle"),
    "24 exempt by ID": (24, "tcp_by_design"),
    "24 exempt by a prolog's marker": (242, "tcp_by_design"),
    "25 a name template": (25, "tcp_fallback"),
    "25 a connection that the rank accepted": (251, "tcp_fallback"),
    "28 settings say TCP, and RDMA runs": (28, "rdma"),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_situation(bed, situation):
    job, verdict = SITUATIONS[situation]
    metrics = bed.verdict_becomes(job, verdict)
    assert verdict == "tcp_fallback" or metrics.labels("ib_job_fallback_cause", "cause", job_id=str(job)) <= {
        "gloo_backend"
    }


def test_the_quiet_situations_really_have_traffic_and_it_is_counted_where_it_belongs(bed):
    assert min(bed.tcp_bytes(job, peer="external") for job in (2, 3, 7)) > MIB
    assert min(bed.tcp_bytes(job, peer="job") for job in (9, 10)) > MIB
    assert [bed.tcp_bytes(job, peer="job") for job in (1, 2, 3, 7)] == [0] * 4
    assert bed.tcp_bytes(8) == bed.tcp_bytes(1) == 0


def test_13_shared_bytes_are_copied_to_nobody(bed):
    metrics = bed.scrape()
    assert metrics.value("ib_unattributed_transmitted_bytes_total", device="mlx4_13", reason="shared") > 0
    assert metrics.total("ib_job_rdma_transmitted_bytes_total", device="mlx4_13") < 0.1 * metrics.total(
        "ib_unattributed_transmitted_bytes_total", device="mlx4_13"
    )


def test_19_a_verdict_holds_through_a_quiet_phase(bed):
    bed.jobs[19][0].counted()
    wait_for(lambda: (bed.scrape().value("ib_job_quiet_seconds", job_id="19") or 0) >= 4, every=0.5)
    assert bed.scrape().verdict(19) == "tcp_fallback"


def test_26_a_sockets_last_bytes_are_kept(bed):
    counted = bed.jobs[26][0].counted()
    wait_for(lambda: abs(bed.tcp_bytes(26, peer="job") - counted["sent"]) <= 2, every=0.5)


def test_11_real_dask_is_tcp_by_design(bed):
    dask = (
        sys.executable,
        "-m",
        "distributed.cli.dask_worker",
        f"tcp://{net.N2}:8786",
        "--nthreads=1",
        "--no-nanny",
        "--no-dashboard",
    )
    quiet = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "env": {"PATH": net.SEARCH_PATH, **TWO_NODES},
    }
    bed.start(
        [
            *bed.far,
            sys.executable,
            "-m",
            "distributed.cli.dask_scheduler",
            "--host",
            net.N2,
            "--no-dashboard",
        ],
        **quiet,
    )
    bed.start([*bed.far, *dask, "--name=far", "--host", net.N2], **quiet)
    worker = bed.start([*bed.inside, *dask, "--name=near", "--host", "192.0.2.1"], **quiet)
    work = f"""if True:
        import os, distributed
        client = distributed.Client("tcp://{net.N2}:8786", timeout=120)
        for _ in range(2000):
            block = client.submit(os.urandom, 1 << 20, workers="far", pure=False)
            client.submit(len, block, workers="near").result()
    """
    driver = bed.start([*bed.far, sys.executable, "-c", work], **quiet)
    bed.tree.slurm_job(111, worker.pid)
    assert not bed.verdict_becomes(111, "tcp_by_design").find("ib_job_fallback_cause", job_id="111")
    driver.kill()


def in_own_network(bed):
    """A rank in the far side's namespace, which talks to this side as if that were another node."""
    environment = {"SLURM_JOB_NODELIST": "n[1-2]"}
    return bed.job(14, {"host": "192.0.2.1"}, environment=environment, prefix=bed.far[len(bed.inside) :])


def test_14_a_job_in_its_own_network_namespace(bed):
    in_own_network(bed)
    bed.verdict_becomes(14, "tcp_fallback")


@pytest.mark.parametrize(
    ("dropped", "reason"), [("-sys_admin", "network_namespace"), ("-all", "no_permission")], ids=["14", "27"]
)
def test_14_and_27_without_privilege_the_verdict_is_unknown(tmp_path, dropped, reason):
    with Bed(tmp_path) as bed:
        bed.tree.device()
        bed.start_daemon(prefix=("setpriv", f"--bounding-set={dropped}"))
        # A process that has more capabilities than its reader is closed to it, like another user's.
        prefix = (*bed.far[len(bed.inside) :], "setpriv", "--bounding-set=-sys_admin")
        bed.job(14, {"host": "192.0.2.1"}, prefix=prefix)
        wait_for(lambda: bed.scrape().labels("ib_job_unknown_reason", "reason") == {reason}, every=0.3)
        assert bed.scrape().verdict(14) == "unknown"


def test_24_a_node_with_no_adapter_differs_from_one_that_lost_it(tmp_path):
    with Bed(tmp_path) as bed:
        bed.start_daemon()
        bed.job(1, PEER)
        bed.verdict_becomes(1, "tcp_by_design")
        bed.tree.device()
        wait_for(lambda: bed.scrape().value("ib_devices"), every=0.3)
        bed.tree.remove_device("mlx5_0")
        wait_for(lambda: bed.scrape().value("ib_device_lost") == 1, every=0.3)
        # A cause goes by the ports as they were when the ranks chose, so this takes a new job.
        bed.job(2, PEER)
        metrics = bed.verdict_becomes(2, "tcp_fallback")
        assert metrics.labels("ib_job_main_cause", "cause", job_id="2") == {"no_active_port"}
