"""The demo's adapters: eight InfiniBand rails, the last one sick, and a RoCE bond for storage."""

from ibexporter.demo.adapter import Carrier
from ibexporter.kernel import drivers, ethtool, mad
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import ACTIVE, Device, Link, Pcie, PortInfo, Tables
from ibexporter.model.records import RX, TX

SICK_RAIL, STORAGE_RAIL = 7, 8
LANES = 4
TABLES = Tables(pkeys=(0xFFFF, 0x8002), sl_to_vl=tuple(level % LANES for level in range(16)))
MLX5 = drivers.identify("mlx5_core", (), "")
PACKET_COUNTERS = [Counter(quantity, quantity.metric) for quantity in counters.PACKETS]
HARDWARE = {name: MLX5.hardware_counter(name) for name in counters.HARDWARE}
WIDE_LANES = [attribute for attribute in mad.ATTRIBUTES if attribute.code == "Q"]


def describe(rail: int) -> tuple[Device, PortInfo, Link]:
    is_storage = rail == STORAGE_RAIL
    device = Device(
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
        allows_hiding=True,
        numbers_packets=True,
    )
    infiniband = PortInfo("InfiniBand", lid=10 + rail, manager_lid=1, netdevs=(f"ib{rail}",))
    info = PortInfo("Ethernet", netdevs=("bond0",), has_ip_gid=True) if is_storage else infiniband
    width = 2 if rail in (SICK_RAIL, STORAGE_RAIL) else 4
    return device, info, Link(ACTIVE, 5, width * 12_500_000_000, width, "NDR")


def slow_counters(rail: int, carrier: Carrier, seconds: int) -> dict[Counter, int]:
    """After the node has been up for `seconds`."""
    values = dict.fromkeys((*counters.STANDARD.values(), *HARDWARE.values()), 0)
    values |= zip(PACKET_COUNTERS, map(int, carrier.total.packets), strict=True)
    waits_per_packet = 2 if rail == SICK_RAIL else 0.05
    values[counters.STANDARD["port_xmit_wait"]] = int(carrier.total.packets[TX] * waits_per_packet) % (
        1 << 31
    )
    if rail == SICK_RAIL:
        values[counters.STANDARD["link_error_recovery"]] = 255
        values[counters.STANDARD["symbol_error"]] = seconds // 3 % 60_000
        values[HARDWARE["packet_seq_err"]] = 2 * seconds
    if rail != STORAGE_RAIL:
        for attribute in WIDE_LANES:
            for lane in range(LANES):
                moved, direction = carrier.lanes[lane], RX if "Rcv" in attribute.name else TX
                amount = moved.bytes[direction] / 4 if attribute.scale == 4 else moved.packets[direction]
                is_wait = attribute.quantity is counters.VL_WAIT
                values[attribute.counters[lane]] = int(amount * (100 * waits_per_packet if is_wait else 1))
        return values
    values |= {HARDWARE["np_cnp_sent"]: 40 * seconds, HARDWARE["rp_cnp_handled"]: 25 * seconds}
    for direction, word in ((TX, "tx"), (RX, "rx")):
        totals = {
            "bytes": carrier.total.bytes[direction],
            "packets": carrier.total.packets[direction],
            "pause": 12 * seconds,
            "pause_duration": 3000 * seconds,
        }
        for name, total in totals.items():
            if priority := ethtool.statistic(f"{word}_prio3_{name}"):
                values[priority] = int(total)
    return values
