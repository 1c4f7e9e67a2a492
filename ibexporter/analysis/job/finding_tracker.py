"""Looks at one job every few seconds, and keeps what it has found over the job's life."""

from collections.abc import Collection, Iterator, Mapping

from ibexporter.analysis.job.ranks import RankActivity
from ibexporter.diagnoses import findings
from ibexporter.diagnoses.catalogue import FINDINGS
from ibexporter.diagnoses.facts import JobFacts, JobOnFabric
from ibexporter.diagnoses.findings import ports
from ibexporter.diagnoses.findings.progress import STUCK_CODES, Progress
from ibexporter.model.hardware import PortId
from ibexporter.model.port_load import WINDOW_SECONDS, FabricUse
from ibexporter.model.records import RX, TX, Pair, Record
from ibexporter.model.snapshot import Finding
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import JobActivity

# Findings rest on half a minute of traffic, so looking more often would only cost more.
EVERY_SECONDS = 5
# More than making connections takes, and so a sign that a job uses a port, or that storage is at work.
REAL_BYTES = 1 << 20
# Above this a job is still exchanging messages, however light.
KEEP_ALIVE_BYTES_PER_SECOND = 1000
# vLLM and SGLang give their processes these names. They may spin while they wait for a request.
POLLING_SERVERS = ("VLLM::", "sglang::")


class JobBytes(Record, frozen=True):
    """This holds what a job has moved so far."""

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


class RunningJob(Record, frozen=True):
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
        return tuple(self._past[code] for code in FINDINGS if code in self._past)

    def next_step(self, now: float, moved: JobBytes, follows_ranks: bool) -> None:
        for finding, seconds in self._provisional.values():
            self._keep(self._past, finding, seconds)
        self._provisional, self.current, self.wants_states = {}, (), False
        self.progress, self._activity = Progress(now), RankActivity()
        # New ranks may have exchanged their first messages before they were seen.
        if follows_ranks:
            self._before_step, self._may_have_connected = moved, False
            self._used_ports, self._has_proven_use = set(), False

    def look(self, now: float, running: RunningJob, fabric: FabricUse) -> None:
        if running.activity and self.wants_activity:
            self._activity.see(running.activity, running.ranks or running.pids)
        else:
            self._activity = RankActivity()
        found: dict[str, Finding] = {}
        for finding in self._find(now, running, fabric):
            found.setdefault(finding.code, finding)
        self.current = tuple(found[code] for code in FINDINGS if code in found)
        self._provisional = {code: entry for code, entry in self._provisional.items() if code in found}
        for finding in self.current:
            may_pass = finding.inferred and finding.code in STUCK_CODES
            self._keep(self._provisional if may_pass else self._past, finding, now - self._looked_at)
        self._looked_at, self._moved = now, running.moved

    @staticmethod
    def _keep(record: dict[str, tuple[Finding, float]], finding: Finding, seconds: float) -> None:
        record[finding.code] = finding, seconds + record.get(finding.code, (finding, 0))[1]

    def _find(self, now: float, running: RunningJob, fabric: FabricUse) -> Iterator[Finding]:
        facts, moved, before, progress = running.facts, running.moved, self._before_step, self.progress
        self.wants_states = self.wants_activity = False
        if not running.spans_nodes or not (running.ranks or facts.holds_device):
            return
        self._note_use(now, moved, fabric)
        used = self._used_ports
        # NCCL opens every adapter, but makes queue pairs only for peers that NVLink does not reach.
        avoids_fabric = facts.uses_nccl and not (self._has_proven_use or fabric.queue_pairs(running.pids))
        is_busy = running.is_server or self._is_busy(now, running, fabric, used)
        progress.see_ranks(now, self._activity.doing, is_busy)
        if running.is_on_tcp or not avoids_fabric:
            self.wants_activity = progress.has_gone_quiet(now)
            yield from progress.stalled(now, facts, used)

        if self._is_silent(running, fabric) and progress.is_slow_to_connect(now):
            self.wants_states = True
            if not avoids_fabric:
                self.wants_activity = True
                has_sent, has_received = moved.sent > before.sent, moved.received > before.received
                yield from progress.never_connected(now, facts, running.pids, fabric, has_sent, has_received)
        job = JobOnFabric(
            running.id,
            facts,
            fabric,
            len(running.ranks),
            used,
            has_resources=running.has_resources,
            avoids_fabric=avoids_fabric,
            file_bytes_per_second=self._file_rate(),
        )
        for rule in findings.RULES.values():
            yield from rule(job)
        # The job's own file I/O tells whether the storage traffic that crowds it is another job's.
        if ports.crowding_storage(job):
            self.wants_activity = True

    def _file_rate(self) -> float | None:
        """Loads lag by a window, so the job's own checkpoint may have ended before its activity was first read."""
        activity = self._activity
        return activity.io_bytes / activity.seconds if activity.seconds >= WINDOW_SECONDS else None

    def _note_use(self, now: float, moved: JobBytes, fabric: FabricUse) -> None:
        """Storage's pings can be counted as a job's bytes, and in time they add up."""
        before, least = self._before_step, float(REAL_BYTES)
        if fabric.has_storage:
            least += ports.LIGHT_BYTES_PER_SECOND * (now - self.progress.began)
        self._has_proven_use |= moved.proven - before.proven > least
        for port, amount in moved.rdma.items():
            if sum(amount) - sum(before.rdma.get(port, ())) > least:
                self._used_ports.add(port)

    def _is_busy(self, now: float, running: RunningJob, fabric: FabricUse, used: Collection[PortId]) -> bool:
        """With storage, with light messages, or with bytes that have no owner yet."""
        moved, last = running.moved, self._moved
        # The storage traffic of a node with one job is that job's, on whichever port.
        loads = (load for port, load in fabric.loads.items() if port in used or fabric.jobs == 1)
        if any(max(load.of(Outsider.KERNEL)) > REAL_BYTES for load in loads):
            return True
        if moved.elsewhere - last.elsewhere > REAL_BYTES or running.undecided > REAL_BYTES:
            return True
        light = moved.by_ranks - last.by_ranks
        if not fabric.has_storage:
            light += moved.received - last.received
        return light > KEEP_ALIVE_BYTES_PER_SECOND * (now - self._looked_at)

    def _is_silent(self, running: RunningJob, fabric: FabricUse) -> bool:
        """Whether the ranks have yet to hear from the job's other nodes."""
        moved, before = running.moved, self._before_step
        # Ranks that set up RDMA still meet over TCP.
        has_met = moved.by_ranks - before.by_ranks > (REAL_BYTES if running.has_resources else 0)
        # On a port with storage, its pings can pass for a job's first messages.
        has_received = moved.received - before.received > (REAL_BYTES if fabric.has_storage else 0)
        may_have_heard = self._may_have_connected or has_met or has_received or running.undecided > REAL_BYTES
        return bool(running.ranks) and not may_have_heard
