"""`ibexporter epilog`: tells the owner of a job that fell back, in the job's own output."""

import io
import os
import pwd
import stat
import sys
import time
from argparse import Namespace

from ibexporter.cli import asking, history
from ibexporter.cluster.job_history import WholeJob
from ibexporter.errors import NotFound, UsageError
from ibexporter.kernel.files import as_text
from ibexporter.model.snapshot import JobState
from ibexporter.model.verdicts import Verdict
from ibexporter.printable import printable
from ibexporter.views.job.text_report import show_whole_job
from ibexporter.views.node import job_report
from ibexporter.views.node.answers import JobReport, Question

# The node stays out of use until its epilog is done, so the waits for the daemon and for Prometheus are short.
JOB_END_TIMEOUT_SECONDS = 4
PROMETHEUS_TIMEOUT_SECONDS = 4
REPORTED_VERDICTS = (Verdict.TCP_FALLBACK, Verdict.MIXED)


def main(options: Namespace) -> int:
    """A failing epilog drains its node, so only bad usage is a failure."""
    job_id = options.job_id or os.environ.get("SLURM_JOB_ID", "")
    if not job_id:
        raise UsageError("epilog needs a job's ID, or SLURM_JOB_ID")
    try:
        if (report := _final_report(as_text(job_id), options)) and (message := _message(report, options)):
            print(message, end="", flush=True)
            if report.job.state.output and report.job.state.uid is not None:
                _append(report.job.state.output, report.job.state.uid, f"\n{message}")
    except (UsageError, OSError, KeyError) as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
    return 0


def _final_report(job_id: str, options: Namespace) -> JobReport | None:
    deadline = time.monotonic() + JOB_END_TIMEOUT_SECONDS
    while (answer := asking.ask_daemon(Question("job", job_id), options)) and answer.job:
        job = answer.job.job
        # The daemon sees the end a moment later. That changes nothing for a job that has a verdict.
        if job.state.ended or job.life.verdict is not Verdict.IDLE or time.monotonic() > deadline:
            return answer.job
        time.sleep(0.25)
    return None


def _message(report: JobReport, options: Namespace) -> str:
    """Returns the report of the whole job if Prometheus has it by now, or else of this node's part, or nothing."""
    state, message = report.job.state, io.StringIO()
    whole_job = _look_up_whole_job(state, options) if state.output and state.hints.nodes != 1 else None
    is_whole = (
        whole_job is not None
        and len(whole_job.nodes) >= whole_job.stated_nodes
        and all(node.verdict is not Verdict.IDLE for node in whole_job.nodes)
    )
    if (
        whole_job
        and whole_job.verdict in REPORTED_VERDICTS
        and (is_whole or report.job.life.verdict not in REPORTED_VERDICTS)
    ):
        own_causes, job_causes = report.job.life.causes, whole_job.causes
        # This node's report has the evidence and the commands, so it is better where it names the job's cause.
        if is_whole and own_causes and job_causes and own_causes[0].code == job_causes[0].code:
            job_report.show(report, message, as_json=False)
        else:
            show_whole_job(whole_job, message)
    elif report.job.life.verdict in REPORTED_VERDICTS:
        job_report.show(report, message, as_json=False, knows_other_nodes=False)
    return message.getvalue()


def _look_up_whole_job(state: JobState, options: Namespace) -> WholeJob | None:
    try:
        settings = history.read_settings(options)
        if settings.url:
            return history.look_up(
                history.connect(settings, PROMETHEUS_TIMEOUT_SECONDS), state.id, settings.cluster, "10m"
            )
    except NotFound:
        pass  # The job ended before its first scrape.
    except UsageError as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
    return None


def _append(path: str, uid: int, message: str) -> None:
    """The user chose the path, so it is opened with the user's rights, never with root's."""
    if uid != os.getuid():
        user = pwd.getpwuid(uid)
        gid = int(os.environ.get("SLURM_JOB_GID", user.pw_gid))
        os.initgroups(user.pw_name, gid)
        os.setgid(gid)
        os.setuid(uid)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.write(descriptor, message.encode())
    finally:
        os.close(descriptor)
