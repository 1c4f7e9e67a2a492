"""Two QEMU nodes on a management and a fabric network, inside a network namespace of their own."""

import contextlib
import ctypes
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.scrape import scrape
from tests.support.waiting import wait_for

CLONE_NEWNET = 0x40000000
# The lab's own address on each bridge. It plays the third host, such as a storage server.
BRIDGES = {"management": "192.0.2.254", "fabric": "198.51.100.254"}
# Soft-RoCE stays deaf after its interface has been down.
RECREATE_ADAPTER = "rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth1"
UNUSED_MODULES = "kvm_amd,kvm,ata_generic,ata_piix,floppy,i2c_piix4,ib_iser,pcspkr,psmouse,serio_raw"
# All after the interfaces' names save emulation.
KERNEL_LINE = (
    f"console=ttyS0 net.ifnames=0 modprobe.blacklist={UNUSED_MODULES}"
    " mitigations=off init_on_alloc=0 cryptomgr.notests tsc=reliable quiet"
)


def enter_private_network():
    """Moves this process to a new namespace, which the kernel removes when the lab's processes end."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "the lab needs root, to make a network namespace")
    ip("link set lo up")
    for bridge, address in BRIDGES.items():
        ip(f"link add {bridge} type bridge")
        ip(f"address add {address}/24 dev {bridge}")
        ip(f"link set {bridge} up")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Node:
    def __init__(self, number, directory):
        self.number = number
        self.name = f"n{number}"
        self.address = f"192.0.2.{number}"
        self.fabric_address = f"198.51.100.{number}"
        self.directory = directory

    def qemu_command(self, image):
        disk = self.directory / f"{self.name}.qcow2"
        overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", image / "disk", disk]
        subprocess.run(overlay, check=True)
        command = [
            *("qemu-system-x86_64", "-accel", "tcg", "-m", "2G", "-nodefaults", "-display", "none"),
            *("-cpu", "qemu64,+sse4.2,+ssse3,+sse4.1,+popcnt", "-device", "virtio-rng-pci"),
            *("-kernel", image / "kernel", "-initrd", image / "initrd"),
            *("-append", f"{KERNEL_LINE} systemd.hostname={self.name}"),
            *("-drive", f"file={disk},if=virtio,cache=unsafe"),
            *("-virtfs", f"local,path={self.directory / 'share'},mount_tag=lab,security_model=none"),
            *("-serial", f"file:{self.directory / self.name}.console"),
        ]
        for index, bridge in enumerate(BRIDGES):
            tap = f"{self.name}-{bridge}"
            ip(f"tuntap add {tap} mode tap")
            ip(f"link set {tap} master {bridge} mtu {9000 if bridge == 'fabric' else 1500} up")
            command += ["-netdev", f"tap,id={bridge},ifname={tap},script=no,downscript=no"]
            command += ["-device", f"virtio-net-pci,netdev={bridge},mac=52:54:00:00:0{index}:0{self.number}"]
        return command

    def ssh(self, script, user="root"):
        if user != "root":
            login = f"setpriv --reuid {user} --regid {user} --init-groups --reset-env"
            # As at most sites, the soft limit on locked memory is low, and users may raise it.
            script = f"cd /home/{user} && prlimit --memlock=8388608:unlimited {login} bash -c {shlex.quote(script)}"
        return [
            *("ssh", "-F", "none", "-i", self.directory / "key", "-o", "BatchMode=yes"),
            *("-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "LogLevel=ERROR"),
            *("-o", "ControlMaster=auto", "-o", f"ControlPath={self.directory}/{self.name}.ssh"),
            *("-o", "ControlPersist=120", "-o", "ServerAliveInterval=20", f"root@{self.address}", script),
        ]

    def attempt(self, script, user="root"):
        command = self.ssh(script, user)
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=400)

    def run(self, script, user="root"):
        result = self.attempt(script, user)
        assert result.returncode == 0, f"{self.name}: {script}\n{result.stdout}{result.stderr}"
        return result.stdout

    @contextlib.contextmanager
    def link_down(self):
        self.run("ip link set eth1 down")
        try:
            yield
        finally:
            self.run(f"ip link set eth1 up; {RECREATE_ADAPTER}")
            wait_for(lambda: self.scrape().value("ib_state_id") == 4, every=1)

    def scrape(self):
        return scrape(f"http://{self.address}:10415")


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.share = directory / "share"  # /lab on the nodes
        self.nodes = self.n1, self.n2 = Node(1, directory), Node(2, directory)

    def boot(self, image, processes):
        shutil.copytree(Path(__file__).parent / "guest", self.share, dirs_exist_ok=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.directory / "key"], check=True
        )
        shutil.copy(self.directory / "key.pub", self.share)
        for node in self.nodes:
            processes.start(node.qemu_command(image))
        for node in self.nodes:
            wait_for(lambda node=node: node.attempt("true").returncode == 0, seconds=400, every=2)
        wait_for(
            lambda: self.n1.attempt("sinfo -h -t idle -o %D").stdout.strip() == "2", seconds=200, every=2
        )

    def run_everywhere(self, script):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda node: node.run(script), self.nodes))
