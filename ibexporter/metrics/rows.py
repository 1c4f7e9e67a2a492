"""Turns each part of a snapshot into series."""

import operator
import platform
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress, count

from ibexporter import __version__
from ibexporter.analysis.link.bursts import BANDS
from ibexporter.diagnoses.catalogue import CAUSES, PRECEDENCE
from ibexporter.metrics import families as f
from ibexporter.metrics.families import Family, Rows
from ibexporter.model import counters
from ibexporter.model.hardware import FULL_MEMBER, PARTITION, Device, capacity
from ibexporter.model.records import RX, TX, Record
from ibexporter.model.snapshot import CounterValues, JobState, JobView, PortState, PortTraffic, Snapshot
from ibexporter.printable import printable


class Columns(Record, frozen=True, gc=False):
    """A family's series, as the encoder takes them."""

    labels: tuple[tuple[str, ...], ...]
    values: tuple[float, ...]


Series = Mapping[Family, Columns]


def _columns(table: Mapping[Family, Rows]) -> Series:
    return {family: Columns(*zip(*rows, strict=True)) for family, rows in table.items() if rows}


def _table() -> defaultdict[Family, list[tuple[tuple[str, ...], float]]]:
    return defaultdict(list)


def inventory(
    devices: Sequence[Device], lost: Sequence[str], ports: Sequence[PortState], simulated: bool
) -> Series:
    rows = _table()
    rows[f.BUILD].append(((__version__, platform.python_version()), 1))
    rows[f.SIMULATED].append(((), int(simulated)))
    rows[f.DEVICES].append(((), sum(device.is_fixed_adapter for device in devices)))
    rows[f.DEVICE_LOST] += [((name,), 1) for name in lost]
    for device in devices:
        rows[f.INFO].append(((device.name, device.board_id, device.firmware_version, device.hca_type), 1))
        if device.pcie:
            rows[f.PCIE_RATE].append(((device.name,), round(device.pcie.bytes_per_second)))
    for port in ports:
        device, info, link = port.device, port.info, port.link
        place = (device.pci_address, device.numa_node, info.guid or device.guid, str(info.lid or ""))
        rows[f.PORT_INFO].append(
            ((*port.id, device.driver, info.link_layer, "".join(info.netdevs[:1]), *place), 1)
        )
        for family, value in (
            (f.STATE, link.state),
            (f.PHYSICAL_STATE, link.physical_state),
            (f.RATE, link.rate),
            (f.SUPPORTED_RATE, port.tables.supported_rate or None),
            (f.MTU, port.tables.mtu or None),
        ):
            if value is not None:
                rows[family].append((port.id, value))
        if (data_rate := capacity(link, info)) and data_rate != link.rate:
            rows[f.DATA_RATE].append((port.id, data_rate))
        if device.is_transient:
            rows[f.TRANSIENT].append((port.id, 1))
        rows[f.PROBLEM] += [((*port.id, problem), 1) for problem in port.problems]
        rows[f.SATURATED] += [((*port.id, name), 1) for name in port.saturated]
        features = {
            "bytes": port.bytes_status,
            "lanes": port.lanes_status,
            "congestion": port.congestion_status,
            "ipoib": port.ipoib_status,
        }
        rows[f.FEATURE] += [((*port.id, *feature), 1) for feature in features.items() if feature[1]]
        for key in sorted({key for key in port.tables.pkeys if key & PARTITION}):
            rows[f.PKEY].append(((*port.id, f"0x{key:04x}", "full" if key & FULL_MEMBER else "limited"), 1))
        rows[f.SL_TO_VL] += [
            ((*port.id, str(level), str(lane)), 1) for level, lane in enumerate(port.tables.sl_to_vl)
        ]
    return _columns(rows)


