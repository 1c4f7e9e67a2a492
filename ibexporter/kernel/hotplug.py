"""Follows devices as they come, go and change."""

import os

import pyudev
from pyudev._ctypeslib import utils as pyudev_loader

from ibexporter.kernel.mounts import Root


def list_devices(sysfs: Root) -> dict[str, int]:
    """Each device's name and inode. A device that is deleted and added again has a new inode."""
    try:
        with os.scandir(f"{sysfs.path}/class/infiniband") as entries:
            return {entry.name: entry.inode() for entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return {}


class Hotplug:
    """udev's news of devices and their interfaces. Without udev, periodic rescans find the same later."""

    def __init__(self, sysfs: Root) -> None:
        self._monitor = None
        if sysfs.live:
            # pyudev would run ldconfig to learn this name, and the daemon starts no process.
            pyudev_loader.find_library = lambda name: "libudev.so.1"
            try:
                monitor = pyudev.Monitor.from_netlink(pyudev.Context())
                for subsystem in ("infiniband", "infiniband_verbs", "net"):
                    monitor.filter_by(subsystem)
                monitor.start()
            except OSError:
                return
            self._monitor = monitor

    def happened(self) -> bool:
        """Whether anything that bears on an RDMA device changed since the last call."""
        happened = False
        try:
            while self._monitor and (event := self._monitor.poll(timeout=0)):
                # Containers make and delete veth pairs all day.
                is_virtual = event.subsystem == "net" and "/virtual/" in event.device_path
                if not is_virtual or event.device_type in ("vlan", "bond"):
                    happened = True
        except OSError:  # The queue has overflowed, so any event may be lost.
            return True
        return happened
