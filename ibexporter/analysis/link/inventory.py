"""Keeps the devices that the node has, with a history for each port, and the devices that it has lost.

Device readings go in. Each port's intervals, states and counters come out.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from ibexporter.analysis.link.deltas import CounterTracker
from ibexporter.analysis.link.history import PortHistory, Sweep
from ibexporter.analysis.link.traffic import Interval
from ibexporter.diagnoses.link_health import OUTAGES, Siblings
from ibexporter.model.hardware import Device, DeviceReading, PortId
from ibexporter.model.snapshot import CounterValues, PortState
from ibexporter.model.usage import Usage

# Each lost device is a series for as long as the daemon runs, so their number is limited.
MOST_LOST_DEVICES = 64


class DeviceTable:
    def __init__(self) -> None:
        self.ports: dict[PortId, PortHistory] = {}
        self._has_read_adapter = False
        self._present: Collection[str] = ()
        self._readings: dict[str, DeviceReading] = {}
        self._counters: dict[str, CounterTracker] = {}
        self._lost: dict[str, Device] = {}
        self._states: tuple[PortState, ...] = ()
        self._own_states: list[tuple[PortState, object]] = []

    @property
    def has_had_adapter(self) -> bool:
        """A device that has never answered is taken for one."""
        return self._has_read_adapter or any(name not in self._readings for name in self._present)

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(reading.device for reading in self._readings.values())

    @property
    def usages(self) -> dict[str, Usage]:
        return {name: reading.usage for name, reading in self._readings.items() if reading.usage}

    @property
    def lost(self) -> tuple[str, ...]:
        return tuple(self._lost)

    def keep(self, present: Collection[str], excluded: Collection[str]) -> None:
        """Forgets the devices that are no longer present, and notes which of them count as lost."""
        self._present = present
        for name in [name for name in self._readings if name not in present]:
            device = self._readings.pop(name).device
            self._counters.pop(name, None)
            self.ports = {port_id: port for port_id, port in self.ports.items() if port_id.device != name}
            if device.is_fixed_adapter and name not in excluded and len(self._lost) < MOST_LOST_DEVICES:
                self._lost[name] = device

    def update(self, reading: DeviceReading) -> Iterator[tuple[PortHistory, Interval, Sweep | None]]:
        """Yields each of the device's ports, and what has happened on it since its last reading."""
        device = reading.device
        if device.is_management:
            # All analysis starts from this table's ports and usages, so the device keeps only its identity.
            self._readings[device.name] = DeviceReading(reading.time, device, ())
            return
        self._has_read_adapter = True
        earlier = self._readings.get(device.name)
        self._readings[device.name] = reading
        if not earlier or len(earlier.ports) != len(reading.ports) or earlier.device != device:
            self._lost = {name: lost for name, lost in self._lost.items() if not _is_same(lost, device)}
            current = {port.id for port in reading.ports}
            self.ports = {
                i: port for i, port in self.ports.items() if i.device != device.name or i in current
            }
        if reading.counters or device.name in self._counters:
            counters = self._counters.setdefault(device.name, CounterTracker())
            if counters.raw is not reading.counters:
                counters.update(reading.counters)
        for port_reading in reading.ports:
            port = self.ports.get(port_reading.id) or self.ports.setdefault(
                port_reading.id, PortHistory(reading, port_reading)
            )
            yield port, *port.update(reading, port_reading)

    def port_states(self, now: float) -> tuple[PortState, ...]:
        """Returns the same object for as long as nothing in it changes."""
        ports = self.ports.values()
        own_states = [port.own_state(now) for port in ports]
        if own_states != self._own_states:
            self._own_states = own_states
            siblings = Siblings((port.device, port.reading) for port in ports)
            states = [
                port.with_problems(state, now, siblings)
                for port, (state, _) in zip(ports, own_states, strict=True)
            ]
            self._states = tuple(_without_routine_outages(state, states) for state in states)
        return self._states

    def netdevs(self) -> dict[str, float]:
        """Returns the ports' interfaces, each with its link's rate."""
        readings = [port.reading for port in self.ports.values()]
        return {netdev: port.link.rate or 0 for port in readings for netdev in port.info.netdevs}

    def counters(self, stale: Collection[str]) -> tuple[CounterValues, ...]:
        of_devices = (CounterValues(PortId(name, ""), slow.values) for name, slow in self._counters.items())
        everything = (*(port.counters for port in self.ports.values()), *of_devices)
        return tuple(values for values in everything if values.id.device not in stale)


def _without_routine_outages(port: PortState, ports: Sequence[PortState]) -> PortState:
    """A transient port goes down whenever it is given back. That counts only if its physical port is out too."""
    if not port.device.is_transient or not port.problems:
        return port
    parent = port.device.physical_function
    real = {
        name for other in ports if parent and other.device.pci_address == parent for name in other.problems
    }
    return replace(
        port, problems=tuple(name for name in port.problems if name in real or name not in OUTAGES)
    )


def _is_same(lost: Device, found: Device) -> bool:
    """Recognises a lost device under its old name, under a new one, or as the bond that it has joined."""
    same_card = bool(lost.pci_address) and lost.pci_address[:-1] == found.pci_address[:-1]
    return (
        lost.name == found.name
        or (bool(lost.guid) and lost.guid == found.guid)
        or (same_card and (lost.pci_address == found.pci_address or "bond" in found.name))
    )
