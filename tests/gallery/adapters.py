"""The gallery's adapters, as sysfs shows them. What each one is for is left to the kernel readers to work out."""

from tests.support.tree import MLX5_HARDWARE, write

NDR, HDR = "400 Gb/sec (4X NDR)", "200 Gb/sec (4X HDR)"
CONNECTX_7, CONNECTX_7_BOARD = "0x1021", "MT_0000000838"
EFA_COUNTERS = ("tx_bytes", "rx_bytes", "tx_pkts", "rx_pkts", "rx_drops", "rdma_read_resp_bytes")


def _pci(port, vendor, device, lanes=16):
    link = {
        f"{which}_link_{what}": value
        for which in ("current", "max")
        for what, value in (("speed", "32.0 GT/s PCIe"), ("width", lanes))
    }
    write(port.device_path / "device", {"vendor": vendor, "device": device, **link})


def infiniband(tree, name, pci_id=CONNECTX_7, board=CONNECTX_7_BOARD, lanes=16, **options):
    port = tree.device(name, hardware=MLX5_HARDWARE, netdev=f"ib{name.removeprefix('mlx5')}", **options)
    write(port.device_path, {"board_id": board, "hca_type": f"MT{int(pci_id, 16)}"})
    _pci(port, "0x15b3", pci_id, lanes)
    return port


def nvswitch_management(tree, names):
    """Four functions of one slot, of which only two say what they are for. No subnet manager has configured them."""
    for function, name in enumerate(names):
        port = infiniband(
            tree,
            name,
            board="MT_0000001121",
            lanes=2,
            pci=f"0000:a3:00.{function}",
            state="2: INIT",
            rate="100 Gb/sec (2X HDR)",
            lid="0xffff",
            sm_lid="0x0",
        )
        purpose = b"SMDL=SW_MNG" if function < 2 else b"MODL=C7010Z"
        write(
            port.device_path / "device",
            {"vpd": b"\x82\x0a\x00ConnectX-7\x90\x0e\x00VA\x0b" + purpose + b"\x78"},
        )


def roce(tree, name, netdev, pci_id=CONNECTX_7, **options):
    port = tree.device(name, hardware=MLX5_HARDWARE, netdev=netdev, link_layer="Ethernet", **options)
    write(port.device_path, {"board_id": CONNECTX_7_BOARD, "hca_type": f"MT{int(pci_id, 16)}"})
    _pci(port, "0x15b3", pci_id)
    interface = port.device_path.parent.parent / "net" / netdev
    write(interface, {"mtu": 9000})
    link = tree.sys / "class/net" / netdev
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(interface)
    give_address(port, netdev)
    return port


def give_address(port, netdev):
    addresses = ("fe80:0000:0000:0000:0000:00ff:fe00:0001", "0000:0000:0000:0000:0000:ffff:c633:6401")
    for slot in range(4):
        write(
            port.path,
            {
                f"gids/{slot}": addresses[slot // 2],
                f"gid_attrs/types/{slot}": ("IB/RoCE v1", "RoCE v2")[slot % 2],
                f"gid_attrs/ndevs/{slot}": netdev,
            },
        )


def virtual_function(tree, name, parent, function):
    """On a host, where no pod has it yet."""
    physical = (parent.device_path / "device").resolve()
    port = roce(
        tree, name, f"ens{name.removeprefix('mlx5')}", "0x101e", pci=f"{physical.name[:-1]}{function}"
    )
    if not (link := port.device_path / "device/physfn").is_symlink():
        link.symlink_to(physical)
    set_down(port)
    return port


def accelerated_networking(tree, name, pci):
    """An Azure guest's Ethernet function. It has no `physfn`, and serves a synthetic interface."""
    port = roce(tree, name, "enP1s1", "0x101a", pci=pci, rate="100 Gb/sec (4X EDR)")
    bus_device, synthetic = tree.sys / "devices/vmbus/synthetic", tree.sys / "class/net/eth0"
    if not synthetic.exists():
        write(bus_device / "net/eth0", {"type": 1, "mtu": 1500})
        (bus_device / "driver").symlink_to("../../../bus/vmbus/drivers/hv_netvsc")
        (bus_device / "net/eth0/device").symlink_to(bus_device)
        synthetic.symlink_to(bus_device / "net/eth0")
    for name in ("master", "upper_eth0"):
        (tree.sys / "class/net/enP1s1" / name).symlink_to(synthetic.resolve())
    give_address(port, "eth0")
    return port


def efa(tree, name):
    port = tree.device(name, "efa", (), EFA_COUNTERS, link_layer="Unknown", rate="100 Gb/sec (4X EDR)")
    port.set(lid="0x0", sm_lid="0x0", **{"gids/0": "fe80:0000:0000:0000:0000:00ff:fe00:0001"})
    write(port.device_path, {"board_id": None, "hca_type": None, "node_type": "7: unspecified"})
    _pci(port, "0x1d0f", "0xefa1", lanes=8)
    return port


def set_down(port, physical_state="3: Disabled"):
    port.set(state="1: DOWN", phys_state=physical_state)


def set_up(port):
    port.set(state="4: ACTIVE", phys_state="5: LinkUp")


def nvidia_driver(tree):
    write(tree.sys / "module", {"nvidia/taint": "OE", "nvidia_peermem/refcnt": 0})
