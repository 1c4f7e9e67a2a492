"""The report that `job` and `run` share."""

from typing import IO

from msgspec.structs import asdict, replace
from rich.table import Table
from rich.text import Text

from ibexporter.analysis.link import lane_use
from ibexporter.diagnoses.catalogue import FINDINGS, UNKNOWN_REASONS
from ibexporter.diagnoses.entry import OPERATOR
from ibexporter.diagnoses.findings.progress import STUCK_CODES
from ibexporter.model.hardware import capacity
from ibexporter.model.records import RX, TX
from ibexporter.model.snapshot import Delays, Finding, JobLife, JobView, Requested
from ibexporter.model.verdicts import Verdict
from ibexporter.views.node.answers import JobReport
from ibexporter.views.terminal import VERDICT_STYLES, Terminal, duration, labelled, rate, size, table, text

EXIT_STATUS = {Verdict.TCP_FALLBACK: 1, Verdict.MIXED: 1, Verdict.UNKNOWN: 3}
LABEL_WIDTH = 10
SLOW_START_SECONDS = 60
QUIET_SECONDS = 10

MEANINGS = {
    Verdict.RDMA: "The job moves its data over RDMA.",
    Verdict.TCP_FALLBACK: "The job talks to its other nodes over TCP, not RDMA.",
    Verdict.MIXED: "The job has heavy TCP traffic to its other nodes, and uses RDMA too, or may.",
    Verdict.TCP_BY_DESIGN: "The job uses TCP, as expected: it has no RDMA-capable stack or adapter, or is exempt.",
    Verdict.LOCAL_ONLY: "The job runs on this node alone.",
    Verdict.IDLE: "The job has sent too little to its other nodes to judge by.",
}
INTERFACES = {"ipoib": "IPoIB", "roce": "RoCE NIC's IP", "ethernet": "Ethernet"}


def show(report: JobReport, file: IO[str], as_json: bool, knows_other_nodes: bool = True) -> None:
    terminal = Terminal(file)
    if as_json:
        terminal.show_json(_flat(report))
        return
    job, state = report.job, report.job.state
    subject = state.id if state.scheduler == "command" else f"Job {state.id}"
    name = f" ({state.hints.name})" if state.hints.name and state.scheduler != "command" else ""
    heading = text(f"{subject}{name} on {report.node}{', simulated' if report.simulated else ''}: ", "bold")
    heading.append(job.life.verdict.value, VERDICT_STYLES.get(job.life.verdict, "bold"))
    terminal.show(heading, text(_meaning(job)))
    if state.is_partial:
        terminal.show(
            text(
                f"It began earlier. This covers only the {duration(job.seconds)} that it was watched for.",
                "yellow",
            )
        )
    if len(job.life.steps) > 1:
        terminal.show("", _steps(job.life))
    for finding in job.life.causes:
        is_sure = knows_other_nodes or finding.actor == OPERATOR
        _show_finding(terminal, "Cause", replace(finding, commands=()), is_sure)
    if job.life.causes and job.life.causes[0].commands:
        terminal.show("", labelled(LABEL_WIDTH, ("Paste", text("Before the launcher, in the job's script:"))))
        terminal.show_commands(job.life.causes[0].commands, LABEL_WIDTH + 2)
    if job.life.causes and not knows_other_nodes:
        caveat = "A dead link on any other node of the job would put it on TCP too."
        advice = f"`ibexporter report {state.id}` covers them all."
        terminal.show("", text(f"{caveat} This is only what {report.node} can see. {advice}"))
    for finding in _findings(job):
        _show_finding(terminal, "Finding" if finding in job.findings or state.ended else "Earlier", finding)
    for finding in state.request_faults:
        _show_finding(terminal, "Request", finding)
    if job.rdma or job.possible or job.tcp:
        terminal.show("", _traffic(report))
    terminal.show("", labelled(LABEL_WIDTH, *((label, text(fact)) for label, fact in _facts(report) if fact)))


def _meaning(job: JobView) -> str:
    state = job.state
    verdict = job.life.verdict
    if verdict is Verdict.UNKNOWN:
        reason = UNKNOWN_REASONS.get(state.unknown_reason)
        return reason.summary_and_fix if reason else "For a time, the job could not be judged."
    if state.verdict not in (verdict, Verdict.IDLE):
        last = "At its end it was" if state.ended else "Now it is"
        return f"It was {verdict} for {duration(job.life.seconds[verdict])}. {last} {state.verdict}."
    if stuck := [code for code in STUCK_CODES if code in state.findings]:
        return FINDINGS[stuck[0]].summary
    meaning = MEANINGS[verdict]
    if verdict is Verdict.LOCAL_ONLY:
        ways = {"shared memory": state.ranks_on_shared_memory, "the adapter's loopback": job.rdma}
        if used := [way for way, evidence in ways.items() if evidence]:
            return f"{meaning} It uses {' and '.join(used)}."
    return meaning


