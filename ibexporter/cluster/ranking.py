"""Reads the cluster's jobs in a period from Prometheus, and ranks them by RDMA bytes or by time on TCP."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ibexporter.cluster import archive
from ibexporter.cluster.archive import (
    FALLBACK,
    INFO,
    LIFE,
    MAYBE_SENT,
    RUNS,
    SECONDS,
    SENT,
    SUMS,
    TCP_SENT,
    Identity,
    Labels,
)
from ibexporter.cluster.prometheus import Client, Query, literal, quote
from ibexporter.diagnoses.catalogue import PRECEDENCE
from ibexporter.errors import UsageError
from ibexporter.model.records import Record
from ibexporter.model.verdicts import BY_SEVERITY, Verdict, overall

# Up to this many jobs are named in a query. Naming them spares reading all jobs, but lengthens the query.
MOST_NAMED_JOBS = 200
ORDERS = {"fabric": (SENT, MAYBE_SENT), "tcp": (FALLBACK,)}
ALL_MEASURES = (SENT, MAYBE_SENT, TCP_SENT, SECONDS, FALLBACK)


class Selection(Record, frozen=True):
    start: float
    end: float
    order: str = "fabric"
    group: str = ""
    cluster: str = ""
    node: str = ""
    array: str = ""
    limit: int = 0


@dataclass
class Entry:
    """One job, or one group of them. The amounts are those within the period."""

    labels: dict[str, str | float]
    jobs: int = 1
    amounts: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def weight(self, order: str) -> tuple[float, float]:
        # Half of what may be its own, so that two hidden jobs on a busy port rank above a light one.
        moved = self.amounts[SENT] + self.amounts[MAYBE_SENT] / 2
        return (self.amounts[FALLBACK], moved) if order == "tcp" else (moved, self.amounts[SECONDS])

    def flat(self) -> dict[str, str | float]:
        return self.labels | {
            "node_hours": round(self.amounts[SECONDS] / 3600, 4),
            "tcp_fallback_node_hours": round(self.amounts[FALLBACK] / 3600, 4),
            "rdma_transmitted_bytes": int(self.amounts[SENT]),
            "possible_transmitted_bytes": int(self.amounts[MAYBE_SENT]),
            "tcp_transmitted_bytes": int(self.amounts[TCP_SENT]),
        }


@dataclass
class _Job:
    amounts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    seconds: dict[Verdict, float] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)

    @property
    def cause(self) -> str:
        return min(self.causes, key=lambda code: PRECEDENCE.get(code, math.inf), default="")


def rank(client: Client, selection: Selection) -> list[Entry]:
    within = f"cluster={quote(selection.cluster)}, " if selection.cluster else ""
    period = f"[{math.ceil(selection.end - selection.start)}s]"

    def described(matchers: str) -> dict[Labels, Identity]:
        return archive.identities(
            client.ask(Query(f"last_over_time({INFO}{{{within}{matchers}}}{period})", selection.end))
        )

    def named(keys: Iterable[Labels]) -> str:
        return f"job_id=~{quote('|'.join(literal(job_id) for _, job_id, _ in keys))}, "

    only = ""
    if selection.array:
        only = named(described(f"array_id=~{quote(literal(selection.array) + '_[0-9]+')}"))
    # Reading everything of every job is slow, so the few that will be shown are picked first.
    if selection.group == "cause" or (not selection.group and 0 < selection.limit <= MOST_NAMED_JOBS):
        order = "tcp" if selection.group else selection.order
        jobs = _read(client, selection, within + only, ORDERS[order])
        best = sorted(jobs, key=lambda key: Entry({}, 1, jobs[key].amounts).weight(order), reverse=True)
        if selection.group or order == "tcp" or len(best) >= selection.limit:
            only = named(best if selection.group else best[: selection.limit])
    with ThreadPoolExecutor() as pool:
        identities = pool.submit(described, only)
        jobs = _read(client, selection, within + only, ALL_MEASURES)
    if not jobs:
        archive.check_rules(client, within, selection.start, selection.end)
    known = {key: identities.result().get(key) or Identity(key[0], key[1], key[2], 0) for key in jobs}
    entries = (
        _grouped(jobs, known, selection.group)
        if selection.group
        else [_entry(known[key], jobs[key]) for key in jobs]
    )
    if selection.order == "tcp":
        entries = [entry for entry in entries if entry.amounts[FALLBACK]]
    entries.sort(key=lambda entry: entry.weight(selection.order), reverse=True)
    return entries[: selection.limit or None]


def _read(client: Client, selection: Selection, matchers: str, measures: Sequence[str]) -> dict[Labels, _Job]:
    series = SUMS
    if selection.node:
        series = RUNS
        matchers += f'peer!="external", instance=~{quote(literal(selection.node) + "([.:].*)?")}, '
    selectors = [f'{series}{{{matchers}measure="{measure}"}}' for measure in measures]
    risen = archive.advances(
        client, selectors, (*LIFE, "measure", "verdict", "cause"), selection.start, selection.end
    )
    jobs: dict[Labels, _Job] = defaultdict(_Job)
    for (cluster, job_id, life, measure, verdict, cause), amount in risen.items():
        job = jobs[cluster, job_id, life]
        job.amounts[measure] += amount
        if cause:
            job.causes.add(cause)
        elif verdict in BY_SEVERITY:
            job.seconds[Verdict(verdict)] = amount
    return jobs


def _entry(identity: Identity, job: _Job) -> Entry:
    labels = {label: getattr(identity, label) for label in ("job_id", "cluster", *archive.DESCRIBING)}
    return Entry(
        labels | {"start": identity.start, "verdict": overall(job.seconds).value, "cause": job.cause},
        1,
        job.amounts,
    )


def _grouped(jobs: Mapping[Labels, _Job], known: Mapping[Labels, Identity], by: str) -> list[Entry]:
    groups: dict[str, Entry] = {}
    for key, job in jobs.items():
        name = job.cause if by == "cause" else getattr(known[key], by)
        if name or by != "cause":
            group = groups.get(name) or groups.setdefault(name, Entry({by: name}, 0))
            group.jobs += 1
            for measure, amount in job.amounts.items():
                group.amounts[measure] += amount
    if set(groups) == {""} and by != "partition":
        raise UsageError(
            f"no job has the label {by}; turn it on with jobs.labels in the nodes' configuration"
        )
    for group in groups.values():
        group.labels["jobs"] = group.jobs
    return list(groups.values())
