"""The command line as an ordinary user, and the units and scripts as an operator installs them."""

import json
import re

import pytest

from tests.lab.jobs import UNLIMITED, VERBS, run_reports
from tests.support.waiting import wait_for

EXCHANGE = "python3 /lab/exchange.py --seconds 8"


@pytest.mark.parametrize(
    ("setup", "verdict"), [(f"{UNLIMITED}; {VERBS}", "rdma"), ("true", "tcp_fallback")], ids=["rdma", "tcp"]
)
def test_run_under_srun_gives_one_report_for_each_node(lab, setup, verdict):
    result, reports = run_reports(lab, f"{setup}; srun -N2 -n2 {{run}} --fail-on-fallback -- {EXCHANGE}")
    assert sorted((report["node"], report["verdict"]) for report in reports) == [
        ("n1", verdict),
        ("n2", verdict),
    ]
    assert result.returncode == (verdict != "rdma")


@pytest.mark.parametrize(
    "command",
    ["{run} -- mpirun --oversubscribe -n 2", "srun -N1 -n2 {run} --"],
    ids=["mpirun", "srun"],
)
def test_run_sees_shared_memory(lab, command):
    _, (report,) = run_reports(lab, f"{command} {EXCHANGE} --pause 0.01")
    assert (report["verdict"], report["ranks"], report["ranks_on_shared_memory"]) == ("local_only", 2, 2)


def test_doctor_passes_a_ready_node_and_fails_a_bare_container(lab, figure):
    ready = lab.n2.attempt(f"{UNLIMITED}; ibexporter doctor", "user1")
    figure(f"\n{ready.stdout}")
    assert ready.returncode == 0
    bare = "mount -t tmpfs none /dev/infiniband; mount -t tmpfs none /usr/lib/x86_64-linux-gnu/libibverbs"
    checks = json.loads(
        lab.n2.attempt(f"{UNLIMITED}; unshare -m sh -c '{bare}; ibexporter doctor --json'").stdout
    )["checks"]
    assert {check["topic"] for check in checks if check["status"] == "fail"} == {"devices", "providers"}


@pytest.mark.parametrize(("unit", "limit"), [("ibexporter", 2.0), ("ibexporter-inspector", 3.0)])
def test_the_packaged_units_are_hardened(lab, figure, unit, limit):
    score = float(
        re.search(r"exposure level for \S+ (\d+\.\d)", lab.n2.run(f"systemd-analyze security {unit}"))[1]
    )
    figure(f"systemd-analyze security: {score}")
    assert score <= limit
    status = lab.n2.run(f"cat /proc/$(systemctl show -P MainPID {unit})/status")
    assert not re.search(r"Uid:\t0\t", status)
    assert int(re.search(r"CapEff:\t(\w+)", status)[1], 16) == (
        0 if unit == "ibexporter" else 1 << 2 | 1 << 19
    )
    assert lab.n2.run(f"systemctl show -P NRestarts {unit}") == "0\n"


@pytest.mark.parametrize("helper", ["inspector", "umad"])
def test_a_user_cannot_reach_a_helper(lab, helper):
    result = lab.n2.attempt(
        f"python3 -c \"import socket; socket.socket(1).connect('/run/ibexporter-{helper}.sock')\"", "user1"
    )
    assert "Permission denied" in result.stderr


@pytest.mark.exhaustive
def test_a_job_in_its_own_network_namespace_needs_the_drop_in(lab, jobs):
    """Its namespace has no way out, so all that there is to see is whether its sockets can be read."""
    program = "import socket, time; kept = socket.socket(); time.sleep(200)"
    job = jobs.submit(f"unshare -Un python3 -c '{program}'")
    wait_for(
        lambda: (
            lab.n2.scrape().labels("ib_job_unknown_reason", "reason", job_id=job.id) == {"network_namespace"}
        ),
        every=1,
    )
    directory = "/etc/systemd/system/ibexporter-inspector.service.d"
    restart = "systemctl daemon-reload && systemctl restart ibexporter"
    jobs.callback(lab.n2.run, f"rm -r {directory} && {restart}")
    lab.n2.run(f"install -D -t {directory} -m 644 /usr/share/ibexporter/network-namespaces.conf && {restart}")
    wait_for(
        lambda: (
            (m := lab.n2.scrape()).verdict(job.id) == "idle"
            and m.value("ibexporter_sample_timestamp_seconds") > m.value("process_start_time_seconds") + 8
        ),
        every=1,
    )
