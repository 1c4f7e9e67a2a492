"""Reads a port's per-lane counters and its tables, by MAD or ethtool. Where neither works, `status` says why."""

from collections.abc import Collection

from msgspec.structs import replace

from ibexporter.inspector.client import UmadHelper
from ibexporter.inspector.protocol import PortRequest
from ibexporter.kernel import identity, mad, netdevs, umad
from ibexporter.kernel.ethtool import EthernetReader
from ibexporter.kernel.mounts import Root
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, PortInfo, Tables
from ibexporter.sampler.timer import Timer

# The tables seldom change, and are also read when the link changes state.
TABLES_SECONDS = 600
# With these statuses, the port itself has been asked.
ASKED_STATUSES = ("available", "unsupported", "unanswered")


class Lanes:
    def __init__(
        self, sysfs: Root, port_path: str, port: int, collectors: Collection[str], helper: UmadHelper
    ) -> None:
        self._sysfs = sysfs
        self._path = port_path
        self._port = port
        self._collectors = collectors
        self._helper = helper
        self._route: EthernetReader | PortRequest | None = None
        self._tables_are_due = False
        self.table_reads = Timer(TABLES_SECONDS)
        self.tables = Tables()
        self.status = "unsupported"

    def connect(self, device: Device, info: PortInfo, active: bool) -> None:
        if obstacle := self._find_obstacle(device, info, active):
            self.status, self._route = obstacle, None
        elif info.is_infiniband:
            self._route = PortRequest(device.name, self._port)
        else:
            interfaces = netdevs.physical(self._sysfs.path, info.netdevs[0])
            if not isinstance(self._route, EthernetReader) or self._route.netdevs != interfaces:
                self._route = EthernetReader(interfaces)

    def read_own_tables(self, now: float) -> None:
        """Reads the tables that are in sysfs. The port is asked for the rest with its next reading."""
        if self.table_reads.due(now):
            self._tables_are_due = True
            sl_to_vl = identity.read_sl_to_vl(self._path) or self.tables.sl_to_vl
            self.tables = replace(self.tables, pkeys=identity.read_pkeys(self._path), sl_to_vl=sl_to_vl)

    def read(self) -> dict[Counter, int]:
        if isinstance(self._route, EthernetReader):
            values = self._route.read()
            self.status = self._route.status
            return values
        return self._ask(self._route) if self._route else {}

    def _ask(self, request: PortRequest) -> dict[Counter, int]:
        # Asking starts the helper, and on older systemd one that starts before the module may not open its devices.
        if not umad.has_device(self._sysfs.path, request.device, request.port):
            self.status = "no_umad_module"
            return {}
        reply = self._helper.read(replace(request, with_tables=self._tables_are_due))
        self.status = reply.status
        if reply.status in ASKED_STATUSES:
            self._tables_are_due = False
        if reply.tables:
            self.tables = replace(reply.tables, pkeys=reply.tables.pkeys or self.tables.pkeys)
        return {mad.COUNTERS[name]: value for name, value in reply.counters.items()}

    def _find_obstacle(self, device: Device, info: PortInfo, active: bool) -> str:
        has_mads = info.is_infiniband and device.driver not in ("hfi1", "qib")
        has_priorities = info.link_layer == "Ethernet" and info.netdevs
        # A virtual function would only repeat its physical port's lanes.
        if device.is_virtual_function or not (has_mads or has_priorities):
            return "unsupported"
        if ("mad" if has_mads else "ethtool") not in self._collectors:
            return "disabled"
        if not self._sysfs.live and not (has_mads and self._helper.path):
            return "captured_tree"
        return "" if active or has_priorities else "port_down"
