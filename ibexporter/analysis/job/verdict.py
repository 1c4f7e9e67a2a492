"""Judges a job's transport by its last half minute of real traffic. Quiet time does not count."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ibexporter.analysis.rdma.testimony import Testimony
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

ON_TCP = (Verdict.TCP_FALLBACK, Verdict.TCP_BY_DESIGN)


class Circumstances(Record, frozen=True):
    tcp_is_expected: bool = False  # the job is exempt, or the node has no adapter
    has_resources: bool = False  # on some device, so that it could be using RDMA
    runs_only_mpi: bool = False


class _Moment(NamedTuple):
    """One reading of a job's sockets, and RDMA in the same time."""

    seconds: float
    tcp: float
    rdma: float
    heavy_seconds: float
    is_by_ranks: bool


@dataclass
class _Past:
    """Since these ranks began."""

    rdma_bytes: float = 0
    tcp_bytes: float = 0
    rdma_seconds: float = 0
    tcp_seconds: float = 0
    steady_seconds: float = 0
    unclear_seconds: float = 0
    was_heavy: bool = False  # at the last reading

    @property
    def was_mostly_rdma(self) -> bool:
        return self.tcp_bytes < REAL_SHARE * self.rdma_bytes or self.tcp_seconds < self.rdma_seconds


