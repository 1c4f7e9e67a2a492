"""Takes a job's TCP to its peers and the bounds on its RDMA, and gives the verdict on its transport.

The verdict rests on a window that holds the job's last half minute of real traffic. Quiet time is left out of the
window, so a job keeps its verdict while it computes. A job's RDMA is known only as a range: `proven` bytes can be
nobody else's, and `possible` bytes are the most that it can have moved.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.rdma.job_use import RdmaUse
from ibexporter.analysis.tcp.exchange import SEGMENT_BYTES, Exchange
from ibexporter.model.records import Record
from ibexporter.model.verdicts import Verdict

# A longer window would steady the verdict, and a shorter one would follow a change of transport sooner.
WINDOW_SECONDS = 30
# TCP is heavy from one segment in five milliseconds, which is well above heartbeats and logs.
HEAVY_TCP_BYTES_PER_SECOND = 200 * SEGMENT_BYTES
# RDMA counts from a far lower rate than TCP, because a light job on RDMA should have its verdict too.
ACTIVE_BYTES_PER_SECOND = HEAVY_TCP_BYTES_PER_SECOND / 20
# TCP must be heavy for this long, because healthy ranks exchange their addresses in one burst of it.
SUSTAINED_SECONDS = 3.5
# Ranks that have set up RDMA may only be starting, so their TCP must be heavy for longer.
STARTING_SECONDS = 15
# Where RDMA cannot be in use, light TCP is enough if it lasts this long, which a start-up does not.
STEADY_SECONDS = 30
# Light TCP is steady from one exchange a second, which is a message each way.
STEADY_MESSAGES_PER_SECOND = 2
# A transport counts from this share of the traffic, so that a job's control messages do not make it `mixed`.
REAL_SHARE = 0.1
# To undo a verdict, a share must go this many times as far, so that no verdict flaps at a threshold.
HYSTERESIS_FACTOR = 2
# A job that ends before its TCP is sustained still gets a verdict if it has moved a minute's worth of heavy TCP.
SHORT_JOB_BYTES = 60 * HEAVY_TCP_BYTES_PER_SECOND
# A job that may have used RDMA may be computing in the pause that follows. `tcp_fallback` waits at most this long.
LONGEST_FALLBACK_DELAY_SECONDS = 600
# One sample reads its ports and its sockets within this time, so readings this close describe the same moment.
SAME_SAMPLE_SECONDS = 0.5

ON_TCP = (Verdict.TCP_FALLBACK, Verdict.TCP_BY_DESIGN)


class Circumstances(Record, frozen=True):
    """What bears on a job's verdict besides its traffic."""

    tcp_is_expected: bool = False  # The job is exempt, or the node has no adapter.
    has_resources: bool = False  # The job has a protection domain on some device, so it could be using RDMA.
    runs_only_mpi: bool = False


class VerdictFigures(Record, frozen=True):
    """The traffic on which a verdict was reached. A small segment or packet may count as a full one."""

    seconds: float
    tcp_bytes: float
    heavy_tcp_seconds: float = 0
    least_rdma_bytes: float = 0
    most_rdma_bytes: float = 0  # This is infinite if a port counts no bytes.

    def __str__(self) -> str:
        return (
            f"in {self.seconds:.1f} s of traffic, TCP {self.tcp_bytes:.0f} bytes "
            f"(heavy for {self.heavy_tcp_seconds:.1f} s), "
            f"RDMA {self.least_rdma_bytes:.0f} to {self.most_rdma_bytes:.0f} bytes"
        )


class _TcpReading(NamedTuple):
    """What a job's ranks, and its other processes, exchanged with its peers between two readings."""

    end: float
    seconds: float
    rank: Exchange
    other: Exchange


class _WindowEntry(NamedTuple):
    """One reading of a job's sockets, and its RDMA in the same time."""

    seconds: float
    tcp: float
    proven_rdma: float
    possible_rdma: float
    heavy_seconds: float
    is_by_ranks: bool


