"""The port readers against the kernel's own tools."""

import json
import re
import time

from tests.lab.jobs import UNLIMITED
from tests.support.waiting import wait_for

READERS = """/opt/ibexporter/bin/python - <<'EOF'
import json
from ibexporter.kernel import ethtool, rdma_netlink
print(json.dumps([rdma_netlink.RdmaNetlink("rxe0").statistics(1), ethtool.read_statistics("eth1")]))
EOF
"""
TOOLS = "rdma statistic show link rxe0/1; ethtool -S eth1"


def load(lab, jobs, seconds):
    start = lab.share / f"start-{time.monotonic_ns()}"
    job = jobs.submit(
        f"sh /lab/perftest.sh write 18600 65536 {100 * seconds} 100 /lab/{start.name}", UNLIMITED
    )
    job.wait_for("ready", 2)
    time.sleep(3)
    start.touch()
    return job


def test_netlink_equals_rdma_statistic_and_the_ioctl_equals_ethtool(lab, jobs):
    load(lab, jobs, seconds=1).wait()

    def while_nothing_moves():
        before, ours, after = lab.n1.run(f"{TOOLS}; echo =; {READERS}echo =; {TOOLS}").split("=\n")
        return before == after and (before, json.loads(ours))

    theirs, (statistics, interface) = wait_for(while_nothing_moves, seconds=120)
    rdma = theirs.partition("NIC statistics")[0].split()[2:]
    assert statistics == dict(zip(rdma[::2], map(int, rdma[1::2]), strict=True))
    assert statistics["sent_bytes"] > 6e6
    assert interface == [
        [name, int(value)] for name, value in re.findall(r"^ +(\S+): (\d+)$", theirs, re.MULTILINE)
    ]
    assert max(value for _, value in interface) > 100

    def exported():
        return {s.labels["counter"]: s.value for s in lab.n1.scrape().find("ib_port_hw_total")}

    wait_for(
        lambda: (
            exported() == {name: value for name, value in statistics.items() if name != "duplicate_request"}
        ),
        every=1,
    )


def test_an_adapter_that_goes_and_comes_under_load_is_followed_without_a_leak(lab, jobs, figure):
    node = lab.n1

    def descriptors():
        listing = node.run("readlink /proc/$(systemctl show -P MainPID ibexporter)/fd/*; true").split()
        return sum(target.startswith("/sys/") for target in listing), len(listing)

    def shown():
        """A sample taken while the adapter is being deleted has neither."""
        metrics = node.scrape()
        return bool(metrics.find("ib_port_data_transmitted_bytes_total")), metrics.value(
            "ib_device_lost"
        ) == 1

    def follow(command, present):
        node.run(command)
        began = time.monotonic()
        wait_for(lambda: shown() == (present, not present), every=0.05)
        return time.monotonic() - began

    time.sleep(6)  # until the daemon has stopped watching the last test's sockets
    before = descriptors()
    job = load(lab, jobs, seconds=60)
    job.verdict_becomes("rdma")
    jobs.callback(node.run, "rdma link show rxe0/1 || rdma link add rxe0 type rxe netdev eth1")
    delays = []
    for _ in range(3):
        delays.append(follow("rdma link delete rxe0", present=False))
        delays.append(follow("rdma link add rxe0 type rxe netdev eth1", present=True))
    figure(f"followed within {max(delays):.1f} s")
    jobs.cancel_all()
    wait_for(lambda: (now := descriptors())[0] == before[0] and now[1] <= before[1], every=1)
    assert not node.scrape().find("ib_device_lost")


ASK_HELPER = """setpriv --reuid ibexporter --regid ibexporter --clear-groups python3 -c '
import json, socket
connection = socket.socket(socket.AF_UNIX)
connection.connect("/run/ibexporter-umad.sock")
connection.sendall(json.dumps({"device": "rxe0", "port": 1, "with_tables": True}).encode())
connection.shutdown(socket.SHUT_WR)
print(connection.makefile().read())'
"""


def test_the_packaged_helper_opens_the_umad_device_and_the_daemon_cannot(lab, figure):
    """Soft-RoCE has a real umad device but no lanes, so the test asks in the daemon's place."""
    node = lab.n2

    def status():
        return json.loads(node.run(ASK_HELPER))["status"]

    node.run("systemctl stop ibexporter-umad.service; modprobe -r ib_umad")
    assert status() == "no_umad_module"
    node.run("modprobe ib_umad; udevadm settle")
    assert node.run("stat -c %U:%a /dev/infiniband/umad0") == "root:600\n"
    assert status() == "unanswered"
    node.run("chown nobody /dev/infiniband/umad0")
    assert status() == "no_permission"
    node.run("chown root /dev/infiniband/umad0")

    as_daemon = "setpriv --reuid ibexporter --regid ibexporter --init-groups cat /dev/infiniband/umad0"
    assert "Permission denied" in node.attempt(as_daemon).stderr
    assert (
        "No such file"
        in node.attempt(f"nsenter -m -t $(systemctl show -P MainPID ibexporter) {as_daemon}").stderr
    )
    report = node.run("systemd-analyze security ibexporter-umad")
    score = float(re.search(r"exposure level for \S+ (\d+\.\d)", report)[1])
    figure(f"systemd-analyze security: {score}")
    assert score <= 3.0
    assert "CapEff:\t0000000000000000" in node.run(
        "cat /proc/$(systemctl show -P MainPID ibexporter-umad)/status"
    )
    node.run("modprobe -r ib_umad")  # it keeps nothing open
