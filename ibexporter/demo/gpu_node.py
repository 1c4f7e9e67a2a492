"""A demo node's adapters: eight InfiniBand rails, the last two on one card, and a RoCE bond for storage."""

from ibexporter.demo.adapter import RETRIES, SimulatedAdapter
from ibexporter.kernel import drivers
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import ACTIVE, Device, Gid, GpuDirect, Link, Pcie, PortInfo, Tables
from ibexporter.model.records import TX

# On one node, this rail has errors and half its width.
SICK_RAIL = 7
STORAGE_RAIL = 8
# The ranks at the far end of this rail are slow to post their buffers.
NOT_READY_RAIL = 3
LANES = 4
STORAGE_PRIORITY = 3
# This is NDR's 400 Gb/s.
LINK_BYTES_PER_SECOND = 50_000_000_000
TABLES = Tables((0xFFFF, 0x8002), tuple(level % LANES for level in range(16)), 4096, 4, LINK_BYTES_PER_SECOND)
MLX5 = drivers.identify("mlx5_core", (), "")
PACKET_COUNTERS = [Counter(quantity, quantity.metric) for quantity in counters.PACKETS]
HARDWARE = {name: MLX5.hardware_counter(name) for name in counters.HARDWARE} | {RETRIES.name: RETRIES}
ETHERNET = {
    quantity: Counter(quantity, quantity.metric)
    for quantity in (counters.CRC_ERRORS, counters.SYMBOL_ERRORS, counters.LINK_DROPS, *counters.DISCARDS)
}
NARROW_COUNTERS = [counter for counter in counters.STANDARD.values() if counter is not counters.TRANSMIT_WAIT]


def describe(node: int, rail: int, is_sick: bool) -> tuple[Device, PortInfo, Link]:
    slot, function = (6, 1) if rail == SICK_RAIL else (rail, 0)
    device = Device(
        "mlx5_bond_0" if rail == STORAGE_RAIL else f"mlx5_{rail}",
        "mlx5",
        board_id="SIMULATED",
        firmware_version="0.0.0",
        hca_type="simulated",
        guid=f"0200:0000:{node:04x}:000{rail}",
        pci_address=f"0000:{0x18 + 0x10 * slot:02x}:00.{function}",
        numa_node=str(rail // 5),
        pcie=Pcie(32, 16),
        files=(f"uverbs{rail}",),
        allows_hiding=True,
        numbers_packets=True,
        gpu_direct=GpuDirect.PEER_MEMORY,
    )
    if rail == STORAGE_RAIL:
        gids = (Gid(0, False, False, False), Gid(3, True, True, True))
        info = PortInfo("Ethernet", netdevs=("bond0",), has_ip_gid=True, gids=gids)
        return device, info, Link(ACTIVE, 5, LINK_BYTES_PER_SECOND // 2, members=2)
    info = PortInfo("InfiniBand", lid=10 * (node + 1) + rail, manager_lid=1, netdevs=(f"ib{rail}",))
    return (
        device,
        info,
        Link(
            ACTIVE,
            5,
            LINK_BYTES_PER_SECOND // 2 if is_sick else LINK_BYTES_PER_SECOND,
            2 if is_sick else 4,
            "NDR",
        ),
    )


def slow_counters(adapter: SimulatedAdapter, is_sick: bool, seconds: int) -> dict[Counter, int]:
    """Returns the error, packet and lane counters after the node has been up for `seconds`."""
    total = adapter.carrier.total
    values = dict.fromkeys((*NARROW_COUNTERS, *HARDWARE.values()), 0) | adapter.lane_counters()
    values |= zip(PACKET_COUNTERS, map(int, total.packets), strict=True)
    if not adapter.info.is_infiniband:
        notifications = {HARDWARE["np_cnp_sent"]: 40 * seconds, HARDWARE["rp_cnp_handled"]: 25 * seconds}
        return values | notifications | dict.fromkeys(ETHERNET.values(), 0)
    values[counters.WIDE_TRANSMIT_WAIT] = int(total.waits)
    if adapter.device.name == f"mlx5_{NOT_READY_RAIL}":
        values[HARDWARE["rnr_nak_retry_err"]] = int(total.packets[TX] / 50) % (1 << 32)
    if is_sick:
        values[counters.STANDARD["link_error_recovery"]] = 255
        values[counters.STANDARD["symbol_error"]] = seconds // 3 % 60_000
        values[RETRIES] = int(total.packets[TX] / 2000) % (1 << 32)
    return values
