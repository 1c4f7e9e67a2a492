"""Samples are taken seldom while nothing changes, and nothing is lost by that."""

import math
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibexporter.metrics import store
from ibexporter.metrics.exposition import TEXT
from ibexporter.model.snapshot import Snapshot
from ibexporter.model.usage import Resources
from ibexporter.sampler.jobs.job_list import FEW_PROCESSES
from ibexporter.sampler.ports import device
from ibexporter.sampler.queue_pairs.queries import QueryPolicy
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.node import Node
from tests.support.tree import SLURM_SCOPE, Tree
from tests.support.waiting import wait_for

GB = 10**9
SENT, JOBS = "ib_port_data_transmitted_bytes_total", "ib_job_rdma_transmitted_bytes_total"
PLAIN = store.Variant(TEXT, compressed=False)


def large_job(tree, job_id, port):
    tree.slurm_job(job_id, *(tree.process(100 * job_id + n, holds=[port]) for n in range(FEW_PROCESSES + 1)))


def test_the_pace_follows_what_happens(tree, node):
    port = tree.device()
    tree.cgroup(f"{SLURM_SCOPE}/system")
    node.tick(times=5)
    assert node.pause == 15
    assert not any(node.pass_second() for _ in range(14))
    changes = (
        (lambda: large_job(tree, 1, port), 5),
        (lambda: tree.cgroup(f"{SLURM_SCOPE}/job_1/step_1"), 5),
        (lambda: tree.end_slurm_job(1), 15),
    )
    for change, pause in changes:
        change()
        assert (node.pass_second(), node.pause) == (True, 1)
        node.tick(times=15)
        assert (node.pass_second(), node.pause) == (False, pause)


@pytest.mark.parametrize(
    "start",
    [
        lambda tree: tree.slurm_job(1, tree.process(10)),
        lambda tree: tree.cgroup("cpuset/slurm/uid_1000/job_1/step_0", tree.process(10)),
        lambda tree: tree.process(10, parent=tree.process(9, "slurmstepd", uid=0, title="slurmstepd: [1.0]")),
    ],
    ids=["cgroup v2", "cgroup v1", "no cgroups"],
)
def test_a_nodes_very_first_job_is_news(tree, node, start):
    node.tick(times=5)
    start(tree)
    assert any(node.pass_second() for _ in range(3))
    assert node.tick().labels("ib_job_info", "job_id") == {"1"}


def test_a_new_user_of_a_device_is_news(tree, node):
    class Adapter:
        count = 0

        def resources(self):
            return Resources(self.count, 0, 0)

        def creators(self):
            return SimpleNamespace(contexts=(), domains={}, modules=())

        def kernel_connections(self):
            return []

    large_job(tree, 1, tree.device())
    node.tick()
    adapter = Adapter()
    sampler: device.DeviceSampler = node.sampler._devices._devices["mlx5_0"].sampler
    sampler._policy = QueryPolicy(adapter, int)
    node.tick(times=15)
    assert (node.pause, node.pass_second()) == (5, False)
    adapter.count += 1
    assert node.pass_second()


