"""Judges a job's transport by its last few seconds of real traffic. Quiet time does not count."""

from collections import deque

from ibexporter.model.records import Record
from ibexporter.model.snapshot import Verdict

WINDOW_SECONDS = 10
SUSTAINED_SECONDS = 3.5
HEAVY_TCP_BYTES, HEAVY_TCP_SEGMENTS = 256_000, 200  # per second
ACTIVE_RDMA_BYTES = 16_000  # per second
REAL_SHARE = 0.1
# Beside RDMA, a small segment weighs as much as a full one: it costs the job as much time.
SEGMENT_WEIGHT = 1500
# A job that ends before its traffic is sustained is judged on this much all the same.
SHORT_JOB_BYTES = 16_000_000


class Tcp(Record, frozen=True):
    bytes: int = 0
    segments: int = 0

    def is_heavy(self, seconds: float) -> bool:
        return self.bytes >= HEAVY_TCP_BYTES * seconds or self.segments >= HEAVY_TCP_SEGMENTS * seconds

    @property
    def weight(self) -> int:
        return max(self.bytes, self.segments * SEGMENT_WEIGHT)


class Sample(Record, frozen=True):
    seconds: float
    # To the job's other nodes: from its MPI or NCCL ranks, and from its other processes.
    rank_tcp: Tcp = Tcp()
    other_tcp: Tcp = Tcp()
    credited: float = 0  # port bytes attributed to it
    proven: float = 0  # bytes that its own queue pairs show
    unexplained: float = 0  # port bytes that could be on its hidden queue pairs
    awaiting_proof: bool = False

    @property
    def has_heavy_tcp(self) -> bool:
        return self.rank_tcp.is_heavy(self.seconds) or self.other_tcp.is_heavy(self.seconds)


class Judge:
    def __init__(self) -> None:
        self.verdict = Verdict.IDLE
        self.wants_proof = False
        self._window: deque[Sample] = deque()
        self._all_proven = self._all_tcp = 0.0  # since these ranks began

    def start_over(self) -> None:
        """New ranks choose their transport anew. The old verdict stands until they show theirs."""
        self._window.clear()
        self._all_proven = self._all_tcp = 0
        self.wants_proof = False

    def see(self, sample: Sample, tcp_is_expected: bool) -> bool:
        """Returns whether the sample shows traffic to the job's other nodes."""
        self.wants_proof |= sample.has_heavy_tcp
        # Once TCP has been heavy, port bytes may be storage and clear nobody.
        rdma = sample.proven if self._rests_on_tcp() else max(sample.proven, sample.credited)
        if not sample.has_heavy_tcp and rdma < ACTIVE_RDMA_BYTES * sample.seconds:
            return False
        if sample.has_heavy_tcp and sample.awaiting_proof:
            return True
        self._window.append(sample)
        self._all_proven += sample.proven
        self._all_tcp += sample.rank_tcp.weight + sample.other_tcp.weight
        while (
            len(self._window) > 2
            and sum(s.seconds for s in self._window) - self._window[0].seconds >= WINDOW_SECONDS
        ):
            self._window.popleft()
        heavy = [s for s in self._window if s.has_heavy_tcp]
        if len(heavy) > 1 and sum(s.seconds for s in heavy) >= SUSTAINED_SECONDS:
            self.verdict = self._weigh(tcp_is_expected)
        elif not heavy or self._shares()[0] > 1 - REAL_SHARE:
            self.verdict = Verdict.RDMA
            self.wants_proof = bool(heavy)
        return True

    def conclude(self, tcp_is_expected: bool) -> None:
        tcp_bytes = sum(s.rank_tcp.bytes + s.other_tcp.bytes for s in self._window)
        if self.verdict is Verdict.IDLE and tcp_bytes >= SHORT_JOB_BYTES:
            self.verdict = self._weigh(tcp_is_expected)

    def _rests_on_tcp(self) -> bool:
        return self.verdict in (Verdict.TCP_FALLBACK, Verdict.TCP_BY_DESIGN) and bool(self._window)

    def _shares(self) -> tuple[float, float]:
        """Beside TCP: the share that is surely RDMA, and the share that may be."""
        tcp = sum(s.rank_tcp.weight + s.other_tcp.weight for s in self._window)
        proven = sum(s.proven if s.has_heavy_tcp else max(s.proven, s.credited) for s in self._window)
        possible = proven + sum(s.unexplained for s in self._window if s.has_heavy_tcp)
        return proven / max(proven + tcp, 1), possible / max(possible + tcp, 1)

    def _weigh(self, tcp_is_expected: bool) -> Verdict:
        proven, possible = self._shares()
        if proven > 1 - REAL_SHARE:
            return Verdict.RDMA
        if tcp_is_expected:
            return Verdict.TCP_BY_DESIGN
        # Ranks that have moved far more over RDMA have not fallen back: this is a phase, such as a checkpoint.
        if possible >= REAL_SHARE or self._all_tcp < REAL_SHARE * self._all_proven:
            return Verdict.MIXED
        by_ranks = sum(s.rank_tcp.is_heavy(s.seconds) for s in self._window)
        is_fallback = 2 * by_ranks >= sum(s.has_heavy_tcp for s in self._window)
        return Verdict.TCP_FALLBACK if is_fallback else Verdict.TCP_BY_DESIGN
