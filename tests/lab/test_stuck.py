"""Real jobs that hang on the fabric, and a container that keeps one off it."""

import time

import pytest

from tests.lab.jobs import UNLIMITED, VERBS, run_reports
from tests.support.waiting import wait_for


def finding(job, node, code):
    wait_for(lambda: node.scrape().find("ib_job_finding", job_id=job.id, finding=code), 120, every=1)
    return time.monotonic(), next(found for found in job.report(node)["findings"] if found["code"] == code)


def test_a_link_goes_down_in_the_middle_of_a_job(lab, jobs, figure):
    job = jobs.mpi(f"{UNLIMITED}; {VERBS}")
    job.wait_for("started", 2)
    job.verdict_becomes("rdma")
    time.sleep(10)
    assert not lab.n2.scrape().find("ib_job_finding")
    with lab.n2.link_down():
        began = time.monotonic()
        at, stalled = finding(job, lab.n2, "stalled")
        figure(f"after {at - began:.0f} s:\n{lab.n2.attempt(f'ibexporter job {job.id}').stdout}")
        jobs.cancel_all()
    assert "rxe0/1 went down" in stalled["evidence"]
    assert (stalled["actor"], stalled["inferred"]) == ("operator", False)


@pytest.mark.exhaustive
def test_a_job_that_cannot_connect(lab, jobs, figure):
    job = jobs.mpi(f"{UNLIMITED}; {VERBS}", "--connect /lab/connect")
    began = job.wait_for("initialised", 2)[-1]["at"]
    with lab.n2.link_down():
        (lab.share / "connect").touch()
        at, stuck = finding(job, lab.n2, "never_connected")
        figure(f"after {at - began:.0f} s:\n{lab.n2.attempt(f'ibexporter job {job.id}').stdout}")
        jobs.cancel_all()
    for part in ("protection domain on rxe0", "rxe0/1 went down"):
        assert part in stuck["evidence"]


def test_run_in_a_container_with_its_own_pids_and_no_devices(lab):
    inside = "mount -t tmpfs none /dev/infiniband; {run} -- python3 /lab/exchange.py --seconds 8"
    result, reports = run_reports(lab, f"srun -N2 -n2 unshare -mpf --mount-proc sh -c '{inside}'", "root")
    assert [report["causes"][0]["code"] for report in reports] == ["no_device_in_container"] * 2, (
        result.stderr
    )
