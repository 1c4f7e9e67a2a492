"""TCP bytes against what real processes counted."""

import ipaddress
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter import config
from ibexporter.analysis.tcp.connections import TcpAccount, TcpLedger
from ibexporter.analysis.tcp.peers import PeerContext, Site
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.profile import Role
from tests.support import testbed as net
from tests.support.daemon import COMMAND
from tests.support.testbed import Bed
from tests.support.waiting import wait_for

FLOWS = {
    "ipv4": ({"host": net.N2}, "job", "eth0"),
    "ipv6": ({"host": net.N2_V6}, "job", "eth0"),
    "ipv4 on an ipv6 socket": ({"host": net.N2, "mapped": True}, "job", "eth0"),
    "an address that no name leads to": ({"host": net.N2_FABRIC}, "job", "ib0"),
    "shared with a child": ({"host": net.N2, "fork": True}, "job", "eth0"),
    "closed abortively": ({"host": net.N2, "abort": True}, "job", "eth0"),
    "a download": ({"host": net.STORAGE, "kind": "download"}, "external", "eth0"),
}


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("bed")) as bed:
        bed.tree.device(netdev="ib0")
        bed.start([*bed.inside, *COMMAND, "inspector", "--path.inspector", "/run/inspector.sock"])
        bed.start_daemon("--path.inspector", "/run/inspector.sock")
        bed.ranks = [bed.rank(flow | {"seconds": 6, "burst": 100}) for flow, *_ in FLOWS.values()]
        for job, rank in enumerate(bed.ranks):
            bed.tree.slurm_job(job, rank.pid)
        wait_for(lambda: len(bed.scrape().find("ib_job_nodes")) == len(FLOWS), every=0.3)
        for rank in bed.ranks:
            rank.go()
        yield bed


@pytest.mark.parametrize("job", range(len(FLOWS)), ids=FLOWS)
def test_bytes_equal_the_applications(bed, job):
    _, peer, interface = list(FLOWS.values())[job]
    counted = bed.ranks[job].counted()
    for direction, truth in (("transmitted", counted["sent"]), ("received", counted["received"])):
        # SYN and FIN count as a byte each.
        wait_for(lambda d=direction, truth=truth: 0 <= bed.tcp_bytes(job, d) - truth <= 2, every=0.3)
    assert [s.labels for s in bed.scrape().find("ib_job_tcp_received_bytes_total", job_id=str(job))] == [
        {"job_id": str(job), "peer": peer, "interface": interface}
    ]


def test_the_inspector_opens_a_jobs_own_network_namespace(bed):
    bed.job(50, {"host": "192.0.2.1"}, prefix=bed.far[len(bed.inside) :])
    bed.verdict_becomes(50, "tcp_fallback")


def test_an_ended_job_leaves_one_log_line_and_no_verdict(bed):
    rank = bed.job(60, {"host": net.N2, "seconds": 7})
    sent = rank.counted()["sent"]
    bed.verdict_becomes(60, "tcp_fallback")
    bed.tree.end_slurm_job(60)
    wait_for(lambda: '"job_id": "60"' in bed.daemon.log)
    (line,) = [line for line in bed.daemon.log.splitlines() if '"job_id": "60"' in line]
    assert '"verdict": "tcp_fallback"' in line
    assert f'"tcp_job_transmitted_bytes": {sent + 2}' in line
    metrics = bed.scrape()
    assert (metrics.verdict(60), metrics.find("ib_job_fallback_cause", job_id="60")) == (None, [])
    assert bed.tcp_bytes(60) == sent + 2


def test_after_kill_9_nothing_is_counted_twice(tmp_path):
    with Bed(tmp_path) as bed:
        port = bed.tree.device()
        bed.start_daemon()
        rank = bed.job(1, {"host": net.N2, "seconds": 2, "keep": True}, holds=port)
        sent = rank.counted()["sent"]
        port.move(40_000)
        wait_for(lambda: bed.tcp_bytes(1) == sent + 1, every=0.3)
        os.kill(bed.daemon.process.pid, signal.SIGKILL)
        bed.daemon.process.wait()

        bed.start_daemon()
        port.move(400)
        wait_for(lambda: bed.scrape().total("ib_job_rdma_transmitted_bytes_total") == 400, every=0.3)
        assert bed.tcp_bytes(1) == 0


steps = st.lists(st.tuples(st.integers(0, 10**12), st.booleans()), max_size=20)


@given(st.lists(st.tuples(steps, st.booleans(), st.integers(0, 20)), max_size=5))
def test_missed_dumps_late_owners_and_any_kind_of_close_count_each_byte_once(connections):
    peer = ipaddress.ip_address("192.0.2.2").packed
    around = PeerContext(0, Site(config.Peers(subnets=("192.0.2.0/24",))), {}, {}, {}, (), {})
    ledger, account, truth = TcpLedger(), TcpAccount(predates=False), 0

    def socket(cookie, sent):
        return Socket(cookie, cookie, 0, 0, False, bytes(4), 4000, peer, 4001, sent, 0, 0)

    for now in range(25):
        dumped, closed = [], []
        for cookie, (history, aborts, _) in enumerate(connections):
            sent = 10 + sum(amount for amount, _ in history[:now])
            if now == 1 or (
                1 < now <= len(history) and (history[now - 1][1] or (aborts and now == len(history)))
            ):
                dumped.append(socket(cookie, sent))
            if now == max(len(history), 1) + 1:
                closed.append(socket(cookie, 0 if aborts else sent))
                truth += sent

        def lookup(found, now=now):
            return (account, Role.RANK) if now >= connections[found.cookie][2] else (None, None)

        ledger.update(NetworkReading(now + 1, {}, dumped, frozenset(), closed), lookup, around)
    assert sum(sent for sent, _ in account.totals.values()) == truth


@pytest.mark.parametrize("host", ["n02", "N02.example.org", "n02-ib0", "n02-ib.example.org", "ib-n02"])
def test_usual_names_of_a_nodes_other_addresses(host):
    assert "n02" in Site(config.Peers()).node_names(host)
