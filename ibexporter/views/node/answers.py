"""Answers a command's question from a snapshot, with only what the caller may see.

The commands `job`, `top` and `doctor` send a `Question` to the daemon's Unix socket, and get an `Answer` back.
"""

import socket
from typing import Literal

from msgspec.structs import replace

from ibexporter.model.readings import SourceStatus
from ibexporter.model.records import Record
from ibexporter.model.snapshot import JobView, PortState, Snapshot
from ibexporter.views.node import overview
from ibexporter.views.node.overview import Overview


class Question(Record, frozen=True):
    about: Literal["job", "overview", "node"]
    job_id: str = ""


class JobReport(Record, frozen=True):
    node: str
    simulated: bool
    job: JobView
    ports: tuple[PortState, ...]  # The job has, or may have, moved bytes on these.


class NodeReport(Record, frozen=True):
    ports: tuple[PortState, ...]
    sources: tuple[SourceStatus, ...]
    unrecognised: dict[str, int]  # This counts, by scheduler, the processes whose job could not be found.
    unknown_reasons: tuple[str, ...]  # These say why running jobs have the verdict `unknown`.


class Answer(Record, frozen=True, omit_defaults=True):
    job: JobReport | None = None
    overview: Overview | None = None
    node: NodeReport | None = None
    refusal: str = ""


def answer(
    question: Question,
    snapshot: Snapshot,
    caller_uid: int,
    shown_labels: tuple[str, ...] = (),
    age: float = 0,
) -> Answer:
    """`shown_labels` are the job labels that the site has made public, and `age` is the snapshot's, in seconds."""
    if question.about == "overview":
        return Answer(
            overview=overview.summarise(snapshot, ("user", "name") if caller_uid == 0 else shown_labels, age)
        )
    if question.about == "node":
        reasons = tuple(
            sorted({job.state.unknown_reason for job in snapshot.jobs if not job.state.ended} - {""})
        )
        return Answer(node=NodeReport(snapshot.ports, snapshot.sources, dict(snapshot.unrecognised), reasons))
    return _about_job(question.job_id, snapshot, caller_uid)


def report_on(job: JobView, snapshot: Snapshot) -> JobReport:
    used = {row.port for row in (*job.rdma, *job.possible)}
    ports = tuple(port for port in snapshot.ports if port.id in used)
    return JobReport(snapshot.node or socket.gethostname(), snapshot.simulated, job, ports)


def _about_job(job_id: str, snapshot: Snapshot, caller_uid: int) -> Answer:
    visible = [job for job in snapshot.jobs if caller_uid in (0, job.state.uid) or snapshot.simulated]
    if not job_id:
        # Ended jobs come last, the latest at the end.
        matches = [job for job in visible if not job.state.ended] or visible[-1:]
    else:
        matches = [job for job in snapshot.jobs if job.state.id == job_id]
        if matches and matches[0].state.uid is None and caller_uid != 0:
            # None of the job's processes has been read, so its user is unknown. Only its peers' addresses are private.
            return Answer(job=report_on(replace(matches[0], peers=()), snapshot))
        # An array ID comes from the job's own environment, so it counts only among the jobs that the caller may see.
        # PBS users leave out the server's name, as in 123 for 123.server.
        matches = matches or [
            job for job in visible if job_id in (job.state.hints.array_id, job.state.id.partition(".")[0])
        ]
    if not matches:
        return Answer(refusal=f"no job {job_id} on this node" if job_id else "you have no job on this node")
    if len(matches) > 1:
        return Answer(refusal=f"name one of these jobs: {', '.join(job.state.id for job in matches[:20])}")
    if matches[0] not in visible:
        return Answer(refusal=f"job {job_id} is not yours; only its owner and root may see its report")
    return Answer(job=report_on(matches[0], snapshot))
