"""What needs attention on a node, in words that hold for any job, and so give nothing of one away."""

from collections.abc import Iterator

from msgspec.structs import replace

from ibexporter.diagnoses import catalogue, node_checks
from ibexporter.diagnoses.entry import OPERATOR, Diagnosis, Severity
from ibexporter.model.records import Record
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.model.verdicts import Verdict
from ibexporter.printable import few

# More names than this would not fit on a line of the page.
MOST_SUBJECTS_SHOWN = 6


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
        replace(same[0], subjects=few([*dict.fromkeys(n.subjects for n in same)], MOST_SUBJECTS_SHOWN))
        for same in alike.values()
    )
    return tuple(sorted(merged, key=lambda notice: ("bad", "warn", "note").index(notice.severity)))


def _notice(subject: str, entry: Diagnosis, opening: str = "", actor: str = "") -> Notice:
    fix = entry.fix or "Nothing needs to change."
    return Notice(entry.severity, subject, entry.code, opening + entry.summary, fix, actor or entry.actor)


def _of_job(view: JobView) -> Iterator[Notice]:
    job = view.state
    name = f"Job {job.id}"
    if job.verdict is Verdict.TCP_FALLBACK:
        for cause in job.causes:
            opening = "Fallen back to TCP. Probably: " if cause.inferred else "Fallen back to TCP. "
            yield _notice(name, catalogue.CAUSES[cause.code], opening, cause.actor)
    if job.verdict is Verdict.MIXED:
        yield _notice(name, node_checks.MIXED)
    for finding in view.findings:
        yield _notice(
            name, catalogue.FINDINGS[finding.code], "Probably: " if finding.inferred else "", finding.actor
        )
    for fault in job.request_faults:
        yield _notice(name, catalogue.REQUEST_FAULTS[fault.code])
    if job.unknown_reason:
        yield _notice(name, catalogue.UNKNOWN_REASONS[job.unknown_reason], "It cannot be judged. ")


def _of_node(snapshot: Snapshot) -> Iterator[Notice]:
    for name in snapshot.lost_devices:
        yield _notice(name, node_checks.ADAPTER_LOST)
    if not (snapshot.ports or snapshot.lost_devices or any(source.device for source in snapshot.sources)):
        yield _notice("This node", node_checks.NO_ADAPTER)
    for port in snapshot.ports:
        for problem in port.problems:
            yield _notice(str(port.id), catalogue.PORT_PROBLEMS[problem])
        if port.bytes_status == "saturated":
            yield _notice(str(port.id), node_checks.SATURATED)
    for source in snapshot.sources:
        if not source.success and source.error not in catalogue.UNKNOWN_REASONS:
            yield _notice(source.device or source.name, node_checks.UNREADABLE)
    for name in snapshot.unrecognised:
        yield _notice(name, node_checks.UNRECOGNISED)
