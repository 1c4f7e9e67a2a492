"""Turns a port's answers to management datagrams into counters for each lane, and the tables that explain
them.

The numbers of attributes and bits are those of the InfiniBand specification, and of Mellanox's vendor class.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ibexporter.kernel.umad import DIRECTED_SUBNET, MELLANOX, PERFORMANCE
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity, ceiling
from ibexporter.model.hardware import FULL_MEMBER, Tables
from ibexporter.model.records import RX, TX

# A `Get` takes the class, attribute and modifier, and answers as `Umad.get` does.
Get = Callable[[int, int, int], bytes | None]

CLASS_PORT_INFO = 0x01
PORT_COUNTERS = 0x12
EXTENDED_COUNTERS = 0x1D
PORT_INFO = 0x15
PKEY_TABLE = 0x16
SL_TO_VL_TABLE = 0x17
GENERAL_INFO = 0x17
# Every port answers this attribute of each class, unless a key protects it.
ALWAYS_ANSWERED = {PERFORMANCE: PORT_COUNTERS, MELLANOX: GENERAL_INFO, DIRECTED_SUBNET: PORT_INFO}
HAS_WIDE_WAIT = 0x40
WIDE_WAIT_OFFSET = 168
# The mlx5 driver's stand-in for firmware shows this mask, and answers any attribute with PortCounters.
MLX5_EMULATION = 0x0200
LANES_BY_CODE = {1: 1, 2: 2, 3: 4, 4: 8, 5: 15}
# A block holds 32 keys, so these cover the 128 of an mlx5 port.
MOST_PKEY_BLOCKS = 4
# The keys are bits in PortInfo. Speeds are Gb/s a lane, as the kernel states them.
WIDTHS = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
SPEEDS = {1: 2.5, 2: 5, 4: 10}
EXTENDED_SPEEDS = {1: 14, 2: 25, 4: 50, 8: 100}
XDR_GIGABITS_PER_SECOND = 200
HAS_EXTENDED_SPEEDS = 0x4000
HAS_SECOND_MASK = 0x8000
HAS_XDR_SPEEDS = 0x800


@dataclass(frozen=True, eq=False)
class LaneAttribute:
    """Sixteen big-endian counters in a row."""

    name: str
    mad_class: int
    id: int
    quantity: Quantity
    offset: int
    code: str
    scale: int = 1

    @cached_property
    def counters(self) -> list[Counter]:
        top = None if self.code == "Q" else ceiling(8 * struct.calcsize(f">{self.code}"))
        return [Counter(self.quantity, f"{self.name}{n}", str(n), self.scale, top) for n in range(16)]

    def parse(self, data: bytes, lanes: int) -> dict[Counter, int]:
        count = 16 if self.quantity.label == "sl" else lanes
        values = struct.unpack_from(f">{count}{self.code}", data, self.offset)
        return dict(zip(self.counters, values, strict=False))


# For each quantity the first attribute that the port answers is used, so the wide ones come first.
ATTRIBUTES = (
    LaneAttribute("PortXmitDataVLExt", MELLANOX, 0x74, counters.VL_BYTES[TX], 4, "Q", 4),
    LaneAttribute("PortRcvDataVLExt", MELLANOX, 0x73, counters.VL_BYTES[RX], 4, "Q", 4),
    LaneAttribute("PortXmitPktVLExt", MELLANOX, 0x76, counters.VL_PACKETS[TX], 4, "Q"),
    LaneAttribute("PortRcvPktVLExt", MELLANOX, 0x75, counters.VL_PACKETS[RX], 4, "Q"),
    LaneAttribute("PortXmitWaitVLExt", MELLANOX, 0x77, counters.VL_WAIT, 4, "Q"),
    LaneAttribute("PortXmitDataSLExt", PERFORMANCE, 0x38, counters.SL_BYTES[TX], 8, "Q", 4),
    LaneAttribute("PortRcvDataSLExt", PERFORMANCE, 0x39, counters.SL_BYTES[RX], 8, "Q", 4),
    LaneAttribute("PortXmitDataVL", MELLANOX, 0x61, counters.VL_BYTES[TX], 4, "I", 4),
    LaneAttribute("PortRcvDataVL", MELLANOX, 0x60, counters.VL_BYTES[RX], 4, "I", 4),
    LaneAttribute("PortXmitPktVL", MELLANOX, 0x63, counters.VL_PACKETS[TX], 4, "I"),
    LaneAttribute("PortRcvPktVL", MELLANOX, 0x62, counters.VL_PACKETS[RX], 4, "I"),
    LaneAttribute("PortVLXmitWait", PERFORMANCE, 0x1C, counters.VL_WAIT, 4, "H"),
    LaneAttribute("PortXmitDataSL", PERFORMANCE, 0x36, counters.SL_BYTES[TX], 4, "I", 4),
    LaneAttribute("PortRcvDataSL", PERFORMANCE, 0x37, counters.SL_BYTES[RX], 4, "I", 4),
)
COUNTERS = {
    counter.name: counter
    for counter in (counters.WIDE_TRANSMIT_WAIT, *(c for attribute in ATTRIBUTES for c in attribute.counters))
}


def parse_port_info(info: bytes) -> Tables:
    mask, second_mask = int.from_bytes(info[20:24]), int.from_bytes(info[60:62])
    speeds = [speed for bit, speed in SPEEDS.items() if info[32] >> 4 & bit]
    if mask & HAS_EXTENDED_SPEEDS:
        speeds += [speed for bit, speed in EXTENDED_SPEEDS.items() if info[62] & bit]
    if mask & HAS_SECOND_MASK and second_mask & HAS_XDR_SPEEDS and info[56] >> 3 & 1:
        speeds.append(XDR_GIGABITS_PER_SECOND)
    width = max((lanes for bit, lanes in WIDTHS.items() if info[30] & bit), default=0)
    mtu_code = info[36] >> 4
    return Tables(
        mtu=128 << mtu_code if 1 <= mtu_code <= 5 else 0,
        supported_width=width,
        supported_rate=round(width * max(speeds, default=0) * 125e6),
    )


def parse_sl_to_vl(data: bytes) -> tuple[int, ...]:
    return tuple(nibble for byte in data[:8] for nibble in (byte >> 4, byte & 15))


def pkey_index(pkeys: tuple[int, ...]) -> int:
    """Two limited members cannot talk, not even a port to itself."""
    full = [index for index, key in enumerate(pkeys) if key > FULL_MEMBER]
    return pkeys.index(0xFFFF) if 0xFFFF in pkeys else min(full, default=0)


class LaneReader:
    """Probes an active port once, and from then on asks only for what it answered."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._supported: list[LaneAttribute] = []
        self._probed_classes: set[int] = set()
        self._has_wide_wait = False
        self._lanes = 8

    def classes(self) -> tuple[int, ...]:
        return (PERFORMANCE, MELLANOX) if self._driver.startswith("mlx") else (PERFORMANCE,)

    def probe(self, get: Get, mad_class: int) -> None:
        if mad_class in self._probed_classes:
            return
        self._probed_classes.add(mad_class)
        if mad_class == PERFORMANCE:
            info = get(PERFORMANCE, CLASS_PORT_INFO, 0) or bytes(8)
            if self._driver == "mlx5" and int.from_bytes(info[2:4]) == MLX5_EMULATION:
                self._probed_classes.add(MELLANOX)
                return
            self._has_wide_wait = bool(info[7] & HAS_WIDE_WAIT)
        chosen = {attribute.quantity: attribute for attribute in self._supported}
        for attribute in ATTRIBUTES:
            best = chosen.get(attribute.quantity)
            is_better = not best or ATTRIBUTES.index(attribute) < ATTRIBUTES.index(best)
            if attribute.mad_class == mad_class and is_better and get(mad_class, attribute.id, 0):
                chosen[attribute.quantity] = attribute
        self._supported = list(chosen.values())

    @property
    def has_lanes(self) -> bool:
        return bool(self._supported)

    def read(self, get: Get) -> dict[Counter, int]:
        found: dict[Counter, int] = {}
        for attribute in self._supported:
            if data := get(attribute.mad_class, attribute.id, 0):
                found |= attribute.parse(data, self._lanes)
        if self._has_wide_wait and (data := get(PERFORMANCE, EXTENDED_COUNTERS, 0)):
            (found[counters.WIDE_TRANSMIT_WAIT],) = struct.unpack_from(">Q", data, WIDE_WAIT_OFFSET)
        return found

    def read_tables(self, get: Get) -> Tables | None:
        if not (info := get(DIRECTED_SUBNET, PORT_INFO, 0)):
            return None
        self._lanes = LANES_BY_CODE.get(info[43] >> 4, self._lanes)
        sl_to_vl = parse_sl_to_vl(get(DIRECTED_SUBNET, SL_TO_VL_TABLE, 0) or b"")
        pkeys: tuple[int, ...] = ()
        while len(pkeys) < 32 * MOST_PKEY_BLOCKS and (
            data := get(DIRECTED_SUBNET, PKEY_TABLE, len(pkeys) // 32)
        ):
            pkeys += struct.unpack_from(">32H", data)
            if not any(pkeys[-8:]):
                break
        return replace(parse_port_info(info), pkeys=pkeys, sl_to_vl=sl_to_vl)
