"""Jobs and their processes, as they were read."""

import re
from collections.abc import Mapping
from enum import Enum

from ibexporter.model.records import Record

# procfs gives a process's start and its CPU time in these ticks.
TICKS_PER_SECOND = 100
# A quiet job's activity is read this often, so that several readings fit into the shortest stall that is inferred.
ACTIVITY_SECONDS = 15


class SettingsFile(Record, frozen=True):
    """A stack's configuration file."""

    path: str
    prefix: str  # of the variables that it stands in for
    overrides: bool = False  # even the environment
    # Each value and its line. None if only the job's user can read the file.
    settings: dict[str, tuple[str, int]] | None = None


class Runtime(Record, frozen=True):
    """What a process was told and what it has loaded."""

    environment: dict[str, str] = {}
    mapped: tuple[str, ...] = ()  # libraries by path, shared memory by kind
    threads: tuple[str, ...] = ()
    memlock: int | None = None  # None for unlimited
    # The verbs files in its view of /dev, and whether it may open each. None if that cannot be seen.
    device_files: dict[str, bool] | None = None
    in_container: bool = False
    memlock_ceiling: int | None = None  # to which its user may raise the limit
    files: tuple[SettingsFile, ...] = ()  # the first wins


class FileRuns(Record, frozen=True):
    """Of a process with many descriptors: the long runs of them that are neither sockets nor devices."""

    count: int  # of all its descriptors
    highest: int
    runs: tuple[tuple[int, int], ...]  # each from its first number to before its second


class KnownProcess(Record, frozen=True):
    """What an earlier reading of a process found, and the next need not read again."""

    version: int = 0  # of the runtime: changes whenever that may have
    file_runs: FileRuns | None = None


class Process(Record, frozen=True):
    pid: int
    name: str = ""
    uid: int | None = None
    started: int = 0
    readable: bool = True
    network: int = 0  # the namespace's inode
    sockets: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    known: KnownProcess = KnownProcess()
    runtime: Runtime | None = None  # left out if its version has not changed
    output: str = ""  # of a batch script: the file that its standard output goes to
    is_cut_short: bool = False  # by a limit


class Activity(Record, frozen=True):
    """What a process is doing, and how much it has done since it started."""

    pid: int
    started: int
    state: str  # of its main thread: R runs, S sleeps, D is blocked, T or t is stopped
    cpu_seconds: float  # of all its threads
    io_bytes: int = 0  # read and written, on any file system
    is_frozen: bool = False  # by its cgroup


class JobActivity(Record, frozen=True):
    time: float  # monotonic
    processes: tuple[Activity, ...]


class Hints(Record, frozen=True):
    """What a job's environment says about it. The job can forge all of this."""

    nodes: int | None = None
    host_lists: tuple[str, ...] = ()
    name: str = ""
    account: str = ""
    partition: str = ""
    array_id: str = ""  # the form that users know, such as 120_7


def count(text: str) -> int | None:
    """Parses a positive number from a job's environment, and gives None for any other text."""
    return int(text) if re.fullmatch("[1-9][0-9]{0,8}", text) else None


class Pods(Record, frozen=True):
    """A Kubernetes workload's part on this node."""

    names: tuple[str, ...] = ()
    have_siblings: bool = False  # it is of a kind whose pods work together
    service_ports: frozenset[int] = frozenset()  # those that they declare


class JobReading(Record, frozen=True):
    id: str
    scheduler: str
    run: int = 0
    uid: int | None = None
    user: str = ""
    hints: Hints = Hints()
    pids: tuple[int, ...] = ()  # known even where the processes cannot be read
    processes: tuple[Process, ...] = ()
    cgroup_ids: frozenset[int] = frozenset()
    steps: Mapping[int, str] = {}  # of each process, where the scheduler has them
    output: str = ""  # the file that its batch script writes to
    is_cut_short: bool = False  # by a limit
    exempt: bool = False
    # Whether it was running before the first sample, so that its earlier bytes are not ours to count.
    predates: bool = False
    # Why its processes cannot be read, if they cannot.
    obstacle: str = ""
    pods: Pods | None = None


class RankState(Enum):
    UNKNOWN = "unknown"
    SUSPENDED = "suspended"  # every rank is stopped or frozen
    FILE_IO = "file_io"  # by any of the job's processes
    ASLEEP = "asleep"  # every rank
    ACTIVE = "active"  # some rank spins, computes or is blocked in the kernel