class Judge:
    def __init__(self) -> None:
        self.verdict = Verdict.IDLE
        self.is_in_doubt = False
        self._window: deque[_Moment] = deque()
        self._past = _Past()
        self._since_heavy = math.inf
        # Readings of the sockets wait for the ports' testimony on the same time.
        self._waiting: list[tuple[float, Exchange, Exchange]] = []
        self._testimony = Testimony()

    @property
    def wants_proof(self) -> bool:
        """Whether there is TCP enough that the verdict turns on the job's own queue pairs."""
        return self._since_heavy < WINDOW_SECONDS and not (self.verdict is Verdict.RDMA and self._window)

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
        self.verdict, self.is_in_doubt = Verdict.IDLE, False

    def recall(self, rank_bytes: int, seconds: float, circumstances: Circumstances) -> None:
        """Takes the TCP that ranks, which are `seconds` old, moved before they were first seen."""
        is_real = rank_bytes >= max(SHORT_JOB_BYTES, ACTIVE_RATE * seconds)
        # What ranks with resources moved over RDMA in that time is not known.
        if self.verdict is Verdict.IDLE and is_real and not circumstances.has_resources:
            self.verdict = Verdict.TCP_BY_DESIGN if circumstances.tcp_is_expected else Verdict.TCP_FALLBACK

    def hear(self, testimony: Testimony) -> None:
        self._testimony += testimony

    def see(self, seconds: float, rank: Exchange, other: Exchange) -> None:
        """Takes the TCP of the job's ranks, and of its other processes."""
        self._waiting.append((seconds, rank, other))
        self._since_heavy = 0 if rank.weight >= HEAVY_RATE * seconds else self._since_heavy + seconds

    def decide(self, undecided: int, circumstances: Circumstances) -> bool:
        """`undecided` port bytes may yet prove to be the job's. Returns whether it has had traffic to its peers."""
        if not self._waiting or undecided > REAL_SHARE / UNDO * sum(
            rank.weight for _, rank, _ in self._waiting
        ):
            return False
        waiting, testimony, self._waiting, self._testimony = self._waiting, self._testimony, [], Testimony()
        total = sum(seconds for seconds, _, _ in waiting)
        rates = Testimony(testimony.shown / total, testimony.unclear / total)
        with_traffic = [self._weigh(*reading, rates, circumstances) for reading in waiting]
        return any(with_traffic)

    def conclude(self, circumstances: Circumstances) -> None:
        tcp = sum(moment.tcp for moment in self._window)
        if self.verdict is Verdict.IDLE and tcp >= SHORT_JOB_BYTES:
            self.verdict = self._by_shares(circumstances, patience=0)

    def _weigh(
        self, seconds: float, rank: Exchange, other: Exchange, rates: Testimony, circumstances: Circumstances
    ) -> bool:
        past, tcp, rdma = self._past, rank.weight + other.weight, rates.shown * seconds
        is_steady = (
            circumstances.runs_only_mpi
            and not circumstances.has_resources
            and rank.messages >= STEADY_MESSAGES * seconds
        )
        past.steady_seconds = min(
            max(past.steady_seconds + (seconds if is_steady else -seconds), 0), 2 * STEADY_SECONDS
        )
        is_by_ranks = rank.weight >= HEAVY_RATE * seconds or (
            is_steady and past.steady_seconds >= STEADY_SECONDS
        )
        is_heavy = is_by_ranks or other.weight >= HEAVY_RATE * seconds
        # In a long time between two readings, heavy TCP may have begun only at the end.
        heavy_seconds = (seconds if past.was_heavy else min(seconds, 1)) * is_heavy
        past.was_heavy = is_heavy

        if (
            rates.unclear > max(ACTIVE_RATE, rates.shown, REAL_SHARE * tcp / seconds)
            and rdma <= tcp / REAL_SHARE
        ):
            self._see_unclear(seconds, is_heavy, rates.unclear)
            return is_heavy or rates.unclear < math.inf
        if not is_heavy and rates.shown < ACTIVE_RATE:
            return False
        past.unclear_seconds, self.is_in_doubt = 0, False
        past.rdma_bytes += rdma
        past.tcp_bytes += tcp
        self._window.append(_Moment(seconds, tcp, rdma, heavy_seconds, is_by_ranks))
        length = sum(moment.seconds for moment in self._window)
        while len(self._window) > 2 and length - self._window[0].seconds >= WINDOW_SECONDS:
            length -= self._window.popleft().seconds
        self.verdict = self._by_shares(circumstances, SUSTAINED_SECONDS)
        if rdma > tcp:
            past.rdma_seconds += seconds
        else:
            past.tcp_seconds += seconds
        return True

    def _see_unclear(self, seconds: float, is_heavy: bool, rate: float) -> None:
        """Port bytes that may be storage's neither clear a job nor convict it."""
        self._past.unclear_seconds += seconds
        if self.verdict is Verdict.IDLE and self._past.unclear_seconds >= STARTING_SECONDS:
            self.is_in_doubt |= is_heavy or rate == math.inf
            if not self.is_in_doubt and not self._window:
                self.verdict = Verdict.RDMA  # it has RDMA resources, and is not on TCP

    def _by_shares(self, circumstances: Circumstances, patience: float) -> Verdict:
        tcp, rdma = sum(moment.tcp for moment in self._window), sum(moment.rdma for moment in self._window)
        is_cleared = self.verdict in (Verdict.RDMA, Verdict.IDLE)
        if tcp < (REAL_SHARE if is_cleared else REAL_SHARE / UNDO) * (tcp + rdma):
            return Verdict.RDMA
        heavy = [moment for moment in self._window if moment.heavy_seconds]
        heavy_seconds = sum(moment.heavy_seconds for moment in heavy)
        if not heavy:
            return Verdict.RDMA
        if patience and (len(heavy) < 2 or heavy_seconds < patience):
            return self.verdict
        if circumstances.tcp_is_expected:
            return Verdict.TCP_BY_DESIGN
        # Ranks that have mostly used RDMA have not fallen back: this is a phase, such as a checkpoint.
        enough = REAL_SHARE * UNDO if self.verdict in ON_TCP else REAL_SHARE
        if rdma >= enough * (tcp + rdma) or self._past.was_mostly_rdma:
            return Verdict.MIXED
        if 2 * sum(moment.is_by_ranks for moment in heavy) < len(heavy):
            return Verdict.TCP_BY_DESIGN
        is_early = patience and circumstances.has_resources and heavy_seconds < STARTING_SECONDS
        return self.verdict if is_early else Verdict.TCP_FALLBACK
