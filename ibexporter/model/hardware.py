"""Devices and ports, and what one reading of them holds."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from ibexporter.model.counters import Counter
from ibexporter.model.records import MaybePair, Record
from ibexporter.model.usage import Queries, Usage

# A port's states have the kernel's numbers.
DOWN = 1
INIT = 2
ARMED = 3
ACTIVE = 4
# InfiniBand and RoCE allow no larger payload in a packet, in bytes.
LARGEST_MTU_BYTES = 4096
# Only this many slots of a GID table are read, since each is a file and the table may have hundreds.
GID_SLOTS = 16
# The counters include each packet's local route header (8), transport header (12) and invariant checksum (4).
INFINIBAND_HEADER_BYTES = 24
# These masks give the two parts of a partition key.
FULL_MEMBER = 0x8000
PARTITION = 0x7FFF


class Pcie(Record, frozen=True):
    speed: float  # GT/s a lane
    width: int

    @property
    def bytes_per_second(self) -> float:
        encoding = 0.8 if self.speed < 8 else 128 / 130
        return self.speed * 1e9 * encoding * self.width / 8


class GpuDirect(Enum):
    """How the node's NVIDIA driver lets an adapter reach GPU memory."""

    PEER_MEMORY = "peer_memory"
    DMA_BUF = "dma_buf"
    NEITHER = "neither"


class Gid(NamedTuple):
    slot: int
    is_v2: bool
    is_routable: bool
    is_ipv4: bool


class Device(Record, frozen=True):
    name: str
    driver: str = "unknown"
    board_id: str = ""
    firmware_version: str = ""
    hca_type: str = ""
    guid: str = ""
    pci_address: str = ""
    numa_node: str = ""
    card_guid: str = ""  # the same for every function of one card
    pcie: Pcie | None = None
    best_pcie: Pcie | None = None  # what the function could do
    is_virtual_function: bool = False  # as its host sees it: in a guest it may be the only way to the fabric
    physical_function: str = ""  # the PCI address of a virtual function's or subfunction's parent
    # A guest's function behind a synthetic interface, which takes over while the host replaces the function.
    has_failover: bool = False
    is_management: bool = False  # it leads to the node's own NVSwitches, and not to the fabric
    is_iwarp: bool = False
    files: tuple[str, ...] = ()  # in /dev: a process that has one open holds the device
    # Whether a library can make queue pairs on it that the kernel does not list.
    allows_hiding: bool = False
    # Whether its sequence numbers advance with the packets. None until that has been seen.
    numbers_packets: bool | None = None
    gpu_direct: GpuDirect | None = None
    is_live: bool = False  # not from a captured tree, so that jobs' /dev should have its files

    @property
    def is_transient(self) -> bool:
        """Whether it goes down, or away, in ordinary use."""
        return self.is_virtual_function or self.has_failover

    @property
    def is_fixed_adapter(self) -> bool:
        """Whether the node has lost something if it goes."""
        return not self.is_transient and not self.is_management


class PortInfo(Record, frozen=True):
    link_layer: str = ""
    guid: str = ""
    lid: int | None = None
    manager_lid: int | None = None
    netdevs: tuple[str, ...] = ()
    has_ip_gid: bool = False
    mtu: int = LARGEST_MTU_BYTES  # an upper bound, where the port does not say
    headers: int = INFINIBAND_HEADER_BYTES  # what the counters add to each packet's payload
    gids: tuple[Gid, ...] = ()  # on RoCE: those of the first slots that are filled
    hidden_mtu: int = 0  # where libraries that bypass verbs can send larger packets
    refresh_seconds: float = 0  # where the adapter updates its byte counters only so often
    is_counted_elsewhere: bool = False  # the device's first port counts this one's bytes too

    @property
    def is_infiniband(self) -> bool:
        return self.link_layer == "InfiniBand"


class Tables(Record, frozen=True):
    """What an InfiniBand port says of itself."""

    pkeys: tuple[int, ...] = ()
    sl_to_vl: tuple[int, ...] = ()
    mtu: int = 0
    supported_width: int = 0
    supported_rate: int = 0  # in the unit of `Link.rate`


class PortId(NamedTuple):
    device: str
    number: str

    def __str__(self) -> str:
        return f"{self.device}/{self.number}"


class Link(Record, frozen=True):
    state: int | None = None
    physical_state: int | None = None
    rate: int | None = None  # bytes per second, as the kernel states it
    width: int | None = None
    generation: str = ""  # such as NDR
    # Of a port that stands for several links, as a bond does. Its rate is that of all that carry traffic.
    members: int = 1
    lost_members: int = 0

    @property
    def active(self) -> bool:
        return self.state is not None and self.state >= ACTIVE


class Ipoib(NamedTuple):
    sent: int
    received: int
    packets_sent: int
    packets_received: int


class Glances(Record, frozen=True):
    """The byte counters of a port are polled between two readings, and this holds what each poll gave."""

    times: Sequence[float] = ()
    durations: Sequence[float] = ()
    bytes: Sequence[Sequence[int]] = ((), ())  # for each direction; empty if it was not read
    # The last of the times at which the jobs, and the device's users, were still those of the reading before.
    checked_at: float = -math.inf


class PortReading(Record, frozen=True):
    id: PortId
    info: PortInfo
    link: Link
    bytes: MaybePair
    # Raw values. This is a new mapping only when a value has changed.
    counters: Mapping[Counter, int] = {}
    saturated: tuple[str, ...] = ()  # of the traffic counters
    tables: Tables = Tables()
    lanes_status: str = "unsupported"
    ipoib: Ipoib | None = None
    glances: Glances = Glances()  # since the last reading
    packets: MaybePair = (None, None)  # only if they were read just now
    queries: Queries | None = None


class DeviceReading(Record, frozen=True):
    time: float  # just before the byte counters were read
    device: Device
    ports: tuple[PortReading, ...]
    counters: Mapping[Counter, int] = {}
    usage: Usage | None = None
    duration: float = 0  # of reading the byte counters
    can_query: bool = True  # within the budget
    failed_reads: int = 0  # since the last reading


def capacity(link: Link, info: PortInfo) -> float | None:
    """Returns the data bytes per second. Up to QDR the stated rate includes the 8b/10b encoding."""
    if link.rate and info.is_infiniband and link.generation in ("SDR", "DDR", "QDR"):
        return link.rate * 0.8
    return link.rate or None


class LaneRequest(Record, frozen=True):
    """This is what a job's settings ask of the fabric."""

    service_level: int = 0
    traffic_class: int = 0
