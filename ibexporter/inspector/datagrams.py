"""Takes the name of a local InfiniBand port, and returns its lane counters and tables, read by MAD.

The daemon names the port, and can choose nothing else about the datagrams that are sent.
"""

import contextlib
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ibexporter.inspector.keys import Subnet
from ibexporter.inspector.protocol import PortReply, PortRequest
from ibexporter.kernel import identity, mad, umad
from ibexporter.kernel.files import read_number, read_text
from ibexporter.model.hardware import FULL_MEMBER

# The first half of a GID is its subnet's prefix.
SUBNET_PREFIX_CHARACTERS = len("fe80:0000:0000:0000")


@dataclass
class _KnownPort:
    reader: mad.LaneReader
    lock: threading.Lock = field(default_factory=threading.Lock)
    lid: int = 0
    pkeys: tuple[int, ...] = ()
    subnet: str = ""


class PortReader:
    def __init__(self, sysfs: str) -> None:
        self._sysfs = sysfs
        self._ports: dict[tuple[str, int], _KnownPort] = {}
        self._subnets: dict[str, Subnet] = defaultdict(Subnet)

    def read(self, request: PortRequest) -> PortReply:
        if not umad.has_device(self._sysfs, request.device, request.port):
            return PortReply("no_umad_module")
        try:
            # It is opened for each reading, because an open device would keep its driver from being unloaded.
            device = umad.Umad(request.device, request.port)
        except OSError as error:
            # A library that does not load has no error number.
            return PortReply("no_permission" if error.errno else "no_libibumad")
        path, key = f"{self._sysfs}/class/infiniband/{request.device}", (request.device, request.port)
        port = self._ports.get(key) or self._ports.setdefault(
            key, _KnownPort(mad.LaneReader(identity.identify_driver(path).name))
        )
        with contextlib.closing(device), port.lock:
            # The LID decides which port a request goes to, so a stale one would ask another node.
            port.lid = read_number(f"{path}/ports/{request.port}/lid") or 0
            if request.with_tables or not port.pkeys:
                port.pkeys = identity.read_pkeys(f"{path}/ports/{request.port}")
                port.subnet = read_text(f"{path}/ports/{request.port}/gids/0")[:SUBNET_PREFIX_CHARACTERS]
            return self._ask(device, port, request.with_tables)

    def _ask(self, device: umad.Umad, port: _KnownPort, with_tables: bool) -> PortReply:
        def get(mad_class: int, attribute: int, modifier: int) -> bytes | None:
            return device.get(mad_class, attribute, modifier, port.lid, mad.pkey_index(port.pkeys))

        now = time.monotonic()
        reader = port.reader
        subnet = self._subnets[port.subnet]
        can_reach_itself = port.lid and max(port.pkeys, default=0) > FULL_MEMBER
        # Counters come first, as the tables are the likeliest to have a key.
        classes = [c for c in reader.classes() if can_reach_itself and subnet.allows(c, get, now)]
        for mad_class in classes:
            reader.probe(get, mad_class)
        tables = reader.read_tables(subnet.guard(get, now)) if with_tables else None
        values = reader.read(subnet.guard(get, now)) if classes else {}
        if not classes or (reader.has_lanes and not values):
            status = "unanswered"
        elif reader.has_lanes:
            status = "available"
        else:
            status = "unsupported"
        return PortReply(status, {counter.name: value for counter, value in values.items()}, tables)