@dataclass
class _StepTraffic:
    """What the present ranks have done since they began, which may be long before the window."""

    rdma_bytes: float = 0
    tcp_bytes: float = 0
    rdma_seconds: float = 0
    tcp_seconds: float = 0  # In this time, heavy TCP exceeded the proven RDMA.
    unclear_seconds: float = 0  # In this time, TCP was light and the port's traffic may have been the job's.
    steady_seconds: float = 0
    provisional_seconds: float = 0  # This time was left out while the port's owners were first queried.
    fallback_delay_seconds: float = 0  # This much TCP alone must still pass before `tcp_fallback`.
    was_heavy: bool = False  # TCP was heavy at the last reading.

    @property
    def was_mostly_rdma(self) -> bool:
        return self.tcp_bytes < REAL_SHARE * self.rdma_bytes or self.tcp_seconds < self.rdma_seconds

    @property
    def has_had_real_tcp(self) -> bool:
        least_seconds = max(SUSTAINED_SECONDS, REAL_SHARE / HYSTERESIS_FACTOR * self.unclear_seconds)
        return self.tcp_seconds >= least_seconds


class VerdictTracker:
    """Each sample calls `add_rdma` and `add_tcp` with what it has read, and then `decide`."""

    def __init__(self) -> None:
        self.verdict = Verdict.IDLE
        self.figures: VerdictFigures | None = None  # These are as they stood when the verdict was reached.
        self._window: deque[_WindowEntry] = deque()
        self._step = _StepTraffic()
        self._seconds_since_heavy = math.inf
        # Readings of the sockets wait until the ports have shown what RDMA moved in the same time.
        self._waiting: list[_TcpReading] = []
        self._uses: list[RdmaUse] = []

    @property
    def wants_proof(self) -> bool:
        """Whether there is so much TCP that the verdict depends on querying the job's own queue pairs."""
        is_on_rdma = self.verdict is Verdict.RDMA and self._step.was_mostly_rdma
        return self._seconds_since_heavy < WINDOW_SECONDS and not is_on_rdma

    @property
    def is_deciding(self) -> bool:
        """Whether the job has had traffic that has not yet led to a verdict."""
        return self.verdict is Verdict.IDLE and (bool(self._window) or len(self._waiting) > 1)

    @property
    def is_close_to_verdict(self) -> bool:
        return self.verdict is Verdict.IDLE and self._seconds_since_heavy < SUSTAINED_SECONDS

    def start_over(self) -> None:
        """New ranks choose their transport anew. Steps too short for a verdict add up until they have one."""
        if self.verdict is not Verdict.IDLE:
            self._window.clear()
            self._step = _StepTraffic()
        self.verdict, self.figures = Verdict.IDLE, None

    def add_earlier_tcp(self, rank_bytes: int, age_seconds: float, circumstances: Circumstances) -> None:
        """Takes the TCP that ranks of this age had moved before the daemon started."""
        is_real = rank_bytes >= max(SHORT_JOB_BYTES, ACTIVE_BYTES_PER_SECOND * age_seconds)
        # What ranks with resources moved over RDMA in that time is not known.
        if self.verdict is Verdict.IDLE and is_real and not circumstances.has_resources:
            self.verdict = Verdict.TCP_BY_DESIGN if circumstances.tcp_is_expected else Verdict.TCP_FALLBACK
            self.figures = VerdictFigures(age_seconds, rank_bytes)

    def add_rdma(self, use: RdmaUse) -> None:
        self._uses.append(use)

    def add_tcp(self, now: float, seconds: float, rank: Exchange, other: Exchange) -> None:
        self._waiting.append(_TcpReading(now, seconds, rank, other))
        self._seconds_since_heavy = 0 if _is_heavy(rank, seconds) else self._seconds_since_heavy + seconds

    def decide(self, pending_bytes: int, pending_since: float, circumstances: Circumstances) -> bool:
        """Updates the verdict, and returns whether the job has had traffic to its peers.

        Pending port bytes have no owner yet. If they could matter, the TCP of their time waits for them.
        """
        tcp = sum(reading.rank.weight for reading in self._waiting)
        until = pending_since if pending_bytes > REAL_SHARE / HYSTERESIS_FACTOR * tcp else math.inf
        ready = [reading for reading in self._waiting if reading.end <= until + SAME_SAMPLE_SECONDS]
        if not ready:
            return False
        del self._waiting[: len(ready)]
        use = self._take_use(until)
        seconds = sum(reading.seconds for reading in ready)
        has_traffic = False
        for reading in ready:
            has_traffic |= self._add_to_window(reading, use.scaled(reading.seconds / seconds), circumstances)
        return has_traffic

    def finish(self, circumstances: Circumstances) -> None:
        """The ranks have gone, so a job with no verdict gets one from what traffic there was."""
        tcp = sum(entry.tcp for entry in self._window)
        if self.verdict is Verdict.IDLE and (tcp >= SHORT_JOB_BYTES or self._step.unclear_seconds):
            self._update_verdict(circumstances, is_final=True)

    def _take_use(self, until: float) -> RdmaUse:
        """Returns the RDMA of all ports up to `until`, and keeps what came later."""
        taken, kept = [], []
        for use in self._uses:
            if use.end <= until + SAME_SAMPLE_SECONDS:
                taken.append(use)
            elif use.start >= until:
                kept.append(use)
            else:
                part = (until - use.start) / (use.end - use.start)
                taken.append(use.scaled(part))
                kept.append(replace(use.scaled(1 - part), start=until))
        self._uses = kept
        return RdmaUse(
            start=-math.inf,
            end=until,
            proven_bytes=sum(use.proven_bytes for use in taken),
            possible_bytes=sum(use.possible_bytes for use in taken),
            plausible_bytes=sum(use.plausible_bytes for use in taken),
            is_provisional=any(use.is_provisional for use in taken),
        )

    def _add_to_window(self, reading: _TcpReading, use: RdmaUse, circumstances: Circumstances) -> bool:
        """Leaves a quiet reading out. Returns whether the reading shows traffic to the job's peers."""
        step, seconds = self._step, reading.seconds
        is_by_ranks = self._track_steady_tcp(reading, circumstances) or _is_heavy(reading.rank, seconds)
        is_heavy = is_by_ranks or _is_heavy(reading.other, seconds)
        heavy_seconds = 0.0
        if is_heavy:
            # In a long time between two readings, heavy TCP may have begun only at the end.
            heavy_seconds = seconds if step.was_heavy else min(seconds, 1)
        step.was_heavy = is_heavy
        if not is_heavy and use.plausible_bytes < ACTIVE_BYTES_PER_SECOND * seconds:
            return False

        tcp = reading.rank.weight + reading.other.weight
        is_proven = use.proven_bytes >= ACTIVE_BYTES_PER_SECOND * seconds
        may_be_rdma = not is_proven and _has_share(use.plausible_bytes, tcp, REAL_SHARE)
        if may_be_rdma and use.is_provisional and step.provisional_seconds < STARTING_SECONDS:
            step.provisional_seconds += seconds
            return is_heavy
        if may_be_rdma:
            # The delay lasts until this reading is less than a real share of the time.
            delay = step.fallback_delay_seconds + seconds / REAL_SHARE
            step.fallback_delay_seconds = min(delay, LONGEST_FALLBACK_DELAY_SECONDS)
        else:
            step.fallback_delay_seconds = max(step.fallback_delay_seconds - seconds, 0)
        step.rdma_bytes += use.proven_bytes
        step.tcp_bytes += tcp
        if is_proven and use.proven_bytes > tcp:
            step.rdma_seconds += seconds
        elif is_heavy:
            step.tcp_seconds += seconds
        else:
            step.unclear_seconds += seconds

        proven = use.proven_bytes if is_proven else 0
        window = self._window
        window.append(_WindowEntry(seconds, tcp, proven, use.possible_bytes, heavy_seconds, is_by_ranks))
        length = sum(entry.seconds for entry in window)
        while len(window) > 2 and length - window[0].seconds >= WINDOW_SECONDS:
            length -= window.popleft().seconds
        self._update_verdict(circumstances, is_final=False)
        # A port that counts no bytes shows no traffic, although any amount is possible there.
        return is_heavy or is_proven or use.plausible_bytes < math.inf

    def _track_steady_tcp(self, reading: _TcpReading, circumstances: Circumstances) -> bool:
        """Returns whether ranks that cannot be using RDMA have long kept up a light exchange of messages."""
        step, seconds = self._step, reading.seconds
        has_no_other_way = circumstances.runs_only_mpi and not circumstances.has_resources
        if has_no_other_way and reading.rank.messages >= STEADY_MESSAGES_PER_SECOND * seconds:
            step.steady_seconds = min(step.steady_seconds + seconds, 2 * STEADY_SECONDS)
            return step.steady_seconds >= STEADY_SECONDS
        step.steady_seconds = max(step.steady_seconds - seconds, 0)
        return False

    def _update_verdict(self, circumstances: Circumstances, is_final: bool) -> None:
        figures = VerdictFigures(
            seconds=sum(entry.seconds for entry in self._window),
            tcp_bytes=sum(entry.tcp for entry in self._window),
            heavy_tcp_seconds=sum(entry.heavy_seconds for entry in self._window),
            least_rdma_bytes=sum(entry.proven_rdma for entry in self._window),
            most_rdma_bytes=sum(entry.possible_rdma for entry in self._window),
        )
        verdict = self._verdict_for(figures, circumstances, is_final)
        if verdict is not self.verdict:
            self.verdict, self.figures = verdict, figures

    def _verdict_for(self, figures: VerdictFigures, circumstances: Circumstances, is_final: bool) -> Verdict:
        tcp, proven, possible = figures.tcp_bytes, figures.least_rdma_bytes, figures.most_rdma_bytes
        heavy = [entry for entry in self._window if entry.heavy_seconds]
        had_tcp = self.verdict in (*ON_TCP, Verdict.MIXED)
        real_tcp_share = REAL_SHARE / HYSTERESIS_FACTOR if had_tcp else REAL_SHARE
        real_rdma_share = REAL_SHARE * HYSTERESIS_FACTOR if self.verdict in ON_TCP else REAL_SHARE

        if proven and not (heavy and _has_share(tcp, proven, real_tcp_share)):
            return Verdict.RDMA
        if not heavy:
            return self._verdict_without_tcp(possible, is_final)
        if not is_final and (len(heavy) < 2 or figures.heavy_tcp_seconds < SUSTAINED_SECONDS):
            return self.verdict
        if circumstances.tcp_is_expected:
            return Verdict.TCP_BY_DESIGN
        # Ranks that have mostly used RDMA have not fallen back: this is a phase, such as a checkpoint.
        if _has_share(proven, tcp, real_rdma_share) or self._step.was_mostly_rdma:
            return Verdict.MIXED if _has_share(tcp, possible, real_tcp_share) else Verdict.RDMA
        is_starting = (
            not is_final and circumstances.has_resources and figures.heavy_tcp_seconds < STARTING_SECONDS
        )
        # Bytes that may be another owner's prove neither RDMA nor a fallback, and undo no verdict of TCP.
        may_be_rdma = self._step.fallback_delay_seconds > 0 or _has_share(possible, tcp, real_rdma_share)
        if may_be_rdma and self.verdict not in ON_TCP:
            return self.verdict if is_starting and self.verdict is Verdict.IDLE else Verdict.UNKNOWN
        # Processes with no stack, such as a data loader's, have nothing to fall back from.
        if 2 * sum(entry.is_by_ranks for entry in heavy) < len(heavy):
            return Verdict.TCP_BY_DESIGN
        return self.verdict if is_starting else Verdict.TCP_FALLBACK

    def _verdict_without_tcp(self, possible_bytes: float, is_final: bool) -> Verdict:
        """Ranks with RDMA resources and no real TCP have not fallen back, whoever moved the port's bytes."""
        if self.verdict not in (Verdict.IDLE, Verdict.UNKNOWN):
            return self.verdict
        if self._step.unclear_seconds < STARTING_SECONDS and not is_final:
            return self.verdict
        if possible_bytes == math.inf or self._step.has_had_real_tcp:
            return Verdict.UNKNOWN
        return Verdict.RDMA


def _is_heavy(exchange: Exchange, seconds: float) -> bool:
    return exchange.weight >= HEAVY_TCP_BYTES_PER_SECOND * seconds


def _has_share(part: float, rest: float, share: float) -> bool:
    return part > 0 and part >= share * (part + rest)