class SlowCounters:
    """Most series are here, and few of them change. So where each value goes is worked out once."""

    def __init__(self) -> None:
        self._layout: object = None
        self._values: list[float] = []
        self._families: list[Family] = []  # of each value
        self._positions: dict[Family, list[int]] = {}
        self._series: dict[Family, Columns] = {}

    def __call__(self, owners: Sequence[CounterValues]) -> Series:
        before, values = self._values, [*chain.from_iterable([owner.values.values() for owner in owners])]
        changed = set(compress(self._families, map(operator.ne, values, before)))
        if (layout := [(owner.id, *owner.values) for owner in owners]) != self._layout:
            self._lay_out(owners)
            self._layout, changed = layout, set(self._families)
        self._values = values
        for family in changed:
            own = tuple(map(values.__getitem__, self._positions[family]))
            self._series[family] = Columns(self._series[family].labels, own)
        return self._series

    def _lay_out(self, owners: Sequence[CounterValues]) -> None:
        rows, position = _table(), count()
        self._families, self._positions = [], defaultdict(list)
        for owner in owners:
            labels = tuple(owner.id) if owner.id.number else (owner.id.device,)
            for counter in owner.values:
                family = f.OF_QUANTITY[counter.quantity]
                rows[family].append(((*labels, counter.index) if counter.index else labels, 0))
                self._families.append(family)
                self._positions[family].append(next(position))
        self._series = dict(_columns(rows))


def traffic(ports: Sequence[PortTraffic]) -> Series:
    rows: dict[Family, Rows] = {}
    for d in (TX, RX):
        counting = [(port, value) for port in ports if (value := port.bytes[d]) is not None]
        rows[f.OF_QUANTITY[counters.BYTES[d]]] = [(port.id, value) for port, value in counting]
        rows[f.PEAK[d]] = [(port.id, round(port.peaks[d])) for port, _ in counting if port.peaks]
        rows[f.BANDS[d]] = [
            ((*port.id, band), seconds and round(seconds, 2))
            for port, _ in counting
            for band, seconds in zip(BANDS, port.band_seconds[d], strict=False)
        ]
        rows[f.UNATTRIBUTED[d]] = [
            ((*port.id, reason), amount[d])
            for port, _ in counting
            for reason, amount in port.unattributed.items()
        ]
        rows[f.PENDING[d]] = [(port.id, port.pending[d]) for port, _ in counting if port.pending[d]]
    return _columns(rows)


def job_states(jobs: Sequence[JobState], shown_labels: Collection[str]) -> Series:
    rows = _table()
    for job in jobs:
        rows[f.JOB_SEEN].append(((job.id,), job.first_seen))
        rows[f.JOB_PARTIAL] += [((job.id,), 1)] if job.is_partial else []
        rows[f.JOB_NODES] += [((job.id,), job.hints.nodes)] if job.hints.nodes else []
        private = job.private_labels(shown_labels)
        described = (
            job.hints.partition,
            job.hints.array_id,
            *(private.get(label, "") for label in ("user", "account", "name")),
        )
        # Control characters are valid in a label, but would reach the terminal of whoever runs curl.
        rows[f.JOB_RECORD].append(((job.id, job.scheduler, *map(printable, described)), 1))
        if job.ended:
            continue
        rows[f.JOB_INFO].append(rows[f.JOB_RECORD][-1])
        rows[f.JOB_TRANSPORT].append(((job.id, job.verdict.value), 1))
        rows[f.JOB_UNKNOWN] += [((job.id, job.unknown_reason), 1)] if job.unknown_reason else []
        rows[f.JOB_FINDING] += [((job.id, code), 1) for code in job.findings]
        rows[f.JOB_POD] += [((job.id, pod), 1) for pod in job.pods]
        rows[f.JOB_PORT] += [((job.id, *port), 1) for port in job.ports]
        rows[f.JOB_CAUSE] += [((job.id, cause.code), 1) for cause in job.causes]
        rows[f.JOB_MAIN_CAUSE] += [
            ((job.id, cause.code, cause.actor), PRECEDENCE[cause.code]) for cause in job.causes[:1]
        ]
        requests = dict.fromkeys((job.id, r.setting, r.value, r.lane) for r in job.requested)
        rows[f.JOB_REQUESTED] += [(labels, 1) for labels in requests]
        rows[f.JOB_REQUEST_FAULT] += [
            ((job.id, code), 1) for code in sorted({fault.code for fault in job.request_faults})
        ]
    codes = sorted({labels[1] for labels, _ in rows[f.JOB_MAIN_CAUSE]})
    rows[f.CAUSE] += [((code, CAUSES[code].summary, CAUSES[code].fix), 1) for code in codes]
    return _columns(rows)


