"""What the sampler gives the analysis, and what the analysis asks of it in return."""

import math
from collections.abc import Mapping, Sequence

from ibexporter.model.hardware import DeviceReading
from ibexporter.model.networking import NetworkReading
from ibexporter.model.records import Record
from ibexporter.model.usage import Watch
from ibexporter.model.workload import JobActivity, JobReading, Runtime


class SourceStatus(Record, frozen=True):
    name: str
    device: str = ""
    success: bool = True
    stale: bool = False
    duration: float = 0
    age: float = 0
    errors: int = 0
    error: str = ""


class OwnProcess(Record, frozen=True):
    started: float = 0
    cpu_seconds: float = 0
    resident_bytes: int = 0


class Readings(Record, frozen=True):
    time: float  # monotonic
    wall_time: float
    devices: Sequence[DeviceReading] = ()  # those read since the last sample
    present: frozenset[str] = frozenset()  # every device there is, read or not
    jobs: Sequence[JobReading] = ()
    outsiders: Mapping[int, Runtime] = {}  # those that could be read
    # By namespace. None stands for one that is watched but was not read this time.
    networks: Mapping[int, NetworkReading | None] = {}
    own_network: int = 0
    names: Mapping[bytes, str] = {}  # "" for an address that has none
    sources: Sequence[SourceStatus] = ()
    unrecognised: Mapping[str, int] = {}
    jobs_over_limit: int = 0
    process: OwnProcess = OwnProcess()
    simulated: bool = False
    excluded: frozenset[str] = frozenset()  # devices that the configuration leaves out
    activities: Mapping[str, JobActivity] = {}  # the latest, of the jobs in `ReadRequests.activities`


class ReadRequests(Record, frozen=True):
    watches: Mapping[str, Watch] = {}  # by device
    outsiders: frozenset[int] = frozenset()  # processes outside any job that use a device
    names: tuple[bytes, ...] = ()
    tables: bool = False
    sweeps: frozenset[str] = frozenset()  # the devices whose slower counters should be read now
    pause: float = math.inf  # the longest that the next sample should wait
    socket_pause: float = 0  # the shortest that the next reading of the sockets need wait
    activities: frozenset[str] = frozenset()  # the jobs whose processes' activity should be read


class Pace(Record, frozen=True):
    """How long the next sample can wait, unless a job or a user of a device comes or goes."""

    seconds: float
    reason: str  # This completes "because ...".
