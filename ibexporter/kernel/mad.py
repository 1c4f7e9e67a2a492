"""InfiniBand counters per virtual lane and service level, and the tables that explain them."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ibexporter.kernel.umad import DIRECTED_SUBNET, MELLANOX, PERFORMANCE
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity, ceiling
from ibexporter.model.hardware import FULL_MEMBER
from ibexporter.model.records import RX, TX

# Takes the class, attribute, modifier, LID and PKey index, as `Umad.get` does.
Get = Callable[[int, int, int, int, int], bytes | None]

CLASS_PORT_INFO, PORT_INFO, PKEY_TABLE, SL_TO_VL_TABLE = 0x01, 0x15, 0x16, 0x17
# The mlx5 driver's stand-in for firmware shows this mask, and answers any attribute with PortCounters.
MLX5_EMULATION = 0x0200
LANES_BY_CODE = {1: 1, 2: 2, 3: 4, 4: 8, 5: 15}
PKEY_BLOCKS = 4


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
        values = struct.unpack_from(
            f">{16 if self.quantity.label == 'sl' else lanes}{self.code}", data, self.offset
        )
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


def parse_sl_to_vl(data: bytes) -> tuple[int, ...]:
    return tuple(nibble for byte in data[:8] for nibble in (byte >> 4, byte & 15))


def pkey_index(pkeys: tuple[int, ...]) -> int:
    """Two limited members cannot talk, not even a port to itself."""
    full = [index for index, key in enumerate(pkeys) if key > FULL_MEMBER]
    return pkeys.index(0xFFFF) if 0xFFFF in pkeys else min(full, default=0)


class LaneReader:
    """Probes an active port once, and from then on asks only for what it answered."""

    def __init__(self, get: Get, driver: str) -> None:
        self._get = get
        self._driver = driver
        self._supported: list[LaneAttribute] | None = None
        # With the wrong M_Key each attempt raises a trap at the subnet manager, so there is only one.
        self._answers_subnet = True
        self._lanes = 8
        self.status = "unsupported"
        self.sl_to_vl: tuple[int, ...] = ()
        self.pkeys: tuple[int, ...] = ()

    def read_tables(self) -> None:
        if info := self._ask_subnet(PORT_INFO):
            self._lanes = LANES_BY_CODE.get(info[43] >> 4, self._lanes)
        self._answers_subnet = bool(info)
        self.sl_to_vl = parse_sl_to_vl(self._ask_subnet(SL_TO_VL_TABLE) or b"")
        self.pkeys = ()
        while len(self.pkeys) < 32 * PKEY_BLOCKS and (
            data := self._ask_subnet(PKEY_TABLE, len(self.pkeys) // 32)
        ):
            self.pkeys += struct.unpack_from(">32H", data)
            if not any(self.pkeys[-8:]):
                break

    def probe_again(self) -> None:
        """For a port that answered nothing at all: its subnet manager may not have been ready."""
        self._supported = self._supported or None

    def read(self, lid: int, pkeys: tuple[int, ...]) -> dict[Counter, int]:
        def ask(mad_class: int, attribute: int) -> bytes | None:
            return self._get(mad_class, attribute, 0, lid, pkey_index(pkeys))

        if self._supported is None:
            self._supported = self._probe(ask)
        found: dict[Counter, int] = {}
        for attribute in self._supported:
            if data := ask(attribute.mad_class, attribute.id):
                found |= attribute.parse(data, self._lanes)
        if self._supported:
            self.status = "available" if found else "unanswered"
        return found

    def _probe(self, ask: Callable[[int, int], bytes | None]) -> list[LaneAttribute]:
        info = ask(PERFORMANCE, CLASS_PORT_INFO)
        if not info:
            self.status = "unanswered"
            return []
        if self._driver == "mlx5" and int.from_bytes(info[2:4]) == MLX5_EMULATION:
            return []
        chosen: dict[Quantity, LaneAttribute] = {}
        for attribute in ATTRIBUTES:
            applies = attribute.mad_class != MELLANOX or self._driver.startswith("mlx")
            if applies and attribute.quantity not in chosen and ask(attribute.mad_class, attribute.id):
                chosen[attribute.quantity] = attribute
        return list(chosen.values())

    def _ask_subnet(self, attribute: int, modifier: int = 0) -> bytes | None:
        return self._get(DIRECTED_SUBNET, attribute, modifier, 0, 0) if self._answers_subnet else None
