"""One job's whole life on all its nodes, from Prometheus alone."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

from ibexporter.cluster import archive
from ibexporter.cluster.archive import (
    FALLBACK,
    MAYBE_RECEIVED,
    MAYBE_SENT,
    RECEIVED,
    RUNS,
    SECONDS,
    SENT,
    SUMS,
    TCP_SENT,
    Identity,
)
from ibexporter.cluster.job_history import Cause, Fault, JobOnNode, Moment, Neighbour, Use, WholeJob
from ibexporter.cluster.prometheus import Client, Query, literal, quote
from ibexporter.diagnoses.catalogue import CAUSES, FINDINGS, PRECEDENCE
from ibexporter.diagnoses.causes import UNDETERMINED
from ibexporter.diagnoses.link_health import HARMLESS_PROBLEMS
from ibexporter.model.records import DIRECTIONS, RX, TX
from ibexporter.model.verdicts import BY_SEVERITY, Verdict, most_severe, overall

# The timeline has at most this many moments, so that it fits a line of a terminal.
MOST_MOMENTS = 60
# A moment shorter than a scrape interval would hold no sample. This is the interval of the example setup.
SHORTEST_MOMENT_SECONDS = 15
PEAK = "rdma_peak_bytes_per_second"
LINK_RATE = "link_rate_bytes_per_second"
DATA_RATE = "link_data_rate_bytes_per_second"
ENDED = "ended_timestamp_seconds"
# A node notes a job's start and end at its next sample, so its times can be off by this much.
TIME_ERROR_SECONDS = 2
AMOUNTS = {
    SENT: "transmitted_bytes",
    RECEIVED: "received_bytes",
    MAYBE_SENT: "possible_transmitted_bytes",
    MAYBE_RECEIVED: "possible_received_bytes",
    "rdma_transmitted_packets_total": "transmitted_packets",
    "rdma_received_packets_total": "received_packets",
}
LANES = {
    f"{kind}_{word}_bytes_total": d for kind in ("vl", "sl", "priority") for d, word in enumerate(DIRECTIONS)
}
WAITED = "transmit_wait_total"
PAUSED = "pause_seconds_total"
# A node is odd if it moves this many times less, or more, than the median of at least three.
ODD_RATIO = 2


class _NodeTotals:
    """Adds up one node's runs."""

    def __init__(self, instance: str) -> None:
        self.name = archive.host(instance)
        self.ports: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.seconds: dict[Verdict, float] = defaultdict(float)
        self.causes: dict[str, float] = defaultdict(float)
        self.faults: dict[tuple[str, str, bool], float] = defaultdict(float)
        self.findings: set[str] = set()
        self.runs: dict[float, float] = defaultdict(float)  # how long each lasted, by its start
        self.capacities: dict[str, dict[str, float]] = defaultdict(dict)  # by port, and then by run
        self.facts: dict[str, float] = defaultdict(float)

    def add(self, labels: Mapping[str, str], value: float) -> None:
        measure, port = labels["measure"], f"{labels.get('device')}/{labels.get('port')}"
        if measure in AMOUNTS:
            self.ports[port][measure] += value
        elif measure == PEAK:
            self.ports[port][measure] = max(value, self.ports[port][measure])
        elif measure in (LINK_RATE, DATA_RATE):
            # Up to QDR, a link has a data rate below its stated rate, so the lower of the two counts.
            by_run = self.capacities[port]
            self.ports.setdefault(port, defaultdict(float))
            by_run[labels["run"]] = min(value, by_run.get(labels["run"], math.inf))
        elif measure == SECONDS and labels["verdict"] in BY_SEVERITY:
            self.seconds[Verdict(labels["verdict"])] += value
            self.runs[float(labels["run"])] += value
        elif measure == FALLBACK:
            self.causes[labels["cause"]] += value
        elif "finding" in labels:
            self.findings.add(labels["finding"])
        elif name := labels.get("problem") or labels.get("counter"):
            self.faults[port, name, "problem" in labels] += value
        elif measure in (WAITED, PAUSED):
            self.facts[measure] += value
        elif measure == TCP_SENT:
            if labels.get("peer") == "job":
                self.facts[measure] += value
        else:
            self.facts[measure] = max(value, self.facts[measure])

    @property
    def start(self) -> float:
        return min(self.runs, default=0)

    @property
    def end(self) -> float:
        return max((start + seconds for start, seconds in self.runs.items()), default=0)

    def links(self) -> list["_Link"]:
        seconds = sum(self.seconds.values())
        return [
            _Link(port, amounts, seconds, max(self.capacities[port].values(), default=0))
            for port, amounts in self.ports.items()
        ]

    def job_on_node(self) -> JobOnNode:
        cause = max(self.causes, key=self.causes.__getitem__, default="")
        seconds = {verdict: round(time, 1) for verdict, time in self.seconds.items()}
        is_partial = bool(self.facts["partial"]) or len(self.runs) > 1
        return JobOnNode(
            self.name,
            overall(seconds),
            cause,
            seconds,
            _use(self.links()),
            int(self.facts[TCP_SENT]),
            is_partial,
        )


