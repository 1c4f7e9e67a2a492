"""Finds the network interfaces behind a RoCE port, and corrects the port's link from them."""

import os
import re

from msgspec.structs import replace

from ibexporter.kernel.files import list_directory, read_link, read_number, read_text
from ibexporter.model.hardware import Link

BYTES_PER_MEGABIT = 125_000
# Drivers that do not know their rate state this one.
GUESSED_BYTES_PER_SECOND = 100_000 * BYTES_PER_MEGABIT
# These drive the synthetic interfaces of Hyper-V and KVM guests, which enslave a virtual function while they have one.
FAILOVER_DRIVERS = ("hv_netvsc", "virtio_net")


def physical(sysfs: str, netdev: str) -> list[str]:
    """The interfaces at the bottom of a VLAN or bond."""
    return [found for name in _lower(sysfs, netdev) for found in physical(sysfs, name)] or [netdev]


def is_uplink(sysfs: str, netdev: str) -> bool:
    """Tells a real port's interface from a virtual function's representor, such as pf0vf1."""
    return bool(re.fullmatch(r"p\d+", read_text(f"{sysfs}/class/net/{netdev}/phys_port_name")))


def has_failover(function_path: str) -> bool:
    return any(
        os.path.basename(read_link(f"{function_path}/net/{name}/master/device/driver")) in FAILOVER_DRIVERS
        for name in list_directory(f"{function_path}/net")
    )


def correct_link(sysfs: str, link: Link, netdev: str, guesses_rate: bool) -> Link:
    """The RDMA device of a bond states one member's rate, and some drivers only guess theirs."""
    if bond := netdev and _bond_of_one_device(sysfs, netdev):
        members = physical(sysfs, bond)
        lost = sum(read_text(f"{sysfs}/class/net/{member}/operstate") != "up" for member in members)
        return replace(link, rate=_rate(sysfs, bond) or link.rate, members=len(members), lost_members=lost)
    if guesses_rate:
        stated = None if link.rate == GUESSED_BYTES_PER_SECOND else link.rate
        return replace(link, rate=(netdev and _rate(sysfs, physical(sysfs, netdev)[0])) or stated)
    return link


def _lower(sysfs: str, netdev: str) -> list[str]:
    entries = list_directory(f"{sysfs}/class/net/{netdev}")
    return [entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")]


def _bond_of_one_device(sysfs: str, netdev: str) -> str:
    """Where each member has an RDMA device of its own, each of those has only its own link."""
    if not os.path.isdir(f"{sysfs}/class/net/{netdev}/bonding"):
        return next(
            (bond for name in _lower(sysfs, netdev) if (bond := _bond_of_one_device(sysfs, name))), ""
        )
    devices = sum(
        bool(list_directory(f"{sysfs}/class/net/{m}/device/infiniband")) for m in _lower(sysfs, netdev)
    )
    return netdev if devices < 2 else ""


def _rate(sysfs: str, netdev: str) -> int | None:
    """An unknown speed reads as -1, with or without its sign."""
    speed = read_number(f"{sysfs}/class/net/{netdev}/speed") or 0
    return speed * BYTES_PER_MEGABIT if 0 < speed < 1 << 31 else None