def test_a_new_job_gets_nothing_of_what_moved_before_it_came(tree, node):
    port = tree.device()
    tree.cgroup(f"{SLURM_SCOPE}/system")
    node.tick(times=5)
    for _ in range(13):
        port.move(GB)
        node.pass_second()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    port.move(4000)
    assert node.pass_second()
    metrics = node.tick()
    assert metrics.value(JOBS) == 4000
    assert metrics.value("ib_unattributed_transmitted_bytes_total", reason="no_job") == 13 * GB


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 50), st.booleans()), min_size=1, max_size=20), st.booleans())
def test_glances_give_the_figures_that_samples_would(tmp_path_factory, seconds, has_job):
    def figures(may_glance):
        node = Node(Tree(tmp_path_factory.mktemp("node")))
        port = node.tree.device()
        if has_job:
            node.tree.slurm_job(1, node.tree.process(10, holds=[port]))
        node.tick(times=2)
        for gigabytes, is_glance in seconds:
            port.move(gigabytes * GB, 4000)
            node.pass_second() if may_glance and is_glance else node.sample()
        samples = node.tick().samples
        node.close()
        return {
            (s.name, *s.labels.values()): s.value for s in samples if "bytes" in s.name or "util" in s.name
        }

    expected, found = figures(may_glance=False), figures(may_glance=True)
    del expected["process_resident_memory_bytes",], found["process_resident_memory_bytes",]
    assert found == expected


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_snapshot_is_wanted_and_encoded_only_just_before_each_scraper_comes(clock):
    served = store.Store(())

    def publish(at):
        clock.seconds = at
        served.publish(Snapshot())
        return bool(served.ready_body(PLAIN)), round(served.needed_at() + store.LEAD_SECONDS, 3)

    assert publish(0) == (False, math.inf)
    for clock.seconds, client in ((1, "a"), (8, "b"), (16, "a"), (23, "b")):
        served.note_scraper(PLAIN, client)
    assert publish(24) == (False, 31)
    assert publish(30.7) == (True, 38)
    assert publish(37.7) == (True, 53)  # the first has not come, and is no longer expected
    assert publish(52.7) == (False, math.inf)
    served.note_viewer()
    assert served.needed_at() == 52.7


def test_an_idle_daemon_samples_seldom_and_a_scrape_that_it_did_not_expect_is_fresh(tree, processes):
    port = tree.device()
    running = Daemon(processes, *daemon.on(tree))
    time.sleep(6)

    def is_fresh():
        port.move(4000)
        time.sleep(store.FRESH_SECONDS + 0.5)
        asked = time.time()
        metrics = running.scrape()
        return (
            metrics.value(SENT) == port.sent
            and metrics.value("ibexporter_sample_timestamp_seconds") > asked - 0.1
        )

    # A machine that is too busy to sample within the daemon's patience gets another try.
    wait_for(lambda: is_fresh() or time.sleep(5))


@pytest.mark.parametrize("wrong", [0, 2**32 - 1, 2**64 - 1, 10**15, "N/A", None])
def test_a_glance_that_reads_wrong_adds_no_byte_and_no_peak(tree, node, wrong):
    port = tree.device()
    port.move(GB)
    node.tick(times=5)
    for second in range(5):
        port.move(GB)
        if second == 2:
            port.counters(port_xmit_data=wrong)
        node.pass_second()
    port.move(GB)
    metrics = node.tick()
    assert metrics.value("ib_unattributed_transmitted_bytes_total") == 6 * GB
    assert metrics.value("ib_port_transmitted_peak_bytes_per_second") == GB


def test_a_reset_between_samples_loses_nothing_that_a_glance_has_seen(tree, node):
    port = tree.device()
    port.move(100 * GB)
    node.tick(times=5)
    for second in range(10):
        if second == 7:
            port.sent = port.received = 0
        port.move(GB)
        node.pass_second()
    node.tick()
    port.move(GB)
    assert node.tick().value("ib_unattributed_transmitted_bytes_total") == 11 * GB


def test_a_devices_users_are_named_again_only_when_jobs_change(tree, node):
    class Adapter:
        domains, asked = {1: 10}, 0

        def resources(self):
            return Resources(0, 1, 1)

        def creators(self):
            self.asked += 1
            return SimpleNamespace(contexts=(), domains=self.domains, modules=())

        def kernel_connections(self):
            return []

    port, adapter = tree.device(), Adapter()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    sampler = node.sampler._devices._devices["mlx5_0"].sampler
    sampler._policy = QueryPolicy(adapter, int)
    node.tick(times=30)
    adapter.asked = 0
    node.tick(times=10)
    assert adapter.asked == 0
    adapter.domains = {2: 20}
    tree.slurm_job(2, tree.process(20, holds=[port]))
    node.tick(times=3)
    assert set(sampler._usage.users) == {20}
