"""In switchdev mode an mlx5 device has a port for each virtual function too. Only its uplinks are real ports."""

import os
from collections.abc import Collection, Mapping

from ibexporter.kernel import netdevs
from ibexporter.kernel.drivers import Driver
from ibexporter.kernel.files import read_number
from ibexporter.model.hardware import ACTIVE


def is_on(device_path: str, driver: Driver, ports: Collection[int]) -> bool:
    return (
        driver.name == "mlx5"
        and bool(ports)
        and (len(ports) > 2 or os.path.isdir(f"{device_path}/hw_counters"))
    )


def named_uplinks(sysfs: str, interfaces: Mapping[int, str]) -> dict[int, str]:
    """Returns the ports whose interfaces are uplinks. A multi-plane adapter has one for each plane."""
    return {port: netdev for port, netdev in interfaces.items() if netdevs.is_uplink(sysfs, netdev)}


def likely_uplinks(device_path: str, ports: list[int]) -> list[int]:
    """Where the ports' interfaces are not known: the first port if it is active, or else those that are."""
    active = (port for port in ports if read_number(f"{device_path}/ports/{port}/state") == ACTIVE)
    first = next(active, None)
    return [first, *active] if first and first != ports[0] else ports[:1]
