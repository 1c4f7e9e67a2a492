"""Puts a whole job into the words and tables which the terminal and the page both show."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ibexporter.cluster.archive import when
from ibexporter.cluster.job_history import Cause, Fault, Use, WholeJob
from ibexporter.diagnoses.link_health import PROBLEMS
from ibexporter.model.verdicts import BY_SEVERITY, Verdict
from ibexporter.printable import few
from ibexporter.views.terminal import duration, size

DID = {
    Verdict.TCP_FALLBACK: ("has fallen back to TCP", "fell back to TCP"),
    Verdict.MIXED: ("has used heavy TCP beside RDMA", "used heavy TCP beside RDMA"),
    Verdict.RDMA: ("is moving its data over RDMA", "moved its data over RDMA"),
    Verdict.TCP_BY_DESIGN: ("is using TCP, as expected of it", "used TCP, as expected of it"),
    Verdict.UNKNOWN: ("cannot be judged", "could not be judged"),
    Verdict.LOCAL_ONLY: ("runs on one node, and needs no fabric", "ran on one node, and needed no fabric"),
    Verdict.IDLE: (
        "has sent too little between its nodes to judge by",
        "sent too little between its nodes to judge by",
    ),
}


class Listing(NamedTuple):
    """A header that starts with `>` is right-aligned."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_out: int = 0


def _nodes(number: int) -> str:
    return f"{number:,} node{'s' * (number != 1)}"


def _percent(share: float | None) -> str:
    return "" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _range(least: int, possible: int) -> str:
    return size(least) if possible <= least / 100 else f"{size(least)} to {size(least + possible)}"


def _count(number: int) -> str:
    return size(number).replace("B", "").strip() if number else ""


def headline(whole_job: WholeJob) -> str:
    job, verdict, total = whole_job.job, whole_job.verdict, len(whole_job.nodes)
    sentence = f"Job {job.array_id or job.job_id} {DID[verdict][whole_job.ended]}"
    alike = [node for node in whole_job.nodes if node.verdict is verdict]
    if verdict not in (Verdict.LOCAL_ONLY, Verdict.IDLE, Verdict.TCP_BY_DESIGN):
        sentence += (
            f" on {_nodes(total)}" if len(alike) == total else f" on {len(alike):,} of its {_nodes(total)}"
        )
    if verdict in (Verdict.TCP_FALLBACK, Verdict.MIXED):
        sentence += f" for {duration(max(node.seconds_by_verdict[verdict] for node in alike))}"
        if whole_job.causes and verdict is Verdict.TCP_FALLBACK:
            cause = whole_job.causes[0]
            where = f" (on {few(cause.nodes)})" if len(cause.nodes) < total else ""
            if cause.inferred:
                sentence += ", probably because"
            return f"{sentence}: {cause.summary.removesuffix('.')}{where}."
    elif verdict is Verdict.RDMA and whole_job.rdma.least and whole_job.rdma.mean_use is not None:
        sentence += f", at {_percent(whole_job.rdma.mean_use)} of its links' rate on average"
    if whole_job.findings:
        return f"{sentence}, but on {few(whole_job.findings[0].nodes)}: {whole_job.findings[0].summary}"
    return f"{sentence}."


def explanation(label: str, cause: Cause) -> list[tuple[str, str]]:
    title = f"{cause.code} on {few(cause.nodes)} (for the {cause.actor} to fix)"
    if cause.inferred:
        return [
            (label, f"{title}, inferred"),
            ("", cause.summary),
            ("Confirm", cause.confirm),
            ("Fix", cause.fix),
        ]
    return [(label, title), ("", cause.summary), ("Fix", cause.fix)]


def explanations(whole_job: WholeJob) -> Iterator[list[tuple[str, str]]]:
    for cause in whole_job.causes[:1]:
        yield explanation("Cause", cause) + [
            ("Also", f"{c.code} on {few(c.nodes)}") for c in whole_job.causes[1:]
        ]
    yield from (explanation("Finding", finding) for finding in whole_job.findings)


