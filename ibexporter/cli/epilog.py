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

# The node stays out of use until its epilog is done.
END_SECONDS, PROMETHEUS_SECONDS = 4, 4
BAD = (Verdict.TCP_FALLBACK, Verdict.MIXED)


def main(options: Namespace) -> int:
    """A failing epilog drains its node, so only bad usage is a failure."""
    job_id = options.job_id or os.environ.get("SLURM_JOB_ID", "")
    if not job_id:
        raise UsageError("epilog needs a job's ID, or SLURM_JOB_ID")
    try:
        if (report := _final_report(as_text(job_id), options)) and (words := _words(report, options)):
            print(words, end="", flush=True)
            if report.job.state.output and report.job.state.uid is not None:
                _append(report.job.state.output, report.job.state.uid, f"\n{words}")
    except (UsageError, OSError, KeyError) as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
    return 0


def _final_report(job_id: str, options: Namespace) -> JobReport | None:
    deadline = time.monotonic() + END_SECONDS
    while (answer := asking.ask_daemon(Question("job", job_id), options)) and answer.job:
        job = answer.job.job
        # The daemon sees the end a moment later. That changes nothing for a job that was already judged.
        if job.state.ended or job.life.verdict is not Verdict.IDLE or time.monotonic() > deadline:
            return answer.job
        time.sleep(0.25)
    return None


def _words(report: JobReport, options: Namespace) -> str:
    """The whole job's story if Prometheus has it by now, or else this node's part."""
    state, words = report.job.state, io.StringIO()
    whole_job = _story(state, options) if state.output and state.hints.nodes != 1 else None
    is_whole = (
        whole_job is not None
        and len(whole_job.nodes) >= whole_job.stated_nodes
        and all(node.verdict is not Verdict.IDLE for node in whole_job.nodes)
    )
    if whole_job and whole_job.verdict in BAD and (is_whole or report.job.life.verdict not in BAD):
        here = report.job.life.causes[:1]
        # This node's report has the evidence and the commands, so it is better where it names the job's cause.
        if (
            is_whole
            and [cause.code for cause in here] == [cause.code for cause in whole_job.causes[:1]]
            and here
        ):
            job_report.show(report, words, as_json=False)
        else:
            show_whole_job(whole_job, words)
    elif report.job.life.verdict in BAD:
        job_report.show(report, words, as_json=False, knows_other_nodes=False)
    return words.getvalue()


def _story(state: JobState, options: Namespace) -> WholeJob | None:
    try:
        settings = history.read_settings(options)
        if settings.url:
            return history.look_up(
                history.connect(settings, PROMETHEUS_SECONDS), state.id, settings.cluster, "10m"
            )
    except NotFound:
        pass  # it ended before its first scrape
    except UsageError as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
    return None


def _append(path: str, uid: int, words: str) -> None:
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
            os.write(descriptor, words.encode())
    finally:
        os.close(descriptor)