def _findings(job: JobView) -> list[Finding]:
    return [*job.findings, *(past for past, _ in job.past_findings if past.code not in job.state.findings)]


def _show_finding(terminal: Terminal, label: str, finding: Finding, is_sure: bool = True) -> None:
    title = text(finding.code, "bold").append(
        f" (for the {finding.actor} to fix)" if is_sure else " (on this node)", "not bold"
    )
    rows = [(label, title), ("", text(finding.evidence))]
    if finding.inferred:
        title.append(", inferred", "not bold")
        rows.append(("Confirm", text(finding.confirm)))
    terminal.show("", labelled(LABEL_WIDTH, *rows, ("Fix", text(finding.fix))))
    terminal.show_commands(finding.commands, LABEL_WIDTH + 2)


def _steps(life: JobLife) -> Table:
    rows = table("Step", "Verdict", ">Time", ">RDMA", ">Peer TCP", "Cause")
    for step in life.steps:
        verdict = text(step.verdict, VERDICT_STYLES.get(step.verdict, ""))
        cause = step.causes[0].code if step.causes else ""
        rows.add_row(
            text(step.name or "-"),
            verdict,
            duration(step.seconds),
            size(step.rdma_bytes),
            size(step.tcp_bytes),
            cause,
        )
    if life.steps_left_out:
        rows.add_row(f"{life.steps_left_out} more")
    return rows


def _traffic(report: JobReport) -> Table:
    job = report.job
    link_rates = {port.id: capacity(port.link, port.info) for port in report.ports}
    rows = table("Path", ">Sent", ">Received", ">Average" if job.state.ended else ">Now", ">Of link")

    def add(path: Text, amount: tuple[int, int], rates: tuple[float, float], link_rate: float | None) -> None:
        # The busier direction, which is the one that meets the link's limit.
        speed = max(amount) / max(job.seconds, 1) if job.state.ended else max(rates)
        share = f"{speed / link_rate:.0%}" if link_rate else ""
        rows.add_row(path, size(amount[TX]), size(amount[RX]), rate(speed), share)

    for rdma in job.rdma:
        estimated = ", estimated" if rdma.attribution == "estimated" else ""
        add(text(f"RDMA {rdma.port}{estimated}"), rdma.bytes, rdma.rates, link_rates.get(rdma.port))
    for shared in job.possible:
        add(
            text(f"RDMA {shared.port}, possibly also"),
            shared.bytes,
            shared.rates,
            link_rates.get(shared.port),
        )
    for tcp in sorted(job.tcp, key=lambda row: (row.peer != "job", row.interface)):
        where = "to peers" if tcp.peer == "job" else "elsewhere"
        add(text(f"TCP {where}, {tcp.interface} ({INTERFACES[tcp.kind]})"), tcp.bytes, tcp.rates, None)
    return rows


def _request(request: Requested) -> str:
    lane = f" on VL {request.lane}" if request.lane else ""
    return f"{request.setting.replace('_', ' ')} {request.value}{lane} ({request.variable})"


def _delays(delays: Delays) -> str:
    shares = [
        delays.port_wait_ticks and f"{delays.wait_ticks / delays.port_wait_ticks:.0%} of its transmit wait",
        delays.port_pause_seconds
        and f"{delays.pause_seconds:.1f} of its {delays.port_pause_seconds:.1f} s paused",
    ]
    return f"{delays.port}: {' and '.join(share for share in shares if share)}"


def _sharing(report: JobReport) -> str:
    """What made the job's bytes exact, or would."""
    job, state = report.job, report.job.state
    can_hide = any(port.device.allows_hiding for port in report.ports)
    if own := [
        port.id.device for port in report.ports if port.device.is_virtual_function and not job.possible
    ]:
        return f"{', '.join(own)}: a virtual function, with byte counters of its own."
    if can_hide and state.ucx_avoids_devx:
        return "UCX runs without DEVX, so its queue pairs can be measured."
    given = sum(sum(row.bytes) for row in job.rdma)
    if can_hide and state.can_hide and sum(sum(row.bytes) for row in job.possible) > given / 10:
        return (
            "Its queue pairs are hidden, and it shared a port. A service level or a virtual function for each job, or "
            "UCX_IB_MLX5_DEVX_OBJECTS= with UCX_TLS=^dc, would narrow the range."
        )
    return ""


