"""Looks at one job every few seconds, and keeps what it has found over the job's life."""

from collections.abc import Collection, Iterator, Mapping

from ibexporter.analysis.job.ranks import RankActivity
from ibexporter.analysis.link.loads import FabricUse
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.findings import kinds, ports
from ibexporter.diagnoses.findings.progress import Progress
from ibexporter.diagnoses.findings.settings import from_settings
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, TX, Pair, Record
from ibexporter.model.snapshot import Finding
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import JobActivity

EVERY_SECONDS = 5
# More than making connections takes, and so a sign that a job uses a port, or that storage is at work.
REAL_BYTES = 1 << 20
# In bytes a second. Above this a job is still exchanging messages, however light.
KEEP_ALIVE_RATE = 1000
# vLLM and SGLang give their processes these names. They may spin while they wait for a request.
POLLING_SERVERS = ("VLLM::", "sglang::")


class JobBytes(Record, frozen=True):
    """By a job, so far."""

    rdma: Mapping[PortId, Pair] = {}  # with what may be its own
    proven: int = 0  # of those, what is surely its own
    by_ranks: int = 0  # over TCP, to its other nodes
    elsewhere: int = 0  # over TCP

    @property
    def sent(self) -> int:
        return sum(amount[TX] for amount in self.rdma.values())

    @property
    def received(self) -> int:
        return sum(amount[RX] for amount in self.rdma.values())


class Subject(Record, frozen=True):
    id: str
    facts: JobFacts
    pids: frozenset[int]
    ranks: tuple[int, ...]  # their PIDs
    moved: JobBytes
    spans_nodes: bool
    has_resources: bool
    undecided: int  # bytes that may yet prove to be its own
    is_on_tcp: bool
    is_server: bool
    activity: JobActivity | None


class FindingTracker:
    def __init__(self, now: float, predates: bool) -> None:
        self.current: tuple[Finding, ...] = ()
        self.wants_states = False  # of its queue pairs
        self.wants_activity = False  # of its processes
        self.progress = Progress(now)
        self._activity = RankActivity()
        self._used_ports: set[PortId] = set()
        self._has_proven_use = False  # of any port
        self._past: dict[str, tuple[Finding, float]] = {}
        # Time under a finding that a later start or resumption would disprove.
        self._provisional: dict[str, tuple[Finding, float]] = {}
        self._looked_at = now
        self._moved = self._before_step = JobBytes()
        self._may_have_connected = predates

    @property
    def lasting(self) -> tuple[tuple[Finding, float], ...]:
        """Each as it last stood, with its seconds."""
        return tuple(self._past[code] for code in kinds.KINDS if code in self._past)

    def next_step(self, now: float, moved: JobBytes, follows_ranks: bool) -> None:
        for finding, seconds in self._provisional.values():
            self._keep(self._past, finding, seconds)
        self._provisional, self.current, self.wants_states = {}, (), False
        self.progress, self._activity = Progress(now), RankActivity()
        # New ranks may have exchanged their first messages before they were seen.
        if follows_ranks:
            self._before_step, self._may_have_connected = moved, False
            self._used_ports, self._has_proven_use = set(), False

    def look(self, now: float, subject: Subject, fabric: FabricUse) -> None:
        if subject.activity and self.wants_activity:
            self._activity.see(subject.activity, subject.ranks or subject.pids)
        else:
            self._activity = RankActivity()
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

    def _find(self, now: float, subject: Subject, fabric: FabricUse) -> Iterator[Finding]:
        facts, moved, before, progress = subject.facts, subject.moved, self._before_step, self.progress
        self.wants_states = self.wants_activity = False
        if not subject.spans_nodes or not (subject.ranks or facts.holds_device):
            return
        self._note_use(now, moved, fabric)
        used = self._used_ports
        # NCCL opens every adapter, but makes queue pairs only for peers that NVLink does not reach.
        avoids_fabric = facts.uses_nccl and not (self._has_proven_use or fabric.queue_pairs(subject.pids))
        is_busy = subject.is_server or self._is_busy(now, subject, fabric, used)
        progress.see_ranks(now, self._activity.doing, is_busy)
        if subject.is_on_tcp or not avoids_fabric:
            self.wants_activity = progress.has_gone_quiet(now)
            yield from progress.stalled(now, facts, used)

        if self._is_silent(subject, fabric) and progress.is_slow_to_connect(now):
            self.wants_states = True
            if not avoids_fabric:
                self.wants_activity = True
                has_sent, has_received = moved.sent > before.sent, moved.received > before.received
                yield from progress.never_connected(now, facts, subject.pids, fabric, has_sent, has_received)
        if subject.has_resources:
            for finding in from_settings(facts):
                if not (avoids_fabric and finding.code == kinds.GPUDIRECT_OFF.code):
                    yield finding
        yield from ports.sick_link(facts, used)
        yield from ports.retries(subject.id, facts, fabric.loads)
        yield from ports.under_load(subject.id, len(subject.ranks), facts, fabric.loads)
        # The job's own file I/O tells whether the storage traffic that crowds it is another job's.
        if fabric.jobs > 1 and ports.is_crowded_by_storage(subject.id, facts, fabric.loads):
            self.wants_activity = True
            yield from ports.noisy_storage(subject.id, facts, fabric.loads, self._activity)

    def _note_use(self, now: float, moved: JobBytes, fabric: FabricUse) -> None:
        """Storage's pings can be counted as a job's bytes, and in time they add up."""
        before, least = self._before_step, float(REAL_BYTES)
        if fabric.has_storage:
            least += ports.LIGHT_BYTES_PER_SECOND * (now - self.progress.began)
        self._has_proven_use |= moved.proven - before.proven > least
        for port, amount in moved.rdma.items():
            if sum(amount) - sum(before.rdma.get(port, ())) > least:
                self._used_ports.add(port)

    def _is_busy(self, now: float, subject: Subject, fabric: FabricUse, used: Collection[PortId]) -> bool:
        """With storage, with light messages, or with bytes that have no owner yet."""
        moved, last = subject.moved, self._moved
        # The storage traffic of a node with one job is that job's, on whichever port.
        loads = (load for port, load in fabric.loads.items() if port in used or fabric.jobs == 1)
        if any(max(load.of(Outsider.KERNEL)) > REAL_BYTES for load in loads):
            return True
        if moved.elsewhere - last.elsewhere > REAL_BYTES or subject.undecided > REAL_BYTES:
            return True
        light = moved.by_ranks - last.by_ranks
        if not fabric.has_storage:
            light += moved.received - last.received
        return light > KEEP_ALIVE_RATE * (now - self._looked_at)

    def _is_silent(self, subject: Subject, fabric: FabricUse) -> bool:
        """Whether the ranks have yet to hear from the job's other nodes."""
        moved, before = subject.moved, self._before_step
        # Ranks that set up RDMA still meet over TCP.
        has_met = moved.by_ranks - before.by_ranks > (REAL_BYTES if subject.has_resources else 0)
        # On a port with storage, its pings can pass for a job's first messages.
        has_received = moved.received - before.received > (REAL_BYTES if fabric.has_storage else 0)
        may_have_heard = self._may_have_connected or has_met or has_received or subject.undecided > REAL_BYTES
        return bool(subject.ranks) and not may_have_heard
