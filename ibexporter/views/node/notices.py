"""What needs attention on a node, in words that hold for any job, and so give nothing of one away."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from ibexporter.analysis.link import health
from ibexporter.diagnoses import requests
from ibexporter.diagnoses.causes import BY_CODE
from ibexporter.diagnoses.facts import OPERATOR, USER
from ibexporter.diagnoses.findings import kinds
from ibexporter.model.records import Record
from ibexporter.model.snapshot import UNKNOWN_REASONS, JobView, Snapshot
from ibexporter.model.verdicts import Verdict
from ibexporter.printable import few

Severity = Literal["bad", "warn", "note"]

SUBJECTS_SHOWN = 6
STUCK = (kinds.STALLED.code, kinds.NEVER_CONNECTED.code)
SEE_THE_LOG = "See the kernel log, and journalctl -u ibexporter."


class Notice(Record, frozen=True):
    severity: Severity
    subjects: str
    code: str
    summary: str
    fix: str
    actor: str = OPERATOR


def gather(snapshot: Snapshot) -> tuple[Notice, ...]:
    """The gravest first, each kind once."""
    jobs = (notice for job in snapshot.jobs if not job.state.ended for notice in _of_job(job))
    alike: dict[str, list[Notice]] = {}
    for notice in (*jobs, *_of_node(snapshot)):
        alike.setdefault(notice.code, []).append(notice)
    merged = (
        replace(same[0], subjects=few([*dict.fromkeys(n.subjects for n in same)], SUBJECTS_SHOWN))
        for same in alike.values()
    )
    return tuple(sorted(merged, key=lambda notice: ("bad", "warn", "note").index(notice.severity)))


def _of_job(view: JobView) -> Iterator[Notice]:
    job = view.state
    name = f"Job {job.id}"
    for cause in job.causes if job.verdict is Verdict.TCP_FALLBACK else ():
        rule = BY_CODE[cause.code]
        summary = f"Fallen back to TCP.{' Probably:' * cause.inferred} {rule.summary}"
        yield Notice("bad", name, rule.code, summary, rule.fix, cause.actor)
    if job.verdict is Verdict.MIXED:
        fix = "See whether one part of the job, such as its data loader or a second library, is on TCP."
        yield Notice("warn", name, "mixed", "It has heavy TCP to its other nodes, beside RDMA.", fix, USER)
    for finding in view.findings:
        kind = kinds.KINDS[finding.code]
        summary = f"{'Probably: ' * finding.inferred}{kind.summary}"
        yield Notice(
            "bad" if kind.code in STUCK else "warn", name, kind.code, summary, kind.fix, finding.actor
        )
    for fault in job.request_faults:
        actor, fix = requests.FIXES[fault.code]
        yield Notice("warn", name, fault.code, requests.FAULTS[fault.code], fix, actor)
    if job.unknown_reason:
        why, _, fix = UNKNOWN_REASONS[job.unknown_reason].partition(". ")
        summary = f"It cannot be judged. {why.removesuffix('.')}."
        yield Notice("note", name, job.unknown_reason, summary, fix or "Nothing needs to change.")


def _of_node(snapshot: Snapshot) -> Iterator[Notice]:
    for name in snapshot.lost_devices:
        yield Notice(
            "bad",
            name,
            "adapter_lost",
            "The adapter was here, and has gone.",
            f"Drain the node. {SEE_THE_LOG}",
        )
    if (
        not snapshot.ports
        and not snapshot.lost_devices
        and not any(source.device for source in snapshot.sources)
    ):
        fix = "If it has one, find it with lspci, and load its driver, such as mlx5_ib. In a container, mount /sys."
        yield Notice(
            "note", "This node", "no_adapter", "It shows no RDMA adapter, so its jobs can only use TCP.", fix
        )
    for port in snapshot.ports:
        for problem in port.problems:
            severity: Severity = "note" if problem in health.NOTICES else "bad"
            yield Notice(severity, str(port.id), problem, health.PROBLEMS[problem], health.FIXES[problem])
        if port.bytes_status == "saturated":
            summary = "Its byte counter is stuck at its ceiling, so its traffic is unknown."
            yield Notice("warn", str(port.id), "saturated", summary, "Clear it with perfquery -R.")
    for source in snapshot.sources:
        if not source.success and source.error not in UNKNOWN_REASONS:
            summary = "The exporter cannot read it, so what is shown of it is missing or old."
            yield Notice("warn", source.device or source.name, "unreadable", summary, SEE_THE_LOG)
    for name in snapshot.unrecognised:
        summary = "It runs processes, but none of its jobs is recognised."
        yield Notice("warn", name, "unrecognised", summary, "Set jobs.cgroup_patterns in the configuration.")
