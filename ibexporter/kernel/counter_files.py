"""Finds which files in sysfs hold a port's counters."""

from ibexporter.kernel.drivers import CONTROLS, Driver
from ibexporter.kernel.files import list_directory
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.hardware import Device
from ibexporter.model.records import RX, TX

IPOIB_STATISTICS = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")


def traffic_routes(port_path: str, driver: Driver) -> dict[Quantity, list[tuple[Counter, list[str]]]]:
    """The ways to read each traffic counter, the best first. Each is the sum of some files."""
    directories = ("counters", "counters_ext", "hw_counters")
    present = {f"{d}/{name}" for d in directories for name in list_directory(f"{port_path}/{d}")}
    # Only the 64-bit set of standard files has the unicast ones.
    standard_ceiling = None if "counters/unicast_xmit_packets" in present else counters.ceiling(32)
    fallbacks = {counters.BYTES: driver.bytes, counters.PACKETS: driver.packets}
    found = {}
    for pair, (standard, extended) in counters.TRAFFIC_FILES.items():
        scale = driver.word if pair is counters.BYTES else 1
        for direction, word in ((TX, "xmit"), (RX, "rcv")):
            choices: list[tuple[str, tuple[str, ...], int, int | None]] = [
                ("counters_ext", (extended.format(word),), scale, None),
                ("counters", (standard.format(word),), scale, standard_ceiling),
            ]
            for fallback in fallbacks.get(pair, ()):
                files = fallback.sent if direction == TX else fallback.received
                choices.append(("hw_counters", files, fallback.scale, None))
            routes = [
                (
                    Counter(pair[direction], names[0], scale=unit, ceiling=top),
                    [f"{port_path}/{directory}/{name}" for name in names],
                )
                for directory, all_names, unit, top in choices
                if (names := [name for name in all_names if f"{directory}/{name}" in present])
            ]
            if routes:
                found[pair[direction]] = routes
    return found


def hardware_files(owner_path: str, driver: Driver, of_device: bool = False) -> dict[Counter, str]:
    names = [name for name in list_directory(f"{owner_path}/hw_counters") if name not in CONTROLS]
    # On mlx5, reading this one first fills the kernel's cache for the others.
    names.sort(key=lambda name: name != "rx_write_requests")
    return {driver.hardware_counter(name, of_device): f"{owner_path}/hw_counters/{name}" for name in names}


def device_files(device_path: str, driver: Driver, lanes: bool) -> dict[Counter, str]:
    """hfi1 keeps its one port's received lanes among the device's counters: either those, or the rest."""
    files = hardware_files(device_path, driver, of_device=True)
    return {counter: path for counter, path in files.items() if (counter.quantity.label == "vl") == lanes}


def standard_files(device_path: str, port_path: str, device: Device) -> dict[Counter, str]:
    # The physical function already exports the physical port's counters.
    if device.is_virtual_function and list_directory(f"{device_path}/device/physfn/infiniband"):
        return {}
    names = [name for name in list_directory(f"{port_path}/counters") if name in counters.STANDARD]
    return {counters.STANDARD[name]: f"{port_path}/counters/{name}" for name in names}


def ipoib_files(device_path: str, netdev: str) -> list[str]:
    return [f"{device_path}/device/net/{netdev}/statistics/{name}" for name in IPOIB_STATISTICS]
