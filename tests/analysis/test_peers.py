"""Which far ends are a job's other nodes."""

import ipaddress
import socket as sockets
import threading

import pytest

from ibexporter import config
from ibexporter.analysis.analyzer import Analyzer
from ibexporter.model.hardware import Device, DeviceReading, Link, PortId, PortInfo, PortReading
from ibexporter.model.networking import Address, NetworkReading, Socket
from ibexporter.model.readings import Readings
from ibexporter.model.workload import Hints, JobReading, Pods, Process, Runtime
from ibexporter.sampler.jobs.names import NameSampler
from ibexporter.sampler.workers import Workers
from tests.support.simulation import GB, MB, STACKS
from tests.support.waiting import wait_for

NETWORKS = {"eth0": ipaddress.ip_network("192.0.2.0/24"), "ib0": ipaddress.ip_network("198.51.100.0/24")}
ADDRESSES = {subnet[1].packed: Address(name, name == "ib0", subnet) for name, subnet in NETWORKS.items()}
LISTENING = 45000
ONE, TWO, UNSTATED = Hints(1, ("n1",)), Hints(2, ("n[1-2]",)), Hints()


class Talk:
    """One NCCL job, whose connections are each an interface, whether it was accepted, and its two rates."""

    def __init__(self, hints, connections, name="", own_name="", pods=None, port=LISTENING):
        self.port = port
        self.analyzer, self.connections, self.now, self.seconds = (
            Analyzer(config.Peers()),
            connections,
            1000,
            0,
        )
        rank = Process(
            5, "app", 1000, network=1, sockets=tuple(range(1, 99)), runtime=Runtime(mapped=STACKS["nccl"])
        )
        self.job = JobReading("A", "slurm", uid=1000, hints=hints, pids=(5,), processes=(rank,), pods=pods)
        self.names = {
            subnet[n].packed: text for subnet in NETWORKS.values() for n, text in ((1, own_name), (2, name))
        }

    def run(self, seconds, is_read=True):
        for _ in range(seconds):
            self.now += 1
            found = [
                Socket(n, n, 0, 0, False, NETWORKS[at][1].packed, self.port + (not accepted), NETWORKS[at][2].packed,
                       41000 + n, int(sent * self.seconds), int(received * self.seconds), 0)
                for n, (at, accepted, sent, received) in enumerate(self.connections, start=1)
            ]  # fmt: skip
            self.seconds += 1
            port = PortReading(
                PortId("hca0", "1"), PortInfo("InfiniBand", netdevs=("ib0",)), Link(4, 5, 50 * GB), (0, 0)
            )
            reading = NetworkReading(self.now, ADDRESSES, found, frozenset([self.port]), [])
            observation = Readings(
                self.now, self.now, [DeviceReading(self.now, Device("hca0"), (port,))], frozenset(["hca0"]), [self.job],
                networks={1: reading} if is_read else {}, own_network=1, names=self.names,
            )  # fmt: skip
            (self.view,) = self.analyzer.update(observation).jobs
        return self

    def sent(self):
        return {row.peer: row.bytes[0] for row in self.view.tcp}


def answering(at, rate=1.6 * MB):
    return [(at, True, rate, rate)]


ONE_WAY_EACH = [("eth0", True, 0, 50 * MB), ("eth0", False, 50 * MB, 0)]
GROUP = Pods(("worker-0",), have_siblings=True, service_ports=frozenset([46000]))
CASES = {
    "a server with no stated size answers a client": (Talk(UNSTATED, answering("eth0")), "idle"),
    "the same on the fabric's subnet": (Talk(UNSTATED, answering("ib0")), "idle"),
    "a one-node server answers a client": (Talk(ONE, answering("ib0")), "local_only"),
    "a client whose name is not in the list": (Talk(TWO, answering("eth0"), "login1", "n1"), "idle"),
    "the same, fast and on the fabric": (Talk(TWO, answering("ib0", GB), "login1-ib"), "idle"),
    "names that the list knows nothing of": (Talk(TWO, answering("ib0"), "ip-2", "ip-1"), "tcp_fallback"),
    "a peer's address with no name": (Talk(TWO, answering("eth0")), "tcp_fallback"),
    "an upload to an address with no name": (Talk(TWO, [("eth0", True, 1000, GB)]), "idle"),
    "pods that each connect to the other": (Talk(UNSTATED, ONE_WAY_EACH), "tcp_fallback"),
    "a claim of one node beside bulk traffic": (Talk(ONE, [("ib0", False, GB, GB)]), "tcp_fallback"),
    "the same over many connections": (Talk(ONE, answering("ib0", 20 * MB) * 50, "n2-ib"), "tcp_fallback"),
    "one node reads its data over the fabric": (Talk(ONE, [("ib0", False, MB, GB)]), "local_only"),
    "a workload's pods": (Talk(UNSTATED, answering("eth0"), pods=GROUP), "tcp_fallback"),
    "the same under Open MPI": (Talk(UNSTATED, answering("eth0"), pods=GROUP, port=1025), "tcp_fallback"),
    "the same one way": (Talk(UNSTATED, ONE_WAY_EACH[1:], pods=GROUP), "tcp_fallback"),
    "a workload's clients": (Talk(UNSTATED, answering("ib0", GB), pods=GROUP, port=7777), "idle"),
    "the same on a declared port": (Talk(UNSTATED, answering("ib0", GB), pods=GROUP, port=46000), "idle"),
    "a lone pod's clients": (Talk(UNSTATED, answering("ib0", GB), pods=Pods()), "idle"),
}


@pytest.mark.parametrize("case", CASES)
def test_peer_or_not(case):
    talk, verdict = CASES[case]
    assert talk.run(30).view.state.verdict == verdict
    assert ("job" in talk.sent()) == (verdict == "tcp_fallback")
    assert sum(talk.sent().values()) == 29 * sum(sent for _, _, sent, _ in talk.connections)


def test_a_name_that_comes_late_still_rules_an_address_out():
    talk = Talk(TWO, answering("ib0"), "login1")
    names, talk.names = talk.names, {}
    assert "job" in talk.run(8).sent()
    talk.names = names
    before = talk.run(1).sent()["job"]
    assert talk.run(10).sent()["job"] == before


@pytest.mark.parametrize("seconds", [11, 100])
def test_a_socket_dump_that_hangs_counts_nothing_twice(seconds):
    talk = Talk(TWO, [("eth0", False, GB, GB)], "n2").run(100)
    assert talk.run(seconds, is_read=False).view.state.verdict == "unknown"
    assert talk.run(2).sent() == {"job": (101 + seconds) * GB}


def test_dead_name_servers_hold_up_no_name_that_is_known(monkeypatch):
    *dead, peer = (NETWORKS["eth0"][n].packed for n in range(2, 23))
    released = threading.Event()

    def getnameinfo(address, flags):
        if sockets.inet_aton(address[0]) == peer:
            return "n2", ""
        released.wait()
        raise sockets.gaierror

    monkeypatch.setattr(sockets, "getnameinfo", getnameinfo)
    names, workers = NameSampler(), Workers()

    def sample():
        names.start(workers, 1000, [*dead, peer])
        workers.wait(0.4)
        return names.names

    try:
        assert wait_for(sample) == {peer: "n2"}
    finally:
        released.set()
        workers.close()
