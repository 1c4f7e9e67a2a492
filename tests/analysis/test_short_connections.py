"""Connections that close between two readings: a job gets its own bytes, and nobody else's."""

import ipaddress
import itertools
import json
import os
import socket
import subprocess
import sys
from functools import partial

import pytest

from ibexporter import config
from ibexporter.analysis.tcp.connections import TcpAccount, TcpLedger
from ibexporter.analysis.tcp.peers import PeerContext, Site
from ibexporter.analysis.tcp.short_connections import ShortConnections
from ibexporter.kernel.network import Network, open_sockets
from ibexporter.model.hostlist import HostList
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.profile import Role
from tests.support import testbed as net
from tests.support.rank import SERVER_PORTS
from tests.support.waiting import wait_for

HERE, PEER, STORAGE = (ipaddress.ip_address(each).packed for each in ("192.0.2.1", net.N2, net.STORAGE))
NAMES = {HERE: "n1", PEER: "n2", STORAGE: "storage"}
OUTSIDER = 99


class Namespace:
    """Read every five seconds. A job is its cgroup's number, and a connection sends 1000 bytes."""

    def __init__(self, is_hosts=True):
        self.ledger, self.short = TcpLedger(), ShortConnections(is_hosts)
        self.jobs, self.by_inode, self.listeners = {}, {}, []
        self.now, self.cookies = 0, itertools.count(1)

    def start(self, *node_lists):
        for nodes in node_lists:
            job = self.jobs[max(self.jobs, default=0) + 1] = TcpAccount(predates=False)
            job.peers.set_hosts(HostList((nodes,)))
        self.read()
        return self

    def socket(self, cgroup, remote=PEER, port=40001, local_port=50000, listening=False):
        cookie = next(self.cookies)
        return Socket(cookie, cookie, 0, cgroup, listening, HERE, local_port, remote, port, 1000, 0, 1)

    def lookup(self, found):
        return self.by_inode.get(found.inode) or self.jobs.get(found.cgroup), Role.RANK

    def read(self, dumped=(), closed=()):
        self.now += 5
        ports = frozenset(listener.local_port for listener in self.listeners)
        reading = NetworkReading(self.now, {}, list(dumped), ports, list(closed), listeners=self.listeners)
        around = PeerContext(self.now, Site(config.Peers()), NAMES, {}, {}, ports, {})
        unowned = self.ledger.update(reading, self.lookup, around)
        self.short.update(
            reading, unowned, self.ledger.connections, set(self.jobs.values()), self.lookup, around
        )

    def connect(self, seen_of=(), unseen=0, **ends):
        """A short connection of each of these cgroups that a dump sees, and some that none does."""
        seen = [self.socket(cgroup, **ends) for cgroup in seen_of]
        self.read(seen, [closed(self.socket(0, **ends)) for _ in range(unseen)])
        self.read(closed=map(closed, seen))

    def counts(self):
        return [(job.peer_bytes + job.external_bytes) // 1000 for job in self.jobs.values()]


def closed(last):
    ends = last.local, last.local_port, last.remote, last.remote_port
    return Socket(last.cookie, 0, 0, 0, False, *ends, last.sent, last.received, last.segments)


@pytest.mark.parametrize(
    ("node_lists", "seen_of", "remote", "counts"),
    [
        (["n[1-2]"], [1, 1], PEER, [12]),
        (["n[1-2]"], [1, 1], STORAGE, [12]),
        (["n[1-2]"], [1], PEER, [1]),
        (["n[1-2]"], [1, 1, OUTSIDER], PEER, [2]),
        (["n[1-2]", "n[1,3]"], [1, 1], PEER, [12, 0]),
        (["n[1-2]", "n[1,3]"], [1, 1, 2], PEER, [2, 1]),
        (["n[1-2]", "n[1-2]"], [1, 1], PEER, [2, 0]),
        (["n[1-2]", "n[1,3]"], [1, 1], STORAGE, [2, 0]),
    ],
)
def test_unseen_connections_go_to_the_only_job_that_can_have_made_them(node_lists, seen_of, remote, counts):
    space = Namespace().start(*node_lists)
    space.connect(unseen=4, remote=remote)
    space.connect(seen_of, unseen=6, remote=remote)
    assert space.counts() == counts


def test_inferred_bytes_stay_out_of_the_verdict():
    space = Namespace().start("n[1-2]")
    space.connect([1, 1], unseen=10)
    assert (space.jobs[1].peer_bytes, space.jobs[1].take_recent(Role.RANK).bytes) == (12_000, 2000)


def test_lasting_connections_do_not_claim_short_ones():
    space = Namespace().start("n[1-2]")
    lasting = [space.socket(1), space.socket(1)]
    for _ in range(3):
        space.read(lasting, [closed(space.socket(0))])
    space.read(closed=map(closed, lasting))
    assert space.counts() == [2]


def test_a_job_does_not_get_the_bytes_of_the_one_before():
    space = Namespace().start("n[1-2]")
    space.connect(unseen=10)
    space.start("n[1-2]")
    del space.jobs[1]
    space.connect([2, 2])
    assert space.counts() == [2]


@pytest.mark.parametrize(("owners", "counts"), [([2], [0, 10]), ([OUTSIDER], [0, 0]), ([1, 2], [0, 0])])
def test_accepted_connections_go_to_the_listeners_job(owners, counts):
    space = Namespace().start("n[1-2]", "n[1-2]")
    space.listeners = [space.socket(owner, listening=True) for owner in owners]
    space.connect(unseen=10)
    assert space.counts() == counts


@pytest.mark.parametrize(("listener", "counts"), [(1, [10]), (OUTSIDER, [0])])
def test_a_pods_namespace_is_its_own(listener, counts):
    space = Namespace(is_hosts=False).start("")
    space.listeners = [space.socket(listener, local_port=22, listening=True)]
    space.connect(unseen=10)
    assert space.counts() == counts


def test_a_close_event_that_comes_long_after_the_last_dump_counts_nothing_again():
    space = Namespace(is_hosts=False).start("")
    space.read([shut_down := space.socket(1)])
    for _ in range(20):
        space.read()
    space.read(closed=[closed(shut_down)])
    assert space.counts() == [1]


def test_an_owner_that_is_read_late_gets_nothing_twice():
    space = Namespace(is_hosts=False).start("")
    space.read([late := space.socket(0)], [closed(late)])
    space.by_inode[late.inode] = space.jobs[1]
    space.read()
    assert space.counts() == [1]


def exchange_and_count():
    """Runs in the bed. A job connects to its peer, and a dump sees one connection in five."""
    network, space = Network(open_sockets()), Namespace().start("n[1-2]")
    job, truth = space.jobs.pop(1), 0  # Its number must not pass for a real cgroup's.

    def read():
        space.now += 5
        reading = network.read(space.now, refresh_addresses=False)
        around = PeerContext(space.now, Site(config.Peers()), NAMES, reading.addresses, {}, (), {})
        unowned = space.ledger.update(reading, space.lookup, around)
        space.short.update(reading, unowned, space.ledger.connections, {job}, space.lookup, around)

    connect = partial(socket.create_connection, (net.N2, SERVER_PORTS["echo"]))
    read()
    for number in range(50):
        with connect() as connection:
            space.by_inode[os.fstat(connection.fileno()).st_ino] = job
            connection.sendall(bytes(10_000))
            truth += 10_000 + len(connection.recv(10_000, socket.MSG_WAITALL))
            if number % 5 == 0:
                read()
        # Another process's downloads are never seen open.
        with socket.create_connection((net.STORAGE, SERVER_PORTS["download"])) as connection:
            connection.sendall(b"x")
            connection.recv(1 << 16, socket.MSG_WAITALL)
    for _ in sys.stdin:
        space.now -= 5  # The kernel sends close events in its own time, so the clock waits.
        read()
        print(json.dumps([truth, job.peer_bytes, job.external_bytes]), flush=True)


def test_real_short_connections_are_counted_in_full(tmp_path):
    with net.Bed(tmp_path) as bed:
        code = "from tests.analysis.test_short_connections import *; exchange_and_count()"
        child = bed.start(
            [*bed.inside, sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

        def is_counted():
            print(file=child.stdin, flush=True)
            truth, peer_bytes, external_bytes = json.loads(child.stdout.readline())
            assert external_bytes == 0
            return 0 <= peer_bytes - truth <= 50 * 3  # A SYN and two FINs count as a byte each.

        wait_for(is_counted)
