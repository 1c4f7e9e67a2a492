"""Reads from sysfs what a device and its ports are, as opposed to what they count. This seldom changes."""

import os
import re
from functools import lru_cache

from ibexporter.kernel import drivers
from ibexporter.kernel.drivers import Driver
from ibexporter.kernel.files import (
    as_text,
    leading_number,
    list_directory,
    list_numbers,
    read_link,
    read_number,
    read_text,
)
from ibexporter.kernel.netdevs import has_failover
from ibexporter.kernel.network import IPOIB_TYPE
from ibexporter.model.hardware import (
    GID_SLOTS,
    LARGEST_MTU_BYTES,
    PARTITION,
    Device,
    Gid,
    GpuDirect,
    Link,
    Pcie,
    PortInfo,
)

# The kernel leaves this room for RoCE's headers when it derives the port's MTU from the interface's.
ROCE_MTU_MARGIN_BYTES = 88
IWARP_NODE = 4
IPV4_GID = "0000:" * 5 + "ffff:"
# An IPv6 header is this much longer than an IPv4 one.
IPV6_EXTRA_HEADER_BYTES = 20
# The bridge to the NVSwitches on HGX B200 and B300 has a ConnectX-7's PCI ID. These tell it apart.
NVSWITCH_BOARDS = ("MT_0000001121", "NVD0000000079")
NVSWITCH_MARK = "SMDL=SW_MNG"

_RATE = re.compile(r"(\d{1,5}(?:\.\d+)?) Gb/sec(?: \((\d{1,2})X ?(\w*))?", re.IGNORECASE)
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def identify_driver(path: str) -> Driver:
    ports = list_numbers(f"{path}/ports")
    hardware_files = list_directory(f"{path}/ports/{ports[0]}/hw_counters") if ports else []
    module = os.path.basename(read_link(f"{path}/device/driver"))
    return drivers.identify(module, hardware_files, os.path.basename(path))


def describe_device(sysfs: str, name: str, driver: Driver, is_live: bool) -> Device:
    path = f"{sysfs}/class/infiniband/{name}"
    parent = os.path.basename(read_link(f"{path}/device"))
    numa_node = read_number(f"{path}/device/numa_node")
    physical_function = _physical_function(path, parent)
    is_virtual = bool(physical_function) or os.path.lexists(f"{path}/device/physfn")
    board_id = read_text(f"{path}/board_id")
    may_be_marked = driver.name == "mlx5" and not is_virtual and bool(_PCI_ADDRESS.fullmatch(parent))
    is_marked = may_be_marked and _has_nvswitch_mark(os.path.realpath(f"{path}/device")[:-1])
    return Device(
        name=as_text(name),
        driver=driver.name,
        board_id=board_id,
        firmware_version=read_text(f"{path}/fw_ver"),
        hca_type=read_text(f"{path}/hca_type"),
        guid=read_text(f"{path}/node_guid"),
        pci_address=parent if _PCI_ADDRESS.fullmatch(parent) else "",
        numa_node="" if numa_node is None or numa_node < 0 else str(numa_node),
        card_guid=read_text(f"{path}/sys_image_guid").strip("0:"),
        pcie=None if is_virtual else _pcie(path, "current"),
        best_pcie=None if is_virtual else _pcie(path, "max"),
        is_virtual_function=is_virtual,
        physical_function=physical_function,
        has_failover=has_failover(f"{path}/device"),
        is_management=board_id in NVSWITCH_BOARDS or is_marked,
        is_iwarp=read_number(f"{path}/node_type") == IWARP_NODE,
        files=_verbs_files(sysfs, name) + _psm_files(sysfs, name, driver),
        allows_hiding=driver.allows_hiding,
        numbers_packets=driver.numbers_packets,
        gpu_direct=_gpu_direct(sysfs),
        is_live=is_live,
    )


@lru_cache(maxsize=256)
def _has_nvswitch_mark(slot_path: str) -> bool:
    """Only some of the bridge's four functions have it. Only root may read VPD, which is slow and never changes."""
    return any(NVSWITCH_MARK in read_text(f"{slot_path}{function}/vpd") for function in range(4))


def _physical_function(path: str, function: str) -> str:
    if function.startswith("mlx5_core.sf."):  # A subfunction's directory lies in its parent's.
        return os.path.basename(os.path.realpath(f"{path}/device/.."))
    return os.path.basename(read_link(f"{path}/device/physfn"))


def _gpu_direct(sysfs: str) -> GpuDirect | None:
    if not os.path.exists(f"{sysfs}/module/nvidia/taint"):
        return None
    places = (
        "module/nvidia_peermem",
        "module/nv_peer_mem",
        "kernel/mm/memory_peers/nv_mem",
        "kernel/mm/memory_peers/nv_mem_nc",
        "kernel/mm/memory_peers/nvidia-peermem",
    )
    if any(os.path.isdir(f"{sysfs}/{place}") for place in places):
        return GpuDirect.PEER_MEMORY
    # The closed module taints the kernel as proprietary.
    return GpuDirect.NEITHER if "P" in read_text(f"{sysfs}/module/nvidia/taint") else GpuDirect.DMA_BUF


def _gids(path: str) -> tuple[Gid, ...]:
    addresses = ((slot, read_text(f"{path}/gids/{slot}")) for slot in range(GID_SLOTS))
    return tuple(
        Gid(slot, "v2" in kind, not address.startswith("fe80"), address.startswith(IPV4_GID))
        for slot, address in addresses
        if address.strip("0:") and (kind := read_text(f"{path}/gid_attrs/types/{slot}"))
    )


