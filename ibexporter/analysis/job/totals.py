"""Takes a job's port use sample by sample, and fills its view with its totals, rates and peaks."""

import operator

from msgspec.structs import astuple, replace

from ibexporter.analysis.job.port_use import JobPortUse
from ibexporter.analysis.rdma.lane_split import LaneShare
from ibexporter.analysis.rdma.smoothing import PACKETS, POSSIBLE
from ibexporter.analysis.tcp.connections import TcpAccount
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, TX, Pair, add, subtract
from ibexporter.model.snapshot import Delays, JobView, LaneBytes, PortState, Rates, RdmaBytes, TcpBytes

# A rate covers at least this long. A shorter time would follow a job sooner, and jump more between samples.
RATE_SECONDS = 2.5


class Totals:
    def __init__(self, now: float) -> None:
        self._rdma: dict[tuple[PortId, str], Pair] = {}  # The key has the kind of account.
        self._lanes: dict[tuple[PortId, str, str], Pair] = {}
        self._delays: dict[PortId, Delays] = {}
        self._link_errors: dict[tuple[PortId, str], int] = {}
        self._peaks: dict[PortId, tuple[float, float, float]] = {}
        self._problems: dict[tuple[PortId, str], float] = {}
        self.rdma_bytes = 0  # This counts both directions together.
        self._rates_time = now
        self._totals_at_rates: dict[object, Pair] = {}
        self._rates: dict[object, Rates] = {}

    def add_port_use(self, use: JobPortUse) -> None:
        for port, kind, amount in use.credits:
            self._rdma[port, kind] = add(self._rdma.get((port, kind), (0, 0)), amount)
            if kind not in (POSSIBLE, PACKETS):
                self.rdma_bytes += sum(amount)
        for port, rate, link_rate, data_rate in use.rates:
            peak = self._peaks[port][0] if port in self._peaks else 0
            self._peaks[port] = max(rate, peak), link_rate, data_rate
        for port, share in use.lanes:
            self._add_lanes(port, share)
        for port, errors in use.errors:
            for name, number in errors.items():
                self._link_errors[port, name] = self._link_errors.get((port, name), 0) + number

    def by_port(self, with_possible: bool) -> dict[PortId, Pair]:
        totals: dict[PortId, Pair] = {}
        for (port, kind), amount in self._rdma.items():
            if kind != PACKETS and (with_possible or kind != POSSIBLE):
                totals[port] = add(totals.get(port, (0, 0)), amount)
        return totals

    def count_problems(self, port: PortState, seconds: float) -> None:
        for problem in port.problems:
            self._problems[port.id, problem] = self._problems.get((port.id, problem), 0) + seconds

    def _add_lanes(self, port: PortId, share: LaneShare) -> None:
        for lane, amount in share.lanes.items():
            key = port, share.kind, lane
            self._lanes[key] = add(self._lanes.get(key, (0, 0)), amount)
        if any(share.port_delay):
            _, *earlier = astuple(self._delays.get(port, Delays(port)))
            self._delays[port] = Delays(port, *map(operator.add, earlier, (*share.delay, *share.port_delay)))

    def fill(self, view: JobView, account: TcpAccount, now: float) -> JobView:
        tcp = {key: (total[TX], total[RX]) for key, total in account.totals.items()}
        if now == self._rates_time:
            # What the first sample brings moved before it, so it belongs to no rate.
            self._totals_at_rates = dict([*self._rdma.items(), *tcp.items()])
        elif now - self._rates_time >= RATE_SECONDS:
            self._update_rates(now, dict([*self._rdma.items(), *tcp.items()]))
        rows = [RdmaBytes(*key, amount, self._rates.get(key, (0, 0))) for key, amount in self._rdma.items()]
        return replace(
            view,
            rdma=tuple(row for row in rows if row.attribution not in (POSSIBLE, PACKETS)),
            possible=tuple(row for row in rows if row.attribution == POSSIBLE),
            packets=tuple((row.port, row.bytes) for row in rows if row.attribution == PACKETS),
            lanes=tuple(LaneBytes(*key, amount) for key, amount in self._lanes.items()),
            delays=tuple(self._delays.values()),
            tcp=tuple(
                TcpBytes(*key, account.kinds[key[1]], amount, self._rates.get(key, (0, 0)))
                for key, amount in tcp.items()
            ),
            peaks=tuple((port, *rates) for port, rates in self._peaks.items()),
            port_problems=tuple((*key, seconds) for key, seconds in self._problems.items()),
            link_errors=tuple((*key, number) for key, number in self._link_errors.items()),
        )

    def _update_rates(self, now: float, totals: dict[object, Pair]) -> None:
        seconds = now - self._rates_time
        self._rates = {}
        for key, amount in totals.items():
            sent, received = subtract(amount, self._totals_at_rates.get(key, (0, 0)))
            self._rates[key] = sent / seconds, received / seconds
        self._rates_time, self._totals_at_rates = now, totals
