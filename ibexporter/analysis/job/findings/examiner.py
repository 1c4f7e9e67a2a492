"""Looks at one job every few seconds, and keeps what it has found over the job's life."""

from collections.abc import Iterator, Mapping

from ibexporter.analysis.job.causes.case import Case
from ibexporter.analysis.job.findings import kinds, ports
from ibexporter.analysis.job.findings.loads import Fabric
from ibexporter.analysis.job.findings.progress import EXPLAINED_CONNECT_SECONDS, Progress
from ibexporter.analysis.job.findings.settings import from_settings
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, Pair, Record
from ibexporter.model.snapshot import Finding
from ibexporter.model.usage import Outsider

EVERY_SECONDS = 5
# More than making connections takes, and so a sign that a job uses a port, or that storage is at work.
REAL_BYTES = 1 << 20
# In bytes a second. Above this a job is still exchanging messages, however light.
KEEP_ALIVE_RATE = 1000
# Listing queue pairs takes a few samples.
LISTING_SECONDS = 10


class Moved(Record, frozen=True):
    """By a job, so far."""

    rdma: Mapping[PortId, Pair] = {}  # with what may be its own
    by_ranks: int = 0  # over TCP, to its other nodes
    elsewhere: int = 0  # over TCP

    @property
    def received(self) -> int:
        return sum(amount[RX] for amount in self.rdma.values())


class Subject(Record, frozen=True):
    id: str
    case: Case
    pids: frozenset[int]
    ranks: int
    moved: Moved
    spans_nodes: bool
    has_resources: bool
    undecided: int  # bytes that may yet prove to be its own


class Examiner:
    def __init__(self, now: float, predates: bool) -> None:
        self.current: tuple[Finding, ...] = ()
        self.wants_states = False  # of its queue pairs
        self.wants_activity = False  # of its processes
        self.progress = Progress(now)
        self._past: dict[str, tuple[Finding, float]] = {}
        # Time under a finding that a later start or resumption would disprove.
        self._provisional: dict[str, tuple[Finding, float]] = {}
        self._looked_at = now
        self._moved = self._before_step = Moved()
        self._may_have_connected = predates

    @property
    def lasting(self) -> tuple[tuple[Finding, float], ...]:
        """Each as it last stood, with its seconds."""
        return tuple(self._past[code] for code in kinds.KINDS if code in self._past)

    def next_step(self, now: float, moved: Moved, follows_ranks: bool) -> None:
        for finding, seconds in self._provisional.values():
            self._keep(self._past, finding, seconds)
        self._provisional, self.current, self.wants_states = {}, (), False
        self.progress = Progress(now)
        # New ranks may have exchanged their first messages before they were seen.
        if follows_ranks:
            self._before_step, self._may_have_connected = moved, False

    def look(self, now: float, subject: Subject, fabric: Fabric) -> None:
        found: dict[str, Finding] = {}
        for finding in self._find(now, subject, fabric):
            found.setdefault(finding.code, finding)
        self.current = tuple(found[code] for code in kinds.KINDS if code in found)
        self._provisional = {code: entry for code, entry in self._provisional.items() if code in found}
        for finding in self.current:
            may_pass = finding.inferred and finding.code in (kinds.STALLED.code, kinds.NEVER_CONNECTED.code)
            self._keep(self._provisional if may_pass else self._past, finding, now - self._looked_at)
        self._looked_at, self._moved = now, subject.moved

    @staticmethod
    def _keep(record: dict[str, tuple[Finding, float]], finding: Finding, seconds: float) -> None:
        record[finding.code] = finding, seconds + record.get(finding.code, (finding, 0))[1]

    def _find(self, now: float, subject: Subject, fabric: Fabric) -> Iterator[Finding]:
        case, moved, before = subject.case, subject.moved, self._before_step
        self.wants_states = False
        if not subject.spans_nodes or not (subject.ranks or case.holds_device):
            return
        used = {
            port
            for port, amount in moved.rdma.items()
            if sum(amount) - sum(before.rdma.get(port, ())) > REAL_BYTES
        }
        storage = (max(fabric.loads[port].of(Outsider.KERNEL)) for port in used if port in fabric.loads)
        is_busy = moved.elsewhere - self._moved.elsewhere > REAL_BYTES or max(storage, default=0) > REAL_BYTES
        has_storage = any(usage.modules for usage in fabric.usages.values())
        light = (
            moved.by_ranks
            - self._moved.by_ranks
            + (moved.received - self._moved.received) * (not has_storage)
        )
        is_busy |= subject.undecided > REAL_BYTES or light > KEEP_ALIVE_RATE * (now - self._looked_at)
        yield from self.progress.stalled(now, case, used, is_busy)

        # Ranks that set up RDMA still meet over TCP.
        has_met = moved.by_ranks - before.by_ranks > REAL_BYTES * subject.has_resources
        received = moved.received - before.received
        # On a port with storage, its pings can pass for a job's first messages.
        pings = REAL_BYTES * has_storage
        is_silent = not (self._may_have_connected or has_met) and received <= pings
        if subject.ranks and is_silent and subject.undecided <= REAL_BYTES:
            self.wants_states = now - self.progress.began >= EXPLAINED_CONNECT_SECONDS - LISTING_SECONDS
            yield from self.progress.never_connected(now, case, subject.pids, fabric, is_plain=not received)
        if subject.has_resources:
            yield from from_settings(case)
        yield from ports.sick_link(case, used)
        yield from ports.under_load(subject.id, subject.ranks, case, fabric.loads)