class _Link(NamedTuple):
    port: str
    amounts: Mapping[str, float]
    seconds: float
    capacity: float  # in bytes a second, or 0 if unknown


def _use(links: Sequence[_Link]) -> Use:
    totals = {name: int(sum(link.amounts[measure] for link in links)) for measure, name in AMOUNTS.items()}
    rated = [link for link in links if link.capacity and link.seconds]
    if not rated:
        return Use(**totals)
    capacity_bytes = sum(link.capacity * link.seconds for link in rated)
    mean = max(sum(link.amounts[measure] for link in rated) for measure in (SENT, RECEIVED)) / capacity_bytes
    peak = max(link.amounts[PEAK] / link.capacity for link in rated)
    return Use(**totals, mean_use=round(mean, 4), peak_use=round(peak, 4))


def read_whole_job(client: Client, job: Identity, notes: Sequence[str]) -> WholeJob:
    until = job.recorded_until + 1
    # In two halves, which Prometheus works on side by side.
    halves = (f'{RUNS}{{{job.selector}, measure{sign}".*_transmitted_.*|.*rate.*"}}' for sign in ("=~", "!~"))
    dropped = "cluster, job_id, life, replica, prometheus_replica"
    current = f"ib_job_finding{{cluster={quote(job.cluster)}, job_id={quote(job.job_id)}}}"
    first, second, findings = client.ask_all(
        *(Query(f"max without ({dropped}) ({half})", until) for half in halves), Query(current, until)
    )
    by_instance: dict[str, _NodeTotals] = {}
    lanes: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for row in chain(first, second):
        labels, instance = row.metric, row["instance"]
        if labels["measure"] in LANES:
            lane = row["vl"] or (f"SL {row['sl']}" if row["sl"] else f"priority {row['priority']}")
            lanes[lane][LANES[labels["measure"]]] += int(row.value[1])
        else:
            (by_instance.get(instance) or by_instance.setdefault(instance, _NodeTotals(instance))).add(
                labels, row.value[1]
            )
    for row in findings:
        if node := by_instance.get(row["instance"]):
            node.findings.add(row["finding"])
    totals = sorted(by_instance.values(), key=lambda node: (len(node.name), node.name))
    nodes = [node.job_on_node() for node in totals]
    end = max([job.start, *(node.end for node in totals)])
    links = [link for node in totals for link in node.links()]
    rails = groupby(sorted(links, key=lambda link: (len(link.port), link.port)), lambda link: link.port)
    with ThreadPoolExecutor() as pool:
        neighbours = pool.submit(
            _neighbours, client, job, by_instance, min(end + SHORTEST_MOMENT_SECONDS, until)
        )
        simulated = pool.submit(
            client.ask,
            Query(f"max(ibexporter_simulated{{cluster={quote(job.cluster)}}}) > 0", min(end, until)),
        )
        timeline = _timeline(client, job, end, until)
    is_recorded = time.time() - until < archive.LOOKBACK_SECONDS
    return WholeJob(
        job=job,
        end=end,
        ended=not is_recorded or all(node.facts[ENDED] for node in totals),
        simulated=bool(simulated.result()),
        verdict=most_severe(node.verdict for node in nodes),
        causes=_causes(nodes),
        findings=[
            Cause(kind.code, kind.summary, kind.fix, kind.actor, names)
            for kind in FINDINGS.values()
            if (names := [node.name for node in totals if kind.code in node.findings])
        ],
        rdma=_use(links),
        nodes=nodes,
        stated_nodes=int(max((node.facts["nodes"] for node in totals), default=0)),
        rails={port: _use(list(alike)) for port, alike in rails},
        lanes={
            lane: (lanes[lane][TX], lanes[lane][RX])
            for lane in sorted(lanes, key=lambda lane: (len(lane), lane))
        },
        transmit_wait=int(sum(node.facts[WAITED] for node in totals)),
        pause_seconds=round(sum(node.facts[PAUSED] for node in totals), 1),
        odd_node=_odd_node(nodes),
        faults=_faults(totals),
        neighbours=neighbours.result(),
        timeline=timeline,
        notes=list(notes),
    )


def _causes(nodes: Sequence[JobOnNode]) -> list[Cause]:
    """One node's dead link puts all the others on TCP, so precedence decides, and not the number of nodes."""
    codes = sorted(
        {node.cause for node in nodes} - {""}, key=lambda code: (PRECEDENCE.get(code, math.inf), code)
    )
    rules = [CAUSES.get(code, UNDETERMINED) for code in codes]
    return [
        Cause(
            code,
            rule.summary,
            rule.fix,
            rule.actor,
            [node.node for node in nodes if node.cause == code],
            bool(rule.confirm),
            rule.confirm,
        )
        for code, rule in zip(codes, rules, strict=True)
    ]


def _odd_node(nodes: Sequence[JobOnNode]) -> str:
    """Only where its whole range is far from the others'."""
    whole = [node for node in nodes if not node.partial]
    if len(whole) < 3:
        return ""
    least, most = (
        statistics.median(ends) for ends in zip(*((n.rdma.least, n.rdma.most) for n in whole), strict=True)
    )
    ratios = {node.node: max(least / (node.rdma.most + 1), node.rdma.least / (most + 1)) for node in whole}
    odd = max(ratios, key=ratios.__getitem__)
    return odd if least and ratios[odd] >= ODD_RATIO else ""


