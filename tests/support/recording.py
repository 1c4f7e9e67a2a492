"""Records a simulated node in memory, and plays it back."""

import gzip
import io

from ibexporter.config import Config, Peers
from ibexporter.demo.stand_in import DemoSampler
from ibexporter.pipeline import Pipeline
from ibexporter.recording.anonymiser import write_anonymous
from ibexporter.recording.file_format import Header, RecordingReader, RecordingWriter
from ibexporter.recording.playback import Playback
from ibexporter.recording.recorder import Recorder


class Recording:
    """From now on, the simulation's samples pass through a recorder, and into a new analysis."""

    def __init__(self, simulation, uid=0, **peers):
        self._file = io.BytesIO()
        self._writer = RecordingWriter(self._file, Header("gpu01", Peers(**peers), own_jobs_only=uid != 0))
        recorder = Recorder(simulation, self._writer, uid)
        simulation.pipeline = Pipeline(recorder, Config(peers=Peers(**peers)), "gpu01")

    def finish(self):
        self._writer.finish()
        return self._file.getvalue()


def record_demo(seconds, index=0):
    """Returns the file and the last live snapshot. The node has nine ports."""
    node = DemoSampler(Config(), 1000, index, 4)
    recording = Recording(node)
    for _ in range(seconds):
        node.tick()
    return recording.finish(), node.snapshot


def anonymous(data):
    file = io.BytesIO()
    write_anonymous(io.BytesIO(data), file)
    return file.getvalue()


def reader(data):
    return RecordingReader(io.BytesIO(data), "FILE")


def play(data):
    return Playback(reader(data))


def text_of(data):
    return gzip.decompress(data).decode()


def outcomes(snapshot):
    return [
        (
            job.life.verdict,
            [cause.code for cause in job.life.causes],
            [finding.code for finding in (*job.findings, *job.state.request_faults)],
            sorted((row.attribution, row.bytes) for row in job.rdma),
            sorted((row.peer, row.kind, row.bytes) for row in job.tcp),
        )
        for job in snapshot.jobs
    ]
