"""Reads a RoCE port's priorities, errors and pauses from the statistics that `ethtool -S` shows."""

import array
import fcntl
import os
import re
import socket
import struct
from collections.abc import Sequence
from functools import cache

from ibexporter.kernel.files import decode
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.records import RX, TX

# These numbers are from linux/sockios.h and linux/ethtool.h.
SIOCETHTOOL = 0x8946
GSTRINGS = 0x1B
GSTATS = 0x1D
GSSET_INFO = 0x37
STATISTICS_SET = 1
NAME_BYTES = 32
# Older kernels write as many entries as the driver has at that moment, whatever the buffer's size.
# So each buffer has room for at least this many, which is more than any driver has.
BUFFER_STATISTICS = 1 << 15

# A row is a pair of quantities (sent, received), the factor to their unit, and the names that the drivers use.
# Names that end in `.nic` are ice's, those with `pri#`, `frames` or `stat` bnxt_en's, and the rest mlx5's or mlx4's.
# In a name, {0} stands for `tx` or `rx`, and # for the priority.
_BY_DIRECTION = (
    (counters.PRIORITY_BYTES, 1, "{0}_prio_?#_bytes|{0}_bytes_pri#"),
    (counters.PRIORITY_PACKETS, 1, "{0}_prio_?#_packets|{0}_packets_pri#"),
    (counters.PRIORITY_PAUSES, 1, r"{0}_prio#_pause|{0}_pause_prio_#|{0}_pfc_ena_frames_pri#|{0}_priority_#_xoff\.nic"),
    (counters.PRIORITY_PAUSED, 1e-6, "{0}_prio#_pause_duration|{0}_pause_duration_prio_#|pfc_pri#_{0}_duration_us"),
    (counters.PAUSES, 1, r"{0}_global_pause|{0}_pause_frames|link_xoff_{0}\.nic"),
    (counters.PAUSED, 1e-6, "{0}_global_pause_duration"),
    (counters.DISCARDS, 1, r"{0}_discards_phy|{0}_stat_discard|{0}_dropped\.nic"),
)  # fmt: skip
_PATTERNS = (
    *(
        (quantities[direction], scale, pattern.format(word))
        for quantities, scale, pattern in _BY_DIRECTION
        for direction, word in ((TX, "tx"), (RX, "rx"))
    ),
    (counters.PRIORITY_DISCARDS, 1, "rx_prio#_discards"),
    (counters.PRIORITY_MARKED, 1, "rx_prio#_marked"),
    (counters.CRC_ERRORS, 1, r"rx_crc_errors_phy|rx_fcs_err_frames|rx_crc_errors\.nic"),
    (counters.SYMBOL_ERRORS, 1, r"rx_symbol_err_phy|illegal_bytes\.nic"),
    (counters.LINK_DROPS, 1, "link_down_events(?:_phy)?"),
)
# bnxt_en counts for each queue, and repeats a queue's values for every priority that is mapped to it.
_OF_QUEUE = re.compile(r"[rt]x_(bytes|packets)_pri[0-7]")
# Most of the thousands of names belong to single rings. This skips them quickly, and must let every pattern through.
_WORTH_MATCHING = re.compile("pri|pause|xoff|disc|drop|crc|fcs|symbol|illegal|link_down")


@cache
def statistic(name: str) -> Counter | None:
    for quantity, scale, pattern in _PATTERNS:
        if match := re.fullmatch(pattern.replace("#", "([0-7])"), name):
            return Counter(
                quantity, name, index=match[match.lastindex] if match.lastindex else "", scale=scale
            )
    return None


def _ask(netdev: str, request: bytes, room: int) -> bytes:
    """Returns what the kernel wrote after the request."""
    buffer = array.array("B", request + bytes(room))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(netdev), buffer.buffer_info()[0]))
    return buffer.tobytes()[len(request) :]


def _read_raw(netdev: str) -> tuple[bytes, Sequence[int]]:
    (count,) = struct.unpack("=I", _ask(netdev, struct.pack("=IIQ", GSSET_INFO, 0, 1 << STATISTICS_SET), 4))
    if not count:
        return b"", ()
    room = max(2 * count, BUFFER_STATISTICS)
    names = _ask(netdev, struct.pack("=III", GSTRINGS, STATISTICS_SET, 0), room * NAME_BYTES)
    values = _ask(netdev, struct.pack("=II", GSTATS, 0), room * 8)
    return names[: count * NAME_BYTES], memoryview(values).cast("Q")[:count]


def _split(names: bytes) -> list[str]:
    return [
        decode(names[at : at + NAME_BYTES].partition(b"\0")[0]) for at in range(0, len(names), NAME_BYTES)
    ]


def read_statistics(netdev: str) -> list[tuple[str, int]]:
    names, values = _read_raw(netdev)
    return list(zip(_split(names), values, strict=True))


def _each_queue_once(values: dict[Counter, int]) -> dict[Counter, int]:
    """Keeps each queue under the lowest of its priorities. Only their equal values show which share a queue."""
    repeated = [counter for counter in values if _OF_QUEUE.fullmatch(counter.name)]
    lowest: dict[tuple[int, ...], str] = {}
    for priority in sorted({counter.index for counter in repeated}):
        lowest.setdefault(tuple(values[c] for c in repeated if c.index == priority), priority)
    return {c: value for c, value in values.items() if c not in repeated or c.index in lowest.values()}


class EthernetReader:
    """Sums the interfaces behind a port: one, or the members of a bond."""

    def __init__(self, netdevs: Sequence[str]) -> None:
        self.netdevs = netdevs
        self.status = "unsupported"
        # For each interface, this keeps a hash of its names and the positions of the wanted ones.
        self._layouts: dict[str, tuple[int, list[tuple[int, Counter]]]] = {}

    def read(self) -> dict[Counter, int]:
        found: dict[Counter, int] = {}
        # Once every interface has shown that it has none of our statistics, they are not asked again.
        if len(self._layouts) == len(self.netdevs) and not any(
            layout for _, layout in self._layouts.values()
        ):
            return found
        try:
            for netdev in self.netdevs:
                names, values = _read_raw(netdev)
                own = {counter: values[position] for position, counter in self._layout(netdev, names)}
                for counter, value in _each_queue_once(own).items():
                    found[counter] = found.get(counter, 0) + value
        except OSError as error:
            self.status = "no_permission" if isinstance(error, PermissionError) else "unreadable"
            return {}
        self.status = "available" if any(counter.index for counter in found) else "unsupported"
        return found

    def _layout(self, netdev: str, names: bytes) -> list[tuple[int, Counter]]:
        if netdev not in self._layouts or self._layouts[netdev][0] != hash(names):
            wanted = (
                (at, statistic(name)) for at, name in enumerate(_split(names)) if _WORTH_MATCHING.search(name)
            )
            self._layouts[netdev] = (hash(names), [(at, counter) for at, counter in wanted if counter])
        return self._layouts[netdev][1]