def _faults(nodes: Iterable[_NodeTotals]) -> list[Fault]:
    faults = [
        Fault(node.name, port, name, seconds=amount)
        if is_problem
        else Fault(node.name, port, name, count=int(amount))
        for node in nodes
        for (port, name, is_problem), amount in node.faults.items()
    ]
    return sorted(faults, key=lambda fault: (fault.name in HARMLESS_PROBLEMS, -fault.seconds, -fault.count))


def _neighbours(
    client: Client, job: Identity, nodes: Mapping[str, _NodeTotals], end: float
) -> list[Neighbour]:
    used = {(instance, port) for instance, node in nodes.items() for port in node.ports}
    if not used:
        return []
    place = f"cluster={quote(job.cluster)}, instance=~{quote('|'.join(map(literal, {i for i, _ in used})))}"
    by = ("job_id", "instance", "device", "port", "measure")
    of_bytes = archive.measures(SENT, RECEIVED, MAYBE_SENT, MAYBE_RECEIVED)
    of_jobs = f"{RUNS}{{{place}, job_id!={quote(job.job_id)}, {of_bytes}}}"
    moved = archive.advances(client, [of_jobs], by, job.start, end)
    # These counters are always there, so their two ends are enough.
    ends = [
        (f'ib_unattributed_{word}_bytes_total{{{place}, reason="kernel"}}', at)
        for word in DIRECTIONS
        for at in (end, job.start)
    ]
    answers = client.ask_all(
        *(archive.latest(name, by, at - archive.LOOKBACK_SECONDS, at) for name, at in ends)
    )
    for rows, sign in zip(answers, (1, -1, 1, -1), strict=True):
        for row in rows:
            key = ("", row["instance"], row["device"], row["port"], SENT)
            moved[key] = moved.get(key, 0) + sign * row.value[1]

    apart = _before_or_after(client, job, nodes, place, end)
    places: dict[str, set[str]] = defaultdict(set)
    own_bytes: dict[str, float] = defaultdict(float)
    possible_bytes: dict[str, float] = defaultdict(float)
    for (other, instance, device, port, measure), amount in moved.items():
        if (instance, f"{device}/{port}") in used and amount > 0 and (other, instance) not in apart:
            places[other].add(instance)
            if measure in (SENT, RECEIVED):
                own_bytes[other] += amount
            else:
                possible_bytes[other] += amount
    found = [
        Neighbour(other, len(instances), int(own_bytes[other]), int(possible_bytes[other]))
        for other, instances in places.items()
    ]
    return sorted(found, key=lambda neighbour: -(neighbour.bytes + neighbour.possible_bytes))


def _before_or_after(
    client: Client, job: Identity, nodes: Mapping[str, _NodeTotals], place: str, end: float
) -> set[tuple[str, str]]:
    """Jobs that had a node just before or after it, whose counts are scraped within its time all the same."""
    ended, begun = client.ask_all(
        Query(f'{RUNS}{{{place}, measure="{ENDED}"}}', min(job.start + archive.LOOKBACK_SECONDS, end)),
        Query(f'group by (job_id, instance, run) ({RUNS}{{{place}, measure="{SECONDS}"}})', end),
    )
    before = [row for row in ended if row.value[1] <= nodes[row["instance"]].start + TIME_ERROR_SECONDS]
    after = [row for row in begun if float(row["run"]) >= nodes[row["instance"]].end - TIME_ERROR_SECONDS]
    return {(row["job_id"], row["instance"]) for row in (*before, *after)}


def _timeline(client: Client, job: Identity, end: float, until: float) -> list[Moment]:
    # The last counts are scraped a little after the end.
    last = max(min(end + 2 * SHORTEST_MOMENT_SECONDS, until), job.start + 1)
    step = max(SHORTEST_MOMENT_SECONDS, math.ceil((last - job.start) / MOST_MOMENTS))
    times = [round(last) - step * before for before in reversed(range(math.ceil((last - job.start) / step)))]
    rows = client.ask(
        Query(f"max by (measure, verdict) ({SUMS}{{{job.selector}}})", times[-1], times[0], step)
    )
    steps = {(row["measure"], row["verdict"]): _rises(dict(row.values), times) for row in rows}
    nothing = [0.0] * len(times)
    return [
        Moment(
            at,
            overall({verdict: steps.get((SECONDS, verdict), nothing)[index] for verdict in BY_SEVERITY}),
            *(steps.get((measure, ""), nothing)[index] / step for measure in (SENT, MAYBE_SENT, TCP_SENT)),
        )
        for index, at in enumerate(times)
    ]


def _rises(values: Mapping[float, float], times: Sequence[float]) -> list[float]:
    totals = accumulate((values.get(at, 0) for at in times), max, initial=0.0)
    return [later - earlier for earlier, later in pairwise(totals)]
