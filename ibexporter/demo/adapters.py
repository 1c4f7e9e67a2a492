"""The simulated adapters: eight InfiniBand rails, the last one sick, and a RoCE bond for storage."""

from collections import defaultdict
from collections.abc import Sequence

from ibexporter.demo.templates import GB, SimulatedJob
from ibexporter.kernel import drivers, ethtool, mad
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import (
    ACTIVE,
    Device,
    DeviceReading,
    Ipoib,
    Link,
    Pcie,
    PortId,
    PortInfo,
    PortReading,
    Tables,
)
from ibexporter.model.usage import RTS, QueuePair, Resources, Usage

SICK_RAIL, STORAGE_RAIL = 7, 8
FULL_PACKET = 4096 + 24
LANES = 4
TABLES = Tables(pkeys=(0xFFFF, 0x8002), sl_to_vl=tuple(level % LANES for level in range(16)))
MLX5 = drivers.identify("mlx5_core", (), "")
PACKETS = [Counter(quantity, quantity.metric) for quantity in counters.PACKETS]
HARDWARE = {name: MLX5.hardware_counter(name) for name in counters.HARDWARE}
WIDE_LANES = [attribute for attribute in mad.ATTRIBUTES if attribute.code == "Q"]


class SimulatedAdapter:
    def __init__(self, rail: int) -> None:
        self.rail = rail
        is_storage = rail == STORAGE_RAIL
        self.device = Device(
            "mlx5_bond_0" if is_storage else f"mlx5_{rail}",
            "mlx5",
            board_id="SIMULATED",
            firmware_version="0.0.0",
            hca_type="simulated",
            guid=f"0200:0000:0000:000{rail}",
            pci_address=f"0000:{0x18 + 0x10 * rail:02x}:00.0",
            numa_node=str(rail // 5),
            pcie=Pcie(32, 16),
            files=(f"uverbs{rail}",),
            hides_queue_pairs=True,
        )
        infiniband = PortInfo("InfiniBand", lid=10 + rail, manager_lid=1, netdevs=(f"ib{rail}",))
        self._info = PortInfo("Ethernet", netdevs=("bond0",), has_ip_gid=True) if is_storage else infiniband
        width = 2 if rail in (SICK_RAIL, STORAGE_RAIL) else 4
        self._link = Link(ACTIVE, 5, width * 12_500_000_000, width, "NDR")
        self._bytes = self._packets = self._ipoib = 0
        self._values: defaultdict[Counter, int] = defaultdict(int)
        self._swept: dict[Counter, int] = {}
        self._ticks = 0

    def read(
        self, now: float, jobs: Sequence[SimulatedJob], packets: dict[int, int], ipoib_bytes: int
    ) -> DeviceReading:
        """`packets` are what each job has moved on each of its rails since the last reading."""
        users = [job for job in jobs if self.rail in job.template.rails]
        by_lane = [
            sum(packets[job.number] for job in users if job.template.lane == lane) for lane in range(LANES)
        ]
        if self.rail == STORAGE_RAIL:
            by_lane[0] += int(2 * GB * (1 + self._ticks % 20 / 10)) // FULL_PACKET
        ipoib = ipoib_bytes // FULL_PACKET if self.rail == 0 else 0
        by_lane[0] += ipoib
        self._ipoib += ipoib
        self._packets += sum(by_lane)
        self._bytes += sum(by_lane) * FULL_PACKET
        self._count(by_lane)
        if self._ticks % 5 == 0:
            self._swept = dict(self._values)
        self._ticks += 1

        ipoib_payload = self._ipoib * (FULL_PACKET - 32)
        port = PortReading(
            PortId(self.device.name, "1"),
            self._info,
            self._link,
            (self._bytes, self._bytes),
            self._swept,
            tables=TABLES if self._info.is_infiniband else Tables(),
            lanes_status="available",
            ipoib=Ipoib(ipoib_payload, ipoib_payload, self._ipoib, self._ipoib),
            packets=(self._packets, self._packets),
        )
        pairs = [
            QueuePair(job.number, 1, job.number, "", 1, True, RTS, job.sequence % 2**24, job.sequence % 2**24)
            for job in users
        ]
        usage = Usage(Resources(len(users), len(users), len(users)), frozenset(job.number for job in users))
        return DeviceReading(now, self.device, (port,), usage=usage, queue_pairs=pairs, listing_period=0.1)

    def _count(self, by_lane: Sequence[int]) -> None:
        values, total = self._values, sum(by_lane)
        waits_per_packet = 200 if self.rail == SICK_RAIL else 5
        for counter in (*counters.STANDARD.values(), *HARDWARE.values()):
            values[counter] += 0
        for counter in PACKETS:
            values[counter] += total
        wait = counters.STANDARD["port_xmit_wait"]
        values[wait] = (values[wait] + total * waits_per_packet // 100) % (1 << 31)
        if self.rail == SICK_RAIL:
            values[counters.STANDARD["link_error_recovery"]] = 255
            values[counters.STANDARD["symbol_error"]] = self._ticks // 3 % 60_000
            values[HARDWARE["packet_seq_err"]] += 2
        if self.rail == STORAGE_RAIL:
            values[HARDWARE["np_cnp_sent"]] += 40
            values[HARDWARE["rp_cnp_handled"]] += 25
            steps = {"bytes": total * FULL_PACKET, "packets": total, "pause": 12, "pause_duration": 3000}
            for name, step in steps.items():
                for direction in ("tx", "rx"):
                    if priority := ethtool.priority_counter(f"{direction}_prio3_{name}"):
                        values[priority] += step
            return
        for attribute in WIDE_LANES:
            is_wait = attribute.quantity is counters.VL_WAIT
            per_packet = waits_per_packet if is_wait else FULL_PACKET // 4 if attribute.scale == 4 else 1
            for lane, count in enumerate(by_lane):
                values[attribute.counters[lane]] += count * per_packet
