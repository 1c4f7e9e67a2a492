"""Judges a job's transport by its last half minute of real traffic. Quiet time does not count."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.rdma.job_use import RdmaUse
from ibexporter.analysis.tcp.exchange import SEGMENT_BYTES, Exchange
from ibexporter.model.records import Record
from ibexporter.model.verdicts import Verdict

WINDOW_SECONDS = 30
# TCP is heavy from one segment in five milliseconds, and RDMA is active from a twentieth of that.
HEAVY_RATE = 200 * SEGMENT_BYTES
ACTIVE_RATE = HEAVY_RATE / 20
# How long TCP must be heavy. Ranks that have set up RDMA may just be starting, so they get longer.
SUSTAINED_SECONDS, STARTING_SECONDS = 3.5, 15
# Where RDMA cannot be in use, one exchange of messages a second for this long is enough.
STEADY_SECONDS, STEADY_MESSAGES = 30, 2
# A transport counts from this share of the traffic. To undo a verdict, the share must go twice as far.
REAL_SHARE, UNDO = 0.1, 2
# A job that ends before its traffic is sustained is judged if it has moved as much as a minute of heavy TCP.
SHORT_JOB_BYTES = 60 * HEAVY_RATE
# A job that may have used RDMA is not convicted in the pause that follows, up to this long: it may be computing.
LONGEST_DOUBT_SECONDS = 600
# One sample reads its ports and its sockets within this time.
SAME_SAMPLE_SECONDS = 0.5

ON_TCP = (Verdict.TCP_FALLBACK, Verdict.TCP_BY_DESIGN)


class Circumstances(Record, frozen=True):
    tcp_is_expected: bool = False  # the job is exempt, or the node has no adapter
    has_resources: bool = False  # on some device, so that it could be using RDMA
    runs_only_mpi: bool = False


class _TcpReading(NamedTuple):
    """What a job's ranks, and its other processes, exchanged with its peers between two readings."""

    end: float
    seconds: float
    rank: Exchange
    other: Exchange


class _Moment(NamedTuple):
    """One reading of a job's sockets, and its RDMA in the same time."""

    seconds: float
    tcp: float
    proven_rdma: float
    possible_rdma: float
    heavy_seconds: float
    is_by_ranks: bool


@dataclass
class _Past:
    """Since these ranks began."""

    rdma_bytes: float = 0
    tcp_bytes: float = 0
    rdma_seconds: float = 0
    tcp_seconds: float = 0  # of heavy TCP that outweighed the proven RDMA
    unclear_seconds: float = 0  # of port traffic that may be the job's, with no heavy TCP
    steady_seconds: float = 0
    provisional_seconds: float = 0  # left out while the port's owners were being queried for the first time
    doubt_seconds: float = 0  # of TCP alone that must still pass before the job can be convicted
    was_heavy: bool = False  # at the last reading

    @property
    def was_mostly_rdma(self) -> bool:
        return self.tcp_bytes < REAL_SHARE * self.rdma_bytes or self.tcp_seconds < self.rdma_seconds

    @property
    def has_had_real_tcp(self) -> bool:
        return self.tcp_seconds >= max(SUSTAINED_SECONDS, REAL_SHARE / UNDO * self.unclear_seconds)


