"""`ibexporter run -- COMMAND`: runs a command, samples it as a job, and prints its report."""

import contextlib
import logging
import os
import sys
import time
from argparse import Namespace

from msgspec.structs import replace

from ibexporter.cli.child import Child, become, exit_like
from ibexporter.cli.setup import build_setup, start_quiet_logging
from ibexporter.errors import UsageError
from ibexporter.kernel.files import as_text
from ibexporter.kernel.procfs import read_status
from ibexporter.model.profile import LAUNCHERS
from ibexporter.model.snapshot import JobState, JobView, Snapshot
from ibexporter.model.verdicts import Verdict
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.loop import SamplingLoop
from ibexporter.sampler.node import NodeSampler
from ibexporter.schedulers.command import CommandFinder
from ibexporter.views.node import job_report
from ibexporter.views.node.answers import report_on

log = logging.getLogger(__name__)

LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# The kernel reports closed sockets a moment after the command has gone. This delays the exit by as much.
LAST_EVENTS_SECONDS = 0.2


def main(options: Namespace) -> int:
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command or not command[0]:
        raise UsageError("run needs a command: ibexporter run -- mpirun ...")
    launcher, local_rank = _launcher()
    if local_rank:
        # The node's first task reports for all of them.
        return become(command)
    start_quiet_logging(options)
    setup = build_setup(options, without={"mad", "ethtool"})
    try:
        output = open(options.output, "a") if options.output else sys.stderr  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"--output: {options.output}: {error.strerror}") from None

    name = as_text(os.path.basename(command[0]))
    root = os.getppid() if launcher else os.getpid()
    finder = CommandFinder(setup.procfs.path, root, name, command, is_slurm_task=launcher == "slurmstepd")
    child = Child(command)
    sampler = NodeSampler(setup, finder.find)
    pipeline = Pipeline(sampler, setup.config)
    pipeline.sample(time.monotonic())
    # Nothing announces the command's ranks, so every sample that may be taken is needed.
    sampling = SamplingLoop(pipeline, setup.config, lambda snapshot: None, needed_at=time.monotonic)
    if not child.start():
        return exit_like(child.wait())
    finder.is_running = True
    sampling.start()
    status = child.wait()
    sampling.stop()

    time.sleep(LAST_EVENTS_SECONDS)
    finder.is_running = False
    sampler.read_sockets_next()
    try:
        snapshot = pipeline.sample(time.monotonic())
        job = _outcome(snapshot, name)
        if status == 0 and options.fail_on_fallback and job.life.verdict is Verdict.TCP_FALLBACK:
            status = 1
        job_report.show(report_on(job, snapshot), output, options.json)
    except Exception as error:  # The command's status must get through.
        log.error("cannot give the report: %s", error)
        with contextlib.suppress(OSError):
            output.close()  # Otherwise Python would try to write it again as it exits.
    return exit_like(status)


def _launcher() -> tuple[str, int]:
    """If srun or mpirun has started this as one of its tasks: its name, and the task's number on this node."""
    parent = read_status("/proc", os.getppid())
    number = next(filter(None, map(os.environ.get, LOCAL_RANK_VARIABLES)), "")
    is_task = parent and LAUNCHERS.fullmatch(parent.name) and number.isdecimal()
    return (parent.name, int(number)) if parent and is_task else ("", 0)


def _outcome(snapshot: Snapshot, name: str) -> JobView:
    job = (
        snapshot.jobs[0]
        if snapshot.jobs
        else JobView(JobState(name, "command", snapshot.wall_time, ended=True))
    )
    if job.state.ranks or job.life.verdict not in (Verdict.IDLE, Verdict.LOCAL_ONLY, Verdict.UNKNOWN):
        return job
    state = replace(job.state, verdict=Verdict.UNKNOWN, unknown_reason="no_rank")
    return replace(job, state=state, life=replace(job.life, verdict=Verdict.UNKNOWN))