def about(whole_job: WholeJob) -> list[tuple[str, str]]:
    job = whole_job.job
    described = {
        "ID": job.job_id if job.array_id else "",
        "name": job.name,
        "user": job.user,
        "account": job.account,
        "partition": job.partition,
        "cluster": job.cluster,
    }
    until = f"to {when(whole_job.end)}" if whole_job.ended else "and still running"
    seconds = whole_job.node_seconds
    by_verdict: dict[Verdict, list[str]] = defaultdict(list)
    for node in whole_job.nodes:
        by_verdict[node.verdict].append(node.node)
    facts = [
        ("Job", ", ".join(f"{label} {value}" for label, value in described.items() if value)),
        ("Time", f"From {when(job.start)} {until}: {duration(whole_job.end - job.start)}"),
        (
            "Verdicts",
            ", ".join(f"{v} {_percent(time / sum(seconds.values()))}" for v, time in seconds.items()),
        ),
        ("Nodes", "; ".join(f"{v} on {few(by_verdict[v])}" for v in BY_SEVERITY if v in by_verdict)),
        ("Odd node", _odd(whole_job)),
        ("Held up", _delays(whole_job)),
        *(("Note", note) for note in (*_gaps(whole_job), *whole_job.notes)),
    ]
    return [(label, fact) for label, fact in facts if fact]


def _delays(whole_job: WholeJob) -> str:
    waited = whole_job.transmit_wait and f"{_count(whole_job.transmit_wait)} ticks of transmit wait"
    paused = whole_job.pause_seconds and f"{whole_job.pause_seconds:,} s paused"
    return " and ".join(delay for delay in (waited, paused) if delay)


def _odd(whole_job: WholeJob) -> str:
    odd = next((node for node in whole_job.nodes if node.node == whole_job.odd_node), None)
    usual = statistics.median(node.rdma.least for node in whole_job.nodes) if odd else 0
    return (
        f"{odd.node} moved {size(odd.rdma.least)} over RDMA, and the median node {size(usual)}" if odd else ""
    )


def _gaps(whole_job: WholeJob) -> Iterator[str]:
    if whole_job.simulated:
        yield "This data is simulated."
    if whole_job.stated_nodes > len(whole_job.nodes):
        yield f"The job says that it has {_nodes(whole_job.stated_nodes)}. This covers only {len(whole_job.nodes):,}."
    if partial := [node.node for node in whole_job.nodes if node.partial]:
        yield f"The daemon on {few(partial)} started during the job, so the totals lack what moved while it was away."


def _use(name: str, use: Use) -> list[str]:
    return [
        name,
        _range(use.transmitted_bytes, use.possible_transmitted_bytes),
        _range(use.received_bytes, use.possible_received_bytes),
        _count(use.transmitted_packets + use.received_packets),
        _percent(use.mean_use),
        _percent(use.peak_use),
    ]


def _fault(fault: Fault) -> list[str]:
    amount = duration(fault.seconds) if fault.name in PROBLEMS else f"+{fault.count:,}"
    return [fault.node, fault.port, fault.name, amount]


def listings(whole_job: WholeJob, most_rows: int) -> Iterator[Listing]:
    """The nodes that stand out come first."""

    def listing(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Listing]:
        if rows:
            yield Listing(title, headers, rows[:most_rows], max(0, len(rows) - most_rows))

    headers = (">Sent", ">Received", ">Packets", ">Mean use", ">Peak use")
    rails = [_use(name, use) for name, use in whole_job.rails.items()]
    yield from listing(
        "RDMA by rail", ("Rail", *headers), [_use("All", whole_job.rdma), *rails] if len(rails) > 1 else rails
    )
    main = whole_job.causes[0].code if whole_job.causes else None
    nodes = sorted(
        whole_job.nodes,
        key=lambda n: (n.cause != main, n.node != whole_job.odd_node, BY_SEVERITY.index(n.verdict)),
    )
    rows = [
        [n.node, n.verdict, *cells[1:3], *cells[4:], size(n.tcp_transmitted_bytes)]
        for n in nodes
        for cells in [_use("", n.rdma)]
    ]
    yield from listing(
        "By node", ("Node", "Verdict", ">Sent", ">Received", ">Mean", ">Peak", ">TCP sent"), rows
    )
    lanes = [
        [f"VL {lane}" if lane.isdecimal() else lane, *map(size, amounts)]
        for lane, amounts in whole_job.lanes.items()
    ]
    yield from listing("RDMA by lane, where that is known", ("Lane", ">Sent", ">Received"), lanes)
    yield from listing(
        "Faults and congestion on its links",
        ("Node", "Port", "What", ">How much"),
        [*map(_fault, whole_job.faults)],
    )
    others = [
        [f"Job {n.job_id}" if n.job_id else "Storage", f"{n.nodes:,}", _range(n.bytes, n.possible_bytes)]
        for n in whole_job.neighbours
    ]
    yield from listing("Who shared its ports", ("Who", ">Nodes", ">Moved meanwhile"), others)


def all_clear(whole_job: WholeJob) -> str:
    quiet = {"had no fault or congestion": not whole_job.faults, "were not shared": not whole_job.neighbours}
    said = [words for words, holds in quiet.items() if holds and whole_job.rails]
    return f"Its links {', and '.join(said)}." if said else ""