class VerdictTracker:
    def __init__(self) -> None:
        self.verdict = Verdict.IDLE
        self._window: deque[_Moment] = deque()
        self._past = _Past()
        self._since_heavy = math.inf
        # Readings of the sockets wait until the ports have shown what RDMA moved in the same time.
        self._waiting: list[_TcpReading] = []
        self._uses: list[RdmaUse] = []

    @property
    def wants_proof(self) -> bool:
        """Whether there is TCP enough that the verdict turns on the job's own queue pairs."""
        is_cleared = self.verdict is Verdict.RDMA and self._past.was_mostly_rdma
        return self._since_heavy < WINDOW_SECONDS and not is_cleared

    @property
    def is_deciding(self) -> bool:
        return self.verdict is Verdict.IDLE and (bool(self._window) or len(self._waiting) > 1)

    @property
    def is_close_to_verdict(self) -> bool:
        return self.verdict is Verdict.IDLE and self._since_heavy < SUSTAINED_SECONDS

    def start_over(self) -> None:
        """New ranks choose their transport anew. Steps too short to be judged add up until they can be."""
        if self.verdict is not Verdict.IDLE:
            self._window.clear()
            self._past = _Past()
        self.verdict = Verdict.IDLE

    def recall(self, rank_bytes: int, seconds: float, circumstances: Circumstances) -> None:
        """Takes the TCP that ranks, which are `seconds` old, moved before they were first seen."""
        is_real = rank_bytes >= max(SHORT_JOB_BYTES, ACTIVE_RATE * seconds)
        # What ranks with resources moved over RDMA in that time is not known.
        if self.verdict is Verdict.IDLE and is_real and not circumstances.has_resources:
            self.verdict = Verdict.TCP_BY_DESIGN if circumstances.tcp_is_expected else Verdict.TCP_FALLBACK

    def add_rdma(self, use: RdmaUse) -> None:
        self._uses.append(use)

    def add_tcp(self, now: float, seconds: float, rank: Exchange, other: Exchange) -> None:
        self._waiting.append(_TcpReading(now, seconds, rank, other))
        self._since_heavy = 0 if rank.weight >= HEAVY_RATE * seconds else self._since_heavy + seconds

    def decide(self, pending_bytes: int, pending_since: float, circumstances: Circumstances) -> bool:
        """Pending port bytes may yet prove to be the job's. Returns whether it has had traffic to its peers."""
        tcp = sum(reading.rank.weight for reading in self._waiting)
        until = pending_since if pending_bytes > REAL_SHARE / UNDO * tcp else math.inf
        ready = [reading for reading in self._waiting if reading.end <= until + SAME_SAMPLE_SECONDS]
        if not ready:
            return False
        del self._waiting[: len(ready)]
        use, seconds = self._take_use(until), sum(reading.seconds for reading in ready)
        with_traffic = [self._weigh(r, use.scaled(r.seconds / seconds), circumstances) for r in ready]
        return any(with_traffic)

    def conclude(self, circumstances: Circumstances) -> None:
        """The ranks have gone, so no more evidence will come."""
        tcp = sum(moment.tcp for moment in self._window)
        if self.verdict is Verdict.IDLE and (tcp >= SHORT_JOB_BYTES or self._past.unclear_seconds):
            self.verdict = self._by_shares(circumstances, is_final=True)

    def _take_use(self, until: float) -> RdmaUse:
        """On all ports together. A port whose evidence reaches past `until` keeps the later part."""
        uses, self._uses, taken = self._uses, [], []
        for use in uses:
            if use.end <= until + SAME_SAMPLE_SECONDS:
                taken.append(use)
            elif use.start >= until:
                self._uses.append(use)
            else:
                part = (until - use.start) / (use.end - use.start)
                taken.append(use.scaled(part))
                self._uses.append(replace(use.scaled(1 - part), start=until))
        return RdmaUse(
            -math.inf,
            until,
            sum(use.proven_bytes for use in taken),
            sum(use.possible_bytes for use in taken),
            sum(use.plausible_bytes for use in taken),
            any(use.is_provisional for use in taken),
        )

    def _weigh(self, reading: _TcpReading, use: RdmaUse, circumstances: Circumstances) -> bool:
        past, (_, seconds, rank, other) = self._past, reading
        is_by_ranks = self._is_steady(reading, circumstances) or rank.weight >= HEAVY_RATE * seconds
        is_heavy = is_by_ranks or other.weight >= HEAVY_RATE * seconds
        heavy_seconds = 0.0
        if is_heavy:
            # In a long time between two readings, heavy TCP may have begun only at the end.
            heavy_seconds = seconds if past.was_heavy else min(seconds, 1)
        past.was_heavy = is_heavy
        if not is_heavy and use.plausible_bytes < ACTIVE_RATE * seconds:
            return False

        tcp, is_proven = rank.weight + other.weight, use.proven_bytes >= ACTIVE_RATE * seconds
        is_open = not is_proven and _has_share(use.plausible_bytes, tcp, REAL_SHARE)
        if is_open and use.is_provisional and past.provisional_seconds < STARTING_SECONDS:
            past.provisional_seconds += seconds
            return is_heavy
        if is_open:
            past.doubt_seconds = min(past.doubt_seconds + seconds / REAL_SHARE, LONGEST_DOUBT_SECONDS)
        else:
            past.doubt_seconds = max(past.doubt_seconds - seconds, 0)
        past.rdma_bytes += use.proven_bytes
        past.tcp_bytes += tcp
        if is_proven and use.proven_bytes > tcp:
            past.rdma_seconds += seconds
        elif is_heavy:
            past.tcp_seconds += seconds
        else:
            past.unclear_seconds += seconds
        proven = use.proven_bytes if is_proven else 0
        self._window.append(_Moment(seconds, tcp, proven, use.possible_bytes, heavy_seconds, is_by_ranks))
        length = sum(moment.seconds for moment in self._window)
        while len(self._window) > 2 and length - self._window[0].seconds >= WINDOW_SECONDS:
            length -= self._window.popleft().seconds
        self.verdict = self._by_shares(circumstances, is_final=False)
        return is_heavy or is_proven or use.plausible_bytes < math.inf

    def _is_steady(self, reading: _TcpReading, circumstances: Circumstances) -> bool:
        """Whether ranks that cannot be using RDMA have long kept up a light exchange of messages."""
        past, seconds = self._past, reading.seconds
        has_no_other_way = circumstances.runs_only_mpi and not circumstances.has_resources
        if has_no_other_way and reading.rank.messages >= STEADY_MESSAGES * seconds:
            past.steady_seconds = min(past.steady_seconds + seconds, 2 * STEADY_SECONDS)
            return past.steady_seconds >= STEADY_SECONDS
        past.steady_seconds = max(past.steady_seconds - seconds, 0)
        return False

    def _by_shares(self, circumstances: Circumstances, is_final: bool) -> Verdict:
        tcp = sum(moment.tcp for moment in self._window)
        proven = sum(moment.proven_rdma for moment in self._window)
        possible = sum(moment.possible_rdma for moment in self._window)
        heavy = [moment for moment in self._window if moment.heavy_seconds]
        heavy_seconds = sum(moment.heavy_seconds for moment in heavy)
        was_on_tcp = self.verdict in (*ON_TCP, Verdict.MIXED)
        real_tcp_share = REAL_SHARE / UNDO if was_on_tcp else REAL_SHARE
        real_rdma_share = REAL_SHARE * UNDO if self.verdict in ON_TCP else REAL_SHARE

        if proven and not (heavy and _has_share(tcp, proven, real_tcp_share)):
            return Verdict.RDMA
        if not heavy:
            return self._without_tcp(possible, is_final)
        if not is_final and (len(heavy) < 2 or heavy_seconds < SUSTAINED_SECONDS):
            return self.verdict
        if circumstances.tcp_is_expected:
            return Verdict.TCP_BY_DESIGN
        # Ranks that have mostly used RDMA have not fallen back: this is a phase, such as a checkpoint.
        if _has_share(proven, tcp, real_rdma_share) or self._past.was_mostly_rdma:
            return Verdict.MIXED if _has_share(tcp, possible, real_tcp_share) else Verdict.RDMA
        is_starting = not is_final and circumstances.has_resources and heavy_seconds < STARTING_SECONDS
        # Bytes that may be another owner's neither clear a job nor convict it, and undo no conviction.
        is_in_doubt = self._past.doubt_seconds > 0 or _has_share(possible, tcp, real_rdma_share)
        if is_in_doubt and self.verdict not in ON_TCP:
            return self.verdict if is_starting and self.verdict is Verdict.IDLE else Verdict.UNKNOWN
        if not _is_mostly_by_ranks(heavy):
            return Verdict.TCP_BY_DESIGN
        return self.verdict if is_starting else Verdict.TCP_FALLBACK

    def _without_tcp(self, possible_bytes: float, is_final: bool) -> Verdict:
        """Ranks with RDMA resources and no real TCP have not fallen back, whoever moved the port's bytes."""
        is_open = self.verdict in (Verdict.IDLE, Verdict.UNKNOWN)
        if not is_open or (self._past.unclear_seconds < STARTING_SECONDS and not is_final):
            return self.verdict
        is_in_doubt = possible_bytes == math.inf or self._past.has_had_real_tcp
        return Verdict.UNKNOWN if is_in_doubt else Verdict.RDMA


def _has_share(part: float, rest: float, share: float) -> bool:
    return part > 0 and part >= share * (part + rest)


def _is_mostly_by_ranks(moments: Sequence[_Moment]) -> bool:
    return 2 * sum(moment.is_by_ranks for moment in moments) >= len(moments)
