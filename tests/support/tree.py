"""Builds made-up sysfs, cgroup and procfs trees."""

import os
import shutil
from pathlib import Path

from ibexporter.model import counters

TRAFFIC = ("port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets")
WIDE_ONLY = tuple(f"{cast}cast_{way}_packets" for cast in ("uni", "multi") for way in ("xmit", "rcv"))
ERRORS = tuple(name for name in counters.STANDARD if name != "port_rcv_discards")
MLX5_HARDWARE = tuple(name for name in counters.HARDWARE if not name.startswith(("np_", "rp_")))
SLURM_SCOPE = "system.slice/slurmstepd.scope"


def write(directory, files):
    """None removes a file. Each is rewritten in place and at once, as sysfs would show it."""
    for name, value in files.items():
        path = directory / name
        if value is None:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        data = value if isinstance(value, bytes) else os.fsencode(f"{value}\n")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(descriptor, data if isinstance(value, bytes) else data.ljust(os.fstat(descriptor).st_size))
        os.ftruncate(descriptor, len(data))
        os.close(descriptor)


class Port:
    def __init__(self, device_path, number, uverbs):
        self.device_path = device_path
        self.path = device_path / f"ports/{number}"
        self.uverbs = uverbs
        self.sent = self.received = 0

    def set(self, **files):
        write(self.path, files)

    def counters(self, **files):
        write(self.path / "counters", files)

    def hardware(self, **files):
        write(self.path / "hw_counters", files)

    def make_virtual(self, parent):
        (self.device_path / "device/physfn").symlink_to((parent.device_path / "device").resolve())
        return self

    def enslave(self, driver="hv_netvsc"):
        """Puts its interface behind a guest's synthetic one."""
        master = self.device_path / "device/synthetic"
        (master / "device").mkdir(parents=True)
        (master / "device/driver").symlink_to(f"../../bus/drivers/{driver}")
        (interface,) = (self.device_path / "device/net").iterdir()
        (interface / "master").symlink_to(master)
        return self

    def move(self, sent, received=None):
        self.sent += sent
        self.received += sent if received is None else received
        self.counters(port_xmit_data=self.sent // 4, port_rcv_data=self.received // 4)


class Tree:
    def __init__(self, root):
        self.root = Path(root)
        self.sys, self.proc = self.root / "sys", self.root / "proc"
        self.cgroups = self.sys / "fs/cgroup"
        for directory in (self.sys, self.proc):
            directory.mkdir(parents=True, exist_ok=True)
        self._devices = 0

    def device(
        self, name="mlx5_0", module="mlx5_core", standard=TRAFFIC + WIDE_ONLY + ERRORS, hardware=(), **options
    ):
        """Adds a device, and returns its first port."""
        index, self._devices = self._devices, self._devices + 1
        function = self.sys / "devices/pci0000:00" / options.pop("pci", f"0000:{index + 1:02x}:00.0")
        path = function / "infiniband" / name
        write(
            path,
            {
                "board_id": "BOARD",
                "hca_type": "MODEL",
                "fw_ver": "1.2.3",
                "node_guid": f"0200:0000:0000:{index:04x}",
            },
        )
        write(function, {"numa_node": 1, f"infiniband_verbs/uverbs{index}/ibdev": name})
        (path / "device").symlink_to(function)
        if module and not (function / "driver").is_symlink():
            (function / "driver").symlink_to(f"../../../bus/pci/drivers/{module}")
        netdev, ports = options.pop("netdev", None), options.pop("ports", 1)
        link = {
            "state": "4: ACTIVE",
            "phys_state": "5: LinkUp",
            "rate": "400 Gb/sec (4X NDR)",
            "link_layer": "InfiniBand",
        }
        link |= {"lid": "0x11", "sm_lid": "0x1", "pkeys/0": "0xffff"} | options
        for number in range(1, ports + 1):
            files = {f"counters/{name}": 0 for name in standard} | {
                f"hw_counters/{name}": 0 for name in hardware
            }
            write(path / f"ports/{number}", link | files)
        if netdev:
            is_ipoib = link["link_layer"] == "InfiniBand"
            statistics = {
                f"statistics/{way}_{what}": 0 for way in ("tx", "rx") for what in ("bytes", "packets")
            }
            write(function / "net" / netdev, {"type": 32 if is_ipoib else 1, "dev_port": 0, **statistics})
        (self.sys / "class/infiniband").mkdir(parents=True, exist_ok=True)
        (self.sys / "class/infiniband" / name).symlink_to(path)
        return Port(path, 1, f"uverbs{index}")

    def remove_device(self, name):
        link = self.sys / "class/infiniband" / name
        target = link.resolve()
        link.unlink()
        shutil.rmtree(target)

    def cgroup(self, path, *pids):
        write(self.cgroups / path, {"cgroup.procs": "\n".join(map(str, pids))})

    def slurm_job(self, job_id, *pids):
        self.cgroup(f"{SLURM_SCOPE}/job_{job_id}/step_0/user/task_0", *pids)

    def end_slurm_job(self, job_id):
        shutil.rmtree(self.cgroups / SLURM_SCOPE / f"job_{job_id}")

    def process(
        self, pid, name="app", uid=1000, parent=1, title="", environment=None, mapped=(), holds=(), started=1
    ):
        path = self.proc / str(pid)
        shutil.rmtree(path, ignore_errors=True)
        status = (
            f"Name:\t{name}\nTgid:\t{pid}\nPPid:\t{parent}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\nGid:\t{uid}\n"
        )
        write(
            path,
            {
                "status": status,
                "stat": f"{pid} ({name}) S {parent} {'0 ' * 15}1 0 {started} 4096",
                "cmdline": os.fsencode(title) + b"\0",
                "environ": b"".join(os.fsencode(f"{k}={v}\0") for k, v in (environment or {}).items()),
                "maps": "\n".join(f"1000-2000 r-xp 00000000 00:00 1   {file}" for file in mapped),
            },
        )
        (path / "fd").mkdir()
        for descriptor, port in enumerate(holds):
            (path / f"fd/{descriptor}").symlink_to(f"/dev/infiniband/{port.uverbs}")
        return pid
