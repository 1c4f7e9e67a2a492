"""`report`, `jobs` and the dashboards' queries, on a made-up day of 2,000 nodes in real Prometheus."""

import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from ibexporter.cluster import archive, whole_job
from ibexporter.cluster.archive import FALLBACK, INFO, RUNS, SECONDS, SENT, SUMS, TCP_SENT
from tests.benchmarks.harness import row
from tests.benchmarks.scale import time_queries
from tests.support import daemon, history
from tests.support.monitoring import Prometheus
from tests.support.processes import Processes

DAY, BLOCK, STEP, KEPT = 86_400, 7200, 15, 300
SUMMARY = "life:ib_job:summary"
COMMANDS = (
    "report 1",
    "report 1 --json",
    "report 2",
    "report 5000",
    "jobs",
    "jobs --sort tcp",
    "jobs --node n1500",
    "jobs --group-by cause",
    "jobs --group-by user",
    "jobs --csv",
)


class Series(NamedTuple):
    name: str
    start: int
    end: int
    pace: float = 0  # a second
    first: float = 0


def series(name, start, end, pace=0, first=0, /, **labels):
    return Series(history.series(name, cluster="a", **labels), start, end, pace, first)


def job(job_id, nodes, rails, start, end, cause=""):
    """What the rules keep of it. `report` reads only the end of a wide job's own runs, so only that is written."""
    verdict, rate = ("tcp_fallback", 0) if cause else ("rdma", 1e6 * (1 + job_id % 997))
    life, user, count = {"job_id": job_id, "life": start}, f"user{job_id % 200}", len(nodes)
    yield series(INFO, start, end + KEPT, 1, start, **life, user=user, partition="gpu")
    totals = [(count, {"measure": SECONDS, "verdict": verdict}), (1e3 * count, {"measure": TCP_SENT})]
    totals.append(
        (count, {"measure": FALLBACK, "cause": cause}) if cause else (rate * count * rails, {"measure": SENT})
    )
    yield from (series(SUMS, start, end + KEPT, pace, **life, **labels) for pace, labels in totals)
    summary = {"start": start, "nodes": count, "verdict": 1 if cause else 3}
    summary |= {} if cause else {"received": rate * count, "mean_use": rate / 5e10, "peak_use": rate / 2.5e10}
    for measure, value in summary.items():
        yield series(SUMMARY, start, end + KEPT, 0, value, **life, measure=measure)
    yield series(SUMMARY, start, end, 1, start, **life, measure="end")
    yield series(SUMMARY, start, end, 0, 1, **life, measure="running")
    yield series(SUMMARY, end, end + KEPT, 0, 0, **life, measure="running")
    yield series("job_id:ib_nodes:count", start, end, 0, count, job_id=job_id, verdict=verdict)
    yield series("job_id:ib_job_info:one", start, end, 0, 1, job_id=job_id, user=user)
    yield series(
        "job_id:ib_rdma_bytes:rate2m", start, end, 0, rate * count, job_id=job_id, attribution="exclusive"
    )
    if cause:
        yield series(
            "job_id:ib_fallback_nodes:count", start, end, 0, count, job_id=job_id, cause=cause, user=user
        )

    since, is_wide = max(start, end - KEPT) if count > 4 else start, count > 4
    for node in nodes:
        run = life | {"instance": f"n{node}", "run": start}
        paces = [(1, {"measure": SECONDS, "verdict": verdict})]
        paces += [(1, {"measure": FALLBACK, "cause": cause})] * bool(cause)
        for rail in range(rails * (not cause)):
            port = {"device": f"mlx5_{rail}", "port": 1}
            paces += [
                (rate, {"measure": name, **port})
                for name in (whole_job.AMOUNTS if is_wide else (SENT, archive.RECEIVED))
            ]
            for name, value in ((whole_job.PEAK, 2 * rate), (whole_job.LINK_RATE, 5e10)) * is_wide:
                yield series(RUNS, since, end + KEPT, 0, value, **run, measure=name, **port)
        for pace, labels in paces:
            yield series(RUNS, since, end + KEPT, pace, pace * (since - start), **run, **labels)


def everything(end):
    start, chance = end - DAY, random.Random(0)
    yield series(archive.HEARTBEAT, start, end, 1, start)
    yield series("cause:ib_fallback_nodes:count", start, end, 0, 40, cause="ucx_forced_tcp")
    yield series("cluster:ib_job_nodes:count", start, end, 0, 2000, verdict="rdma")
    yield from job(1, range(1000), 8, start, end)
    yield from job(2, range(1000, 2000), 1, start, end)
    for number in range(10_000):
        began, first = start + number // 250 * (DAY // 40), 1000 + number % 250 * 4
        cause = "ucx_forced_tcp" * (chance.random() < 0.05)
        yield from job(3 + number, range(first, first + 4), 1, began, began + 1800, cause)
    # What the dashboards read of one rail of the first job, as it is scraped.
    for node in range(1000):
        place, port = {"instance": f"n{node}"}, {"device": "mlx5_0", "port": 1}
        yield series("ib_devices", end - BLOCK, end, 0, 8, **place)
        yield series("ib_port_info", end - BLOCK, end, 0, 1, **place, **port)
        yield series("ib_job_info", end - BLOCK, end, 0, 1, **place, job_id=1)
        yield series("ib_job_record_info", end - BLOCK, end, 0, 1, **place, job_id=1)
        yield series("ib_rate_bytes_per_second", end - BLOCK, end, 0, 5e10, **place, **port)
        yield series("ib_job_link_rate_bytes_per_second", start, end, 0, 5e10, **place, **port, job_id=1)
        yield series("ib_job_rdma_transmitted_bytes_total", start, end, 2e6, **place, **port, job_id=1)


def write_block(directory, end, block):
    lines = (
        f"{name} {first + pace * (at - start):.0f} {at}\n"
        for name, start, stop, pace, first in everything(end)
        for at in range(max(start, block), min(stop, end, block + BLOCK), STEP)
    )
    history.backfill(directory, lines)


def day(directory):
    end = int(time.time()) // STEP * STEP
    blocks = range((end - DAY) // BLOCK * BLOCK, end, BLOCK)
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(write_block, [directory] * len(blocks), [end] * len(blocks), blocks))
    with Processes() as processes:
        # Compaction would compete with the queries.
        prometheus = Prometheus(
            processes, directory, [], rules=(), flags=["--storage.tsdb.max-block-duration=2h"]
        )
        time_commands(prometheus)
        for hours in (1, 24):
            print(f"over {hours} h")
            time_queries(prometheus, "1", hours * 3600, end)


def time_commands(prometheus):
    for command in COMMANDS:
        timings = []
        for _ in range(3):
            began = time.perf_counter()
            result = daemon.run(*command.split(), "--prometheus.url", prometheus.address)
            timings.append(time.perf_counter() - began)
            assert result.returncode in (0, 1) and result.stdout, result.stderr
        row(command, f"{statistics.median(timings):.2f} s")