def is_plane_view(path: str) -> bool:
    """Whether this is a multi-plane adapter's management device, which repeats its parent's traffic."""
    name = os.path.basename(path)
    return "smi" in name and any(other != name for other in list_directory(f"{path}/device/infiniband"))


def describe_port(sysfs: str, device_path: str, number: int, driver: Driver, uplink: str = "") -> PortInfo:
    path = f"{device_path}/ports/{number}"
    link_layer = read_text(f"{path}/link_layer")
    if link_layer == "InfiniBand":
        return PortInfo(
            link_layer,
            guid=read_text(f"{path}/gids/0")[20:],
            lid=read_number(f"{path}/lid"),
            manager_lid=read_number(f"{path}/sm_lid"),
            netdevs=_netdevs_of_function(device_path, number, ipoib=True),
            mtu=driver.mtu,
            hidden_mtu=driver.hidden_mtu,
        )
    slots = {slot: read_text(f"{path}/gid_attrs/ndevs/{slot}") for slot in range(GID_SLOTS)}
    slots = {slot: netdev for slot, netdev in slots.items() if netdev}
    netdevs = tuple(dict.fromkeys(slots.values())) or tuple(uplink.split())
    netdevs = netdevs or _netdevs_of_function(device_path, number, ipoib=False)
    netdevs = netdevs or tuple(read_text(f"{device_path}/parent").split())
    routable = [gid for slot in slots if not (gid := read_text(f"{path}/gids/{slot}")).startswith("fe80")]
    has_ipv6 = any(gid.strip("0:") and not gid.startswith(IPV4_GID) for gid in routable)
    headers = driver.roce_headers
    if has_ipv6:
        headers += IPV6_EXTRA_HEADER_BYTES
    return PortInfo(
        link_layer,
        netdevs=netdevs,
        has_ip_gid=bool(routable),
        mtu=_roce_mtu(read_number(f"{sysfs}/class/net/{netdevs[0]}/mtu") if netdevs else None),
        headers=headers,
        gids=_gids(path),
    )


@lru_cache(maxsize=64)
def parse_link(state: str, physical_state: str, rate: str) -> Link:
    states = leading_number(state), leading_number(physical_state)
    if match := _RATE.match(rate):
        return Link(
            *states, round(float(match[1]) * 125e6), int(match[2]) if match[2] else None, match[3] or ""
        )
    return Link(*states)


def read_pkeys(port_path: str) -> tuple[int, ...]:
    """The table, up to a run of unused slots: on mlx5 each of its 128 entries costs a firmware command."""
    keys: list[int] = []
    for slot in list_numbers(f"{port_path}/pkeys"):
        keys.append(read_number(f"{port_path}/pkeys/{slot}") or 0)
        if len(keys) > 4 and not any(key & PARTITION for key in keys[-4:]):
            break
    return tuple(keys)


def read_sl_to_vl(port_path: str) -> tuple[int, ...]:
    """Only qib and hfi1 have this in sysfs; hfi1 goes by way of a service class."""
    if os.path.isdir(f"{port_path}/sl2sc"):
        classes = [read_number(f"{port_path}/sl2sc/{level}") for level in range(16)]
        lanes = [read_number(f"{port_path}/sc2vl/{service_class}") for service_class in classes]
    else:
        lanes = [read_number(f"{port_path}/sl2vl/{level}") for level in range(16)]
    known = tuple(lane for lane in lanes if lane is not None)
    return known if len(known) == 16 else ()


def _verbs_files(sysfs: str, name: str) -> tuple[str, ...]:
    for directory in (
        f"{sysfs}/class/infiniband/{name}/device/infiniband_verbs",
        f"{sysfs}/class/infiniband_verbs",
    ):
        entries = [entry for entry in list_directory(directory) if entry.startswith("uverbs")]
        if found := tuple(
            entry for entry in entries if read_text(f"{directory}/{entry}/ibdev") == as_text(name)
        ):
            return found
    return ()


def _pcie(path: str, which: str) -> Pcie | None:
    speed = re.match(r"(\d{1,3}(?:\.\d)?) GT/s", read_text(f"{path}/device/{which}_link_speed"))
    width = read_number(f"{path}/device/{which}_link_width")
    return Pcie(float(speed[1]), width) if speed and width and width <= 32 else None


def _psm_files(sysfs: str, name: str, driver: Driver) -> tuple[str, ...]:
    if driver.name != "hfi1":
        return ("ipath",) if driver.name == "qib" else ()
    if name.startswith("hfi1_"):
        return (name,)
    # Nothing links a renamed device to its own file, so any of them may be that.
    return tuple(list_directory(f"{sysfs}/class/hfi1_user")) or ("hfi1_0",)


def _netdevs_of_function(device_path: str, port: int, ipoib: bool) -> tuple[str, ...]:
    found = []
    for name in list_directory(f"{device_path}/device/net"):
        path = f"{device_path}/device/net/{name}"
        # Old kernels have only `dev_id`, and new ones warn when it is read.
        index = read_number(f"{path}/dev_port" if os.path.exists(f"{path}/dev_port") else f"{path}/dev_id")
        if (index or 0) + 1 == port and (read_number(f"{path}/type") == IPOIB_TYPE) == ipoib:
            found.append(as_text(name))
    return tuple(found)


def _roce_mtu(interface_mtu: int | None) -> int:
    if interface_mtu is None:
        return LARGEST_MTU_BYTES
    return next((mtu for mtu in (4096, 2048, 1024, 512) if mtu <= interface_mtu - ROCE_MTU_MARGIN_BYTES), 256)