def job_traffic(jobs: Sequence[JobView]) -> Series:
    rows: dict[Family, Rows] = {}
    rows[f.JOB_QUIET] = [
        ((job.state.id,), int(job.quiet_seconds))
        for job in jobs
        if job.quiet_seconds is not None and not job.state.ended
    ]
    rows[f.JOB_ENDED] = [
        ((j.state.id,), round(j.state.first_seen + j.seconds, 3)) for j in jobs if j.state.ended
    ]
    rows[f.JOB_SECONDS] = [
        ((j.state.id, v.value), round(s, 1)) for j in jobs for v, s in j.life.seconds.items()
    ]
    rows[f.JOB_FALLBACK] = [
        ((j.state.id, code, actor), round(s, 1)) for j in jobs for code, actor, s in j.life.fallback_seconds
    ]
    rows[f.JOB_FINDING_SECONDS] = [
        ((j.state.id, finding.code), round(s, 1)) for j in jobs for finding, s in j.past_findings
    ]
    rows[f.JOB_PEAK] = [((j.state.id, *port), round(peak)) for j in jobs for port, peak, *_ in j.peaks]
    rows[f.JOB_LINK] = [((j.state.id, *port), rate) for j in jobs for port, _, rate, _ in j.peaks if rate]
    rows[f.JOB_LINK_DATA] = [
        ((j.state.id, *port), data) for j in jobs for port, _, stated, data in j.peaks if data != stated
    ]
    rows[f.JOB_PROBLEM] = [
        ((j.state.id, *port, name), round(s, 1)) for j in jobs for port, name, s in j.port_problems
    ]
    rows[f.JOB_ERRORS] = [((j.state.id, *port, name), n) for j in jobs for port, name, n in j.link_errors]
    delays = [((j.state.id, *r.port), r) for j in jobs for r in j.delays]
    rows[f.JOB_WAIT] = [(labels, round(r.wait_ticks)) for labels, r in delays if r.port_wait_ticks]
    rows[f.JOB_PAUSED] = [(labels, round(r.pause_seconds, 3)) for labels, r in delays if r.port_pause_seconds]
    lanes = [(j.state.id, r) for j in jobs for r in j.lanes]
    for d in (TX, RX):
        rows[f.JOB_RDMA[d]] = [
            ((j.state.id, *r.port, r.attribution), r.bytes[d]) for j in jobs for r in j.rdma
        ]
        rows[f.JOB_POSSIBLE[d]] = [((j.state.id, *r.port), r.bytes[d]) for j in jobs for r in j.possible]
        rows[f.JOB_PACKETS[d]] = [((j.state.id, *port), n[d]) for j in jobs for port, n in j.packets]
        for kind, pair in f.JOB_LANES.items():
            rows[pair[d]] = [((job, *r.port, r.lane), r.bytes[d]) for job, r in lanes if r.kind == kind]
        rows[f.JOB_TCP[d]] = [((j.state.id, r.peer, r.interface), r.bytes[d]) for j in jobs for r in j.tcp]
    return _columns(rows)


def exporter(snapshot: Snapshot) -> Series:
    sources = [((source.name, source.device), source) for source in snapshot.sources]
    process = snapshot.process
    rows: dict[Family, Rows] = {
        f.RELOADED: [((), int(not snapshot.has_refused_config))],
        f.SAMPLED: [((), round(snapshot.wall_time, 3))],
        f.SOURCE_SUCCESS: [(labels, int(source.success)) for labels, source in sources],
        f.SOURCE_STALE: [(labels, int(source.stale)) for labels, source in sources],
        f.SOURCE_DURATION: [(labels, round(source.duration, 4)) for labels, source in sources],
        f.SOURCE_AGE: [(labels, round(source.age)) for labels, source in sources],
        f.SOURCE_ERRORS: [(labels, source.errors) for labels, source in sources],
        f.UNRECOGNISED: [((name,), number) for name, number in snapshot.unrecognised.items()],
        f.OVER_LIMIT: [((), snapshot.jobs_over_limit)],
        f.CPU: [((), round(process.cpu_seconds, 3))],
        f.MEMORY: [((), process.resident_bytes)],
        f.STARTED: [((), round(process.started, 3))],
    }
    return _columns(rows)
