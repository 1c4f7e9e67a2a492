"""Chooses the route to a port's lanes and tables, and says why if there is none."""

from collections.abc import Collection

from ibexporter.kernel import identity
from ibexporter.kernel.ethtool import PriorityReader
from ibexporter.kernel.mad import LaneReader
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.umad import Umad
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, PortInfo, Tables


class Lanes:
    def __init__(self, sysfs: Root, port_path: str, port: int, collectors: Collection[str]) -> None:
        self._sysfs = sysfs
        self._path = port_path
        self._port = port
        self._collectors = collectors
        self._mads: LaneReader | None = None
        self._priorities: PriorityReader | None = None
        self._obstacle = ""
        self.tables = Tables()

    @property
    def status(self) -> str:
        reader = self._mads or self._priorities
        return self._obstacle or (reader.status if reader else "unsupported")

    def connect(self, device: Device, info: PortInfo, active: bool) -> None:
        self._obstacle = self._find_obstacle(device, info, active)
        if self._obstacle:
            return
        if not info.is_infiniband:
            netdevs = identity.physical_netdevs(self._sysfs.path, info.netdevs[0])
            if not self._priorities or self._priorities.netdevs != netdevs:
                self._priorities = PriorityReader(netdevs)
        elif not self._mads:
            try:
                self._mads = LaneReader(Umad(device.name, self._port).get, device.driver)
            except OSError as error:
                # A library that does not load has no error number.
                self._obstacle = "no_permission" if error.errno else "no_libibumad"
        elif self._mads.status == "unanswered":
            self._mads.probe_again()

    def read_tables(self) -> None:
        pkeys: tuple[int, ...] = ()
        sl_to_vl: tuple[int, ...] = ()
        if self._mads:
            self._mads.read_tables()
            pkeys, sl_to_vl = self._mads.pkeys, self._mads.sl_to_vl
        self.tables = Tables(
            pkeys or identity.read_pkeys(self._path), sl_to_vl or identity.read_sl_to_vl(self._path)
        )

    def read(self, info: PortInfo) -> dict[Counter, int]:
        if self._obstacle:
            return {}
        if self._mads:
            return self._mads.read(info.lid or 0, self.tables.pkeys)
        return self._priorities.read() if self._priorities else {}

    def _find_obstacle(self, device: Device, info: PortInfo, active: bool) -> str:
        has_mads = info.is_infiniband and device.driver not in ("hfi1", "qib")
        has_priorities = info.link_layer == "Ethernet" and info.netdevs
        # A virtual function would only repeat its physical port's lanes.
        if device.is_virtual_function or not (has_mads or has_priorities):
            return "unsupported"
        if ("mad" if has_mads else "ethtool") not in self._collectors:
            return "disabled"
        if not self._sysfs.live:
            return "captured_tree"
        return "" if active or has_priorities else "port_down"
