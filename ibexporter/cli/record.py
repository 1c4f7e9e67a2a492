"""`ibexporter record FILE`: samples the node for a while, and saves the readings."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable
from typing import IO

from ibexporter.cli.setup import build_setup, start_quiet_logging
from ibexporter.errors import UsageError
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.pipeline import Pipeline
from ibexporter.printable import printable
from ibexporter.recording import private_file
from ibexporter.recording.anonymiser import write_anonymous
from ibexporter.recording.file_format import Header, RecordingReader, RecordingWriter
from ibexporter.recording.playback import Playback
from ibexporter.recording.recorder import Recorder
from ibexporter.sampler.loop import SamplingLoop
from ibexporter.sampler.node import NodeSampler, Setup

# A recording is for a fault that can be brought about, and not for keeping watch.
MOST_SECONDS = 3600
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(options: Namespace) -> int:
    if not 1 <= options.seconds <= MOST_SECONDS:
        raise UsageError(f"--seconds: give a number from 1 to {MOST_SECONDS}")
    start_quiet_logging(options)
    setup = build_setup(options)
    # Every thread inherits this, so these signals wait for `sigtimedwait` and never cut the file short.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        # The real names go only to a file that has no name itself.
        with private_file.create(options.file) as file, tempfile.TemporaryFile() as original:
            _tell(f"Recording for {options.seconds} s. Ctrl-C ends it sooner.")
            samples, snapshot = _record(setup, options.seconds, file if options.keep_names else original)
            if not options.keep_names:
                write_anonymous(original, file)
            size = file.tell()
            file.seek(0)
            _check(file, snapshot)
    except OSError as error:
        raise UsageError(f"cannot record to {options.file}: {error.strerror}") from None
    names = "It holds real names" if options.keep_names else "Names, paths and addresses are replaced"
    whose = " Only your own jobs are in it." if os.geteuid() else ""
    _tell(f"Wrote {options.file}: {samples} samples in {size / 1000:.0f} kB. {names}.{whose}")
    return 0


def _record(setup: Setup, seconds: int, file: IO[bytes]) -> tuple[int, Snapshot]:
    """Returns the number of samples, and what the analysis made of the last."""
    uid = os.geteuid()
    header = Header(socket.gethostname(), setup.config.peers, os.uname().release, own_jobs_only=uid != 0)
    writer = RecordingWriter(file, header)
    sampler = NodeSampler(setup)
    recorder = Recorder(sampler, writer, uid)
    pipeline = Pipeline(recorder, setup.config)
    # It samples each second, as the daemon does while somebody watches.
    sampling = SamplingLoop(pipeline, setup.config, lambda snapshot: None, needed_at=time.monotonic)
    sampling.start()
    end = time.monotonic() + seconds
    while not recorder.failure and not writer.is_full and (left := end - time.monotonic()) > 0:
        if signal.sigtimedwait(STOP_SIGNALS, min(left, 1)):
            break
    sampling.stop(timeout_seconds=None)
    sampler.close()
    if recorder.failure:
        raise recorder.failure
    if writer.is_full:
        _tell("The recording has reached its largest size, and ends here.")
    writer.finish()
    return writer.samples, pipeline.snapshot


def _check(written: IO[bytes], live: Snapshot) -> None:
    """Plays the file back, since an unusual name may matter in a way that its pseudonym does not show."""
    try:
        replayed = Playback(RecordingReader(written, "the recording")).snapshot
    except UsageError as error:
        _tell(f"The file is whole, and shows a fault: {error}")
        return
    if _outcomes(replayed.jobs) != _outcomes(live.jobs):
        _tell(
            "A replay of this file differs from what was seen live. Please say so, or record with --keep-names."
        )


def _outcomes(jobs: Iterable[JobView]) -> list[tuple[object, ...]]:
    return [
        (
            job.life.verdict,
            [cause.code for cause in job.life.causes],
            sum(sum(row.bytes) for row in job.rdma),
            sum(sum(row.bytes) for row in job.tcp if row.peer == "job"),
        )
        for job in jobs
    ]


def _tell(message: str) -> None:
    """After a hang-up nobody is there to read it, which must not cost the file."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr)
