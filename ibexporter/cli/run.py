"""`ibexporter run -- COMMAND`"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from ibexporter.analysis.job.profile import LAUNCHERS
from ibexporter.cli.setup import build_setup, start_quiet_logging
from ibexporter.errors import UsageError
from ibexporter.kernel.files import as_text
from ibexporter.kernel.procfs import read_status
from ibexporter.model.snapshot import JobState, JobView, Snapshot
from ibexporter.model.verdicts import Verdict
from ibexporter.printable import printable
from ibexporter.report import job_report
from ibexporter.report.answers import report_on
from ibexporter.sampler.loop import SamplingLoop
from ibexporter.sampler.node import NodeSampler
from ibexporter.schedulers.command import CommandFinder

PR_SET_CHILD_SUBREAPER = 36
FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
# Python ignores these, and a child would inherit that.
RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)
LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
LAST_EVENTS_SECONDS = 0.2


def main(options: Namespace) -> int:
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command or not command[0]:
        raise UsageError("run needs a command: ibexporter run -- mpirun ...")
    launcher, local_rank = _launcher()
    if local_rank:
        # The node's first task reports for all of them.
        _become(command)
    start_quiet_logging(options)
    setup = build_setup(options, without={"mad", "ethtool"})
    try:
        output = open(options.output, "a") if options.output else sys.stderr  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"--output: {options.output}: {error.strerror}") from None

    name = as_text(os.path.basename(command[0]))
    root = os.getppid() if launcher else os.getpid()
    finder = CommandFinder(setup.procfs.path, root, name, command, is_slurm_task=launcher == "slurmstepd")
    # Processes that detach from their parents stay in sight.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Threads inherit the mask, so it is set before there are any.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
    sampler = NodeSampler(setup, finder.find)
    sampler.sample(time.monotonic())
    child = _spawn(command, mask)
    finder.is_running = True
    sampling = SamplingLoop(sampler, 1, lambda snapshot: None)
    sampling.start()
    status = _wait(child)
    sampling.stop()

    time.sleep(LAST_EVENTS_SECONDS)
    finder.is_running = False
    sampler.hurry()
    snapshot = sampler.sample(time.monotonic())
    job = _outcome(snapshot, name)
    with contextlib.suppress(OSError):
        job_report.show(report_on(job, snapshot), output, options.json)
    if status == 0 and options.fail_on_fallback and job.life.verdict is Verdict.TCP_FALLBACK:
        return 1
    return _exit_like(status)


def _launcher() -> tuple[str, int]:
    """If srun or mpirun has started this as one of its tasks: its name, and the task's number on this node."""
    parent = read_status("/proc", os.getppid())
    number = next(filter(None, map(os.environ.get, LOCAL_RANKS)), "")
    is_task = parent and LAUNCHERS.fullmatch(parent.name) and number.isdecimal()
    return (parent.name, int(number)) if parent and is_task else ("", 0)


def _become(command: Sequence[str]) -> NoReturn:
    for number in RESTORED:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        _cannot_start(command, error)


def _spawn(command: Sequence[str], mask: Iterable[int]) -> int:
    try:
        return os.posix_spawnp(command[0], list(command), os.environ, setsigmask=mask, setsigdef=RESTORED)
    except OSError as error:
        _cannot_start(command, error)


def _cannot_start(command: Sequence[str], error: OSError) -> NoReturn:
    """With a shell's exit status."""
    print(f"ibexporter: {printable(command[0])}: {error.strerror}", file=sys.stderr)
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _wait(child: int) -> int:
    """The child's exit code, or its signal negated."""
    while True:
        received = signal.sigwaitinfo({*FORWARDED, signal.SIGCHLD})
        if received.si_signo == signal.SIGCHLD:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    return os.waitstatus_to_exitcode(ended[1])
        elif received.si_code <= 0:  # from a process; the terminal's have reached the child already
            os.kill(child, received.si_signo)


def _exit_like(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child has left its own
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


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