def _facts(report: JobReport) -> list[tuple[str, str]]:
    job, state = report.job, report.job.state
    packets = (f"{port} {sent:,} sent, {received:,} received" for port, (sent, received) in job.packets)
    times = [f"{'ended after' if state.ended else 'watched for'} {duration(job.seconds)}"]
    if job.first_traffic_after is not None:
        slow = " (a slow start)" if job.first_traffic_after >= SLOW_START_SECONDS else ""
        times.append(f"first fabric traffic after {duration(job.first_traffic_after)}{slow}")
    if job.quiet_seconds and job.quiet_seconds >= QUIET_SECONDS and not state.ended:
        times.append(f"none for the last {duration(job.quiet_seconds)}")
    ranks = (
        f"{state.ranks} here ({', '.join(state.stacks)}), {state.ranks_on_shared_memory} using shared memory"
    )
    requests = map(_request, state.requested)
    errors = ", ".join(f"{port} {name} +{count}" for port, name, count in job.link_errors)
    return [
        ("Packets", "; ".join(packets)),
        ("Sharing", _sharing(report)),
        ("Ranks", ranks if state.ranks else ""),
        ("Pods", ", ".join(state.pods)),
        ("Peers", ", ".join(job.peers)),
        ("Requested", ", ".join(requests)),
        (
            "Lanes",
            ", ".join(f"{r.port} {lane_use.NAMES[r.kind]} {r.lane}: {size(sum(r.bytes))}" for r in job.lanes),
        ),
        ("Held up", "; ".join(map(_delays, job.delays))),
        ("Errors", errors or ("none on its links" if job.rdma else "")),
        ("Time", "; ".join(times)),
    ]


def _flat(report: JobReport) -> dict[str, object]:
    """The documented JSON form, which does not follow the inner records when they change."""
    job, state = report.job, report.job.state
    link_rates = {port.id: port.link.rate for port in report.ports}

    def amounts(amount: tuple[int, int], rates: tuple[float, float] | None = None) -> dict[str, int]:
        totals = {"transmitted_bytes": amount[TX], "received_bytes": amount[RX]}
        speeds = {"transmit_rate": round(rates[TX]), "receive_rate": round(rates[RX])} if rates else {}
        return totals | speeds

    return {
        "job_id": state.id,
        "node": report.node,
        "scheduler": state.scheduler,
        "user": state.user,
        "name": state.hints.name,
        "simulated": report.simulated,
        "ended": state.ended,
        "seconds": round(job.seconds, 1),
        "partial": state.is_partial,
        "verdict": job.life.verdict,
        "current_verdict": state.verdict,
        "seconds_by_verdict": {
            verdict.value: round(seconds, 1) for verdict, seconds in job.life.seconds.items()
        },
        "steps": job.life.steps,
        "unknown_reason": state.unknown_reason or None,
        "causes": job.life.causes,
        "findings": [asdict(found) | {"current": found in job.findings} for found in _findings(job)],
        "stacks": state.stacks,
        "ranks": state.ranks,
        "ranks_on_shared_memory": state.ranks_on_shared_memory,
        "pods": state.pods,
        "peers": job.peers,
        "rdma": [
            {
                "port": str(r.port),
                "attribution": r.attribution,
                "link_rate": link_rates.get(r.port),
                **amounts(r.bytes, r.rates),
            }
            for r in job.rdma
        ],
        "possible": [{"port": str(r.port), **amounts(r.bytes, r.rates)} for r in job.possible],
        "packets": [{"port": str(port), "transmitted": n[TX], "received": n[RX]} for port, n in job.packets],
        "virtual_functions": [port.id.device for port in report.ports if port.device.is_virtual_function],
        "ucx_avoids_devx": state.ucx_avoids_devx,
        "tcp": [
            {"peer": r.peer, "interface": r.interface, "kind": r.kind, **amounts(r.bytes, r.rates)}
            for r in job.tcp
        ],
        "lanes": [{"port": str(r.port), r.kind: r.lane, **amounts(r.bytes)} for r in job.lanes],
        "delays": [asdict(r) | {"port": str(r.port)} for r in job.delays],
        "requested": state.requested,
        "request_faults": state.request_faults,
        "link_errors": [
            {"port": str(port), "counter": name, "count": count} for port, name, count in job.link_errors
        ],
        "first_traffic_after_seconds": job.first_traffic_after and round(job.first_traffic_after, 1),
        "quiet_seconds": job.quiet_seconds and round(job.quiet_seconds, 1),
    }
