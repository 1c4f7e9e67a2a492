"""Everything known about the node at one moment. Metrics, pages and reports are views of this."""

from collections.abc import Collection, Mapping, Sequence

from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, Link, PortId, PortInfo, Tables
from ibexporter.model.readings import OwnProcess, SourceStatus
from ibexporter.model.records import MaybePair, Pair, Record
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import Hints, Runtime

Rates = tuple[float, float]


class PortState(Record, frozen=True):
    """The part of a port that seldom changes."""

    id: PortId
    device: Device
    info: PortInfo
    link: Link
    tables: Tables = Tables()
    bytes_status: str = "available"
    lanes_status: str = "unsupported"
    congestion_status: str = "no_counter"
    ipoib_status: str = ""
    saturated: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()


class LaneBytes(Record, frozen=True):
    port: PortId
    kind: str  # `vl`, `sl` or `priority`
    lane: str
    bytes: Pair


class PortTraffic(Record, frozen=True):
    id: PortId
    bytes: MaybePair = (None, None)
    rates: Rates | None = None
    peaks: Rates | None = None
    band_seconds: tuple[tuple[float, ...], tuple[float, ...]] = ((), ())
    unattributed: Mapping[str, Pair] = {}
    pending: Pair = (0, 0)
    lanes: tuple[LaneBytes, ...] = ()  # between the last two sweeps


class CounterValues(Record, frozen=True):
    """In the metrics' units, for a port or, with no port number, for a whole device."""

    id: PortId
    values: Mapping[Counter, float]


class RdmaBytes(Record, frozen=True):
    port: PortId
    attribution: str
    bytes: Pair
    rates: Rates = (0, 0)


class Delays(Record, frozen=True):
    """A job's share of a port's transmit wait and pause time, and the port's totals while the job used it."""

    port: PortId
    wait_ticks: float = 0
    pause_seconds: float = 0
    port_wait_ticks: float = 0
    port_pause_seconds: float = 0


class TcpBytes(Record, frozen=True):
    peer: str  # `job` or `external`
    interface: str
    kind: str  # of interface: `ipoib`, `roce` or `ethernet`
    bytes: Pair
    rates: Rates = (0, 0)


class Finding(Record, frozen=True):
    """A cause of fallback, a fault in what a job asked of the fabric, or a reason why it is slow."""

    code: str
    evidence: str
    fix: str
    actor: str  # `user` or `operator`
    commands: tuple[str, ...] = ()  # shell lines that apply the fix
    inferred: bool = False  # it fits, but was not seen
    confirm: str = ""  # the command that would show it


class JobSetup(Record, frozen=True):
    """What causes are found from."""

    stacks: Sequence[str]
    runtime: Runtime
    ports: Sequence[PortState]
    holds_device: bool
    has_own_network: bool = False  # a namespace, in which it sees other GIDs and interfaces than the daemon


class Requested(Record, frozen=True):
    setting: str  # `pkey`, `service_level` or `traffic_class`
    value: str  # always a number
    variable: str
    lane: str = ""  # the one that a service level maps to


class JobState(Record, frozen=True):
    """The part of a job that seldom changes."""

    id: str
    scheduler: str
    first_seen: float
    uid: int | None = None
    user: str = ""
    hints: Hints = Hints()
    ended: bool = False
    is_partial: bool = False  # it began before the daemon did
    output: str = ""  # the file that its batch script writes to
    verdict: Verdict = Verdict.IDLE
    unknown_reason: str = ""
    ports: tuple[PortId, ...] = ()
    stacks: tuple[str, ...] = ()
    can_hide: bool = False  # its queue pairs, on a device that allows it
    ucx_avoids_devx: bool = False
    ranks: int = 0
    ranks_on_shared_memory: int = 0
    causes: tuple[Finding, ...] = ()
    requested: tuple[Requested, ...] = ()
    request_faults: tuple[Finding, ...] = ()
    findings: tuple[str, ...] = ()
    pods: tuple[str, ...] = ()

    def private_labels(self, shown: Collection[str]) -> dict[str, str]:
        """Those that the site has opted in to."""
        labels = {"user": self.user, "account": self.hints.account, "name": self.hints.name}
        return {label: value for label, value in labels.items() if label in shown}


class JobStep(Record, frozen=True):
    """One set of ranks, from its start until it has gone."""

    name: str  # the scheduler's, if it has steps
    verdict: Verdict
    seconds: float
    rdma_bytes: int  # both directions together
    tcp_bytes: int  # to and from its peers
    causes: tuple[Finding, ...] = ()


class JobLife(Record, frozen=True):
    """Since the job was first seen."""

    verdict: Verdict = Verdict.IDLE
    causes: tuple[Finding, ...] = ()
    seconds: Mapping[Verdict, float] = {}
    fallback_seconds: tuple[tuple[str, str, float], ...] = ()  # by main cause and actor
    steps: tuple[JobStep, ...] = ()
    steps_left_out: int = 0


class JobView(Record, frozen=True):
    state: JobState
    life: JobLife = JobLife()
    seconds: float = 0  # since it was first seen, until it ended
    rdma: tuple[RdmaBytes, ...] = ()
    possible: tuple[RdmaBytes, ...] = ()  # shared bytes that could be its own
    packets: tuple[tuple[PortId, Pair], ...] = ()
    lanes: tuple[LaneBytes, ...] = ()
    delays: tuple[Delays, ...] = ()
    tcp: tuple[TcpBytes, ...] = ()
    peers: tuple[str, ...] = ()  # the first few
    link_errors: tuple[tuple[PortId, str, int], ...] = ()
    # Each port has the job's highest rate, the link's stated rate and the link's data rate.
    peaks: tuple[tuple[PortId, float, float, float], ...] = ()
    port_problems: tuple[tuple[PortId, str, float], ...] = ()  # and their seconds
    first_traffic_after: float | None = None
    quiet_seconds: float | None = None
    findings: tuple[Finding, ...] = ()  # now
    past_findings: tuple[tuple[Finding, float], ...] = ()  # as each last stood, and its seconds so far
    # Of its last fallback, if they lack files that only its user can read.
    incomplete_setup: JobSetup | None = None


class Snapshot(Record, frozen=True):
    wall_time: float = 0
    devices: tuple[Device, ...] = ()
    lost_devices: tuple[str, ...] = ()
    ports: tuple[PortState, ...] = ()
    traffic: tuple[PortTraffic, ...] = ()
    counters: tuple[CounterValues, ...] = ()
    jobs: tuple[JobView, ...] = ()
    sources: tuple[SourceStatus, ...] = ()
    unrecognised: Mapping[str, int] = {}
    jobs_over_limit: int = 0
    process: OwnProcess = OwnProcess()
    simulated: bool = False
    has_refused_config: bool = False
    node: str = ""  # if it is not this host
