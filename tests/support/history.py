"""Writes made-up series straight into Prometheus's storage, for what would take hours to record."""

import os
import subprocess

from ibexporter.cluster.archive import HEARTBEAT, INFO, RUNS, SECONDS, SENT, SUMS
from ibexporter.cluster.prometheus import quote


def series(name, **labels):
    return f"{name}{{{','.join(f'{label}={quote(str(value))}' for label, value in labels.items())}}}"


def backfill(directory, lines):
    """Each series' lines must be in the order of time."""
    directory.mkdir(parents=True, exist_ok=True)
    text = directory / f"series-{os.getpid()}.txt"
    with open(text, "w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--quiet", text, directory / "data"]
    subprocess.run(command, check=True, capture_output=True)
    text.unlink()


def heartbeat(start, end):
    return [f"{series(HEARTBEAT, cluster='a')} {at} {at}\n" for at in range(start, end, 60)]


def steady_job(job_id, start, seconds, rate):
    """As the rules would record ten minutes or more of RDMA on one node."""
    job = {"cluster": "a", "job_id": job_id, "life": start}
    run = job | {"instance": "n1:10415", "run": start}
    rising = {
        series(RUNS, **run, measure=SENT, device="hca0", port=1): rate,
        series(RUNS, **run, measure=SECONDS, verdict="rdma"): 1,
        series(SUMS, **job, measure=SENT): rate,
        series(SUMS, **job, measure=SECONDS, verdict="rdma"): 1,
    }
    for at in range(start, start + seconds + 300, 15):
        yield f"{series(INFO, **job)} {at} {at}\n"
        yield from (f"{name} {pace * min(at - start, seconds)} {at}\n" for name, pace in rising.items())
