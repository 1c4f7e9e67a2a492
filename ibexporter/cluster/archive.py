"""What the recording rules keep of jobs, and how to find one in it.

A *life* is a job from its start until it has gone from every node, so a reused ID has several. A *run* is one
node's counters for it, from zero: a restart of the daemon begins another.
"""

import math
import re
import time
from collections.abc import Iterable, Sequence
from itertools import cycle

from ibexporter.cluster.prometheus import Client, Query, Row, literal, quote
from ibexporter.errors import NotFound, UsageError
from ibexporter.model.records import Record

# These are the series that deploy/prometheus/recording.yml records.
INFO = "life:ib_job:info"
SUMS = "life:ib_job:sum"
RUNS = "run:ib_job:last"
HEARTBEAT = "cluster:ib_rules:time"
# These are values of their `measure` label, which is a node's metric name without `ib_job_`.
SENT = "rdma_transmitted_bytes_total"
RECEIVED = "rdma_received_bytes_total"
MAYBE_SENT = "rdma_transmitted_possible_bytes_total"
MAYBE_RECEIVED = "rdma_received_possible_bytes_total"
TCP_SENT = "tcp_transmitted_bytes_total"
SECONDS = "transport_seconds_total"
FALLBACK = "fallback_seconds_total"
DESCRIBING = ("array_id", "partition", "user", "account", "name")
# The rules write every series again within this time.
LOOKBACK_SECONDS = 120
LIFE = ("cluster", "job_id", "life")

Labels = tuple[str, ...]


class Identity(Record, frozen=True):
    cluster: str
    job_id: str
    life: str
    recorded_until: float
    array_id: str = ""
    partition: str = ""
    user: str = ""
    account: str = ""
    name: str = ""

    @property
    def start(self) -> float:
        return float(self.life)

    @property
    def selector(self) -> str:
        return f"cluster={quote(self.cluster)}, job_id={quote(self.job_id)}, life={quote(self.life)}"


def measures(*names: str) -> str:
    return f'measure=~"{"|".join(names)}"'


def host(instance: str) -> str:
    return re.sub(r":\d+$", "", instance)


def when(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def identities(rows: Iterable[Row]) -> dict[Labels, Identity]:
    """A job whose labels changed has several series. The latest value of each label counts."""
    found: dict[Labels, dict[str, str]] = {}
    until: dict[Labels, float] = {}
    for row in sorted(rows, key=lambda row: (row.value[1], len(row.metric))):
        key = row["cluster"], row["job_id"], row["life"]
        found.setdefault(key, {}).update({label: row[label] for label in DESCRIBING if row[label]})
        until[key] = row.value[1]
    return {key: Identity(key[0], key[1], key[2], until[key], **labels) for key, labels in found.items()}


def latest(selector: str, by: Labels, start: float, end: float) -> Query:
    """Each series' last value in the period, summed. Replicas that were not merged count once."""
    last = f"last_over_time({selector}[{max(1, math.ceil(end - start))}s])"
    return Query(f"sum by ({', '.join(by)}) (max without (replica, prometheus_replica) ({last}))", end)


def advances(
    client: Client, selectors: Sequence[str], by: Labels, start: float, end: float
) -> dict[Labels, float]:
    """How far counters rose in a period. One that began in it began from zero."""
    spans = ((start, end), (start - LOOKBACK_SECONDS, start))
    answers = client.ask_all(*(latest(selector, by, *span) for selector in selectors for span in spans))
    risen: dict[Labels, float] = {}
    for rows, sign in zip(answers, cycle((1, -1)), strict=False):
        for row in rows:
            key = tuple([row.metric.get(label, "") for label in by])
            risen[key] = risen.get(key, 0) + sign * row.value[1]
    return {key: amount for key, amount in risen.items() if amount > 0}


def find(
    client: Client, job_id: str, cluster: str, start: float, end: float, at: float | None
) -> tuple[Identity, list[str]]:
    """The job that ran last in the period, or at `at`, with notes on what else goes by that ID."""
    within = f"cluster={quote(cluster)}, " if cluster else ""
    period, name = f"[{math.ceil(end - start)}s]", literal(job_id)
    # PBS adds its server's name, and Slurm's array tasks have IDs of their own.
    matchers = "job_id=~" + quote(name + r"(\..*)?"), "array_id=~" + quote(f"{name}(_[0-9]+)?")
    by_id, by_array = (
        list(identities(rows).values())
        for rows in client.ask_all(
            *(Query(f"last_over_time({INFO}{{{within}{m}}}{period})", end) for m in matchers)
        )
    )
    found = [job for job in by_id if job.job_id == job_id] or by_id or by_array
    if at is not None:
        found = [job for job in found if job.start - LOOKBACK_SECONDS <= at <= job.recorded_until]
    if not found:
        raise NotFound(
            _why_not_found(client, job_id, within, start, end)
            if not by_id + by_array
            else f"job {job_id} was not running at {when(at or 0)}"
        )
    if len(clusters := sorted({job.cluster for job in found})) > 1:
        raise UsageError(
            f"job {job_id} is on several clusters; name one with --cluster: {', '.join(clusters)}"
        )
    *others, job = sorted(found, key=lambda job: job.start)
    notes = []
    if earlier := [when(other.start) for other in others if other.job_id == job.job_id]:
        notes.append(f"This ID also ran from {', '.join(earlier[-3:])}. Choose with --at TIME.")
    if job_id != job.array_id and len({task.job_id for task in by_array}) > 1:
        notes.append(f"This is one task of an array. For all of them: ibexporter jobs --array {job_id}")
    return job, notes


def check_rules(client: Client, within: str, start: float, end: float) -> float:
    """When the records in the period begin. Raises UsageError, with the cause, if there are none."""
    first, nodes = client.ask_all(
        Query(f"min(min_over_time({HEARTBEAT}{{{within}}}[{math.ceil(end - start)}s]))", end),
        Query(f"count(ib_devices{{{within}}})", time.time()),
    )
    if first:
        return first[0].value[1]
    if not nodes:
        named = " of that cluster" if within else ""
        raise UsageError(f"Prometheus at {client.url} has no data from ibexporter{named}; check its targets")
    if client.ask(Query(f"{HEARTBEAT}{{{within}}}", time.time())):
        raise NotFound(
            f"Prometheus has nothing from before {when(end)}: it has expired, or was never recorded"
        )
    raise UsageError(
        f"Prometheus at {client.url} lacks the recording rules; load deploy/prometheus/recording.yml"
    )


def _why_not_found(client: Client, job_id: str, within: str, start: float, end: float) -> str:
    first = check_rules(client, within, start, end)
    if first < start + LOOKBACK_SECONDS:
        return f"no job {job_id} since {when(start)}; for an older one, give --since"
    oldest = client.ask(
        Query(f"group by (job_id) (last_over_time({INFO}{{{within}}}[1h]))", min(first + 3600, end))
    )
    numbers = [int(row["job_id"]) for row in oldest if re.fullmatch("[0-9]{1,18}", row["job_id"])]
    if re.fullmatch("[0-9]{1,18}", job_id) and numbers and int(job_id) < min(numbers):
        return (
            f"job {job_id} has probably expired: the records begin at {when(first)}, with job {min(numbers)}"
        )
    return f"no job {job_id} in Prometheus, whose records begin at {when(first)}"
