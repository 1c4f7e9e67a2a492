"""Healthy nodes. Each has a `day` of ordinary work, and a `fault` that it can suffer instead.

A job's longest pause so far excuses the next. So each kind of pause comes first in a job of its own, after a minute
of work, where nothing excuses it.
"""

from ibexporter.demo.simulation import UCX
from tests.gallery import adapters
from tests.gallery.adapters import HDR
from tests.gallery.machine import Machine
from tests.gallery.work import NCCL_ON_EFA, Job, Lustre
from tests.support.simulation import GB, MB

DAY_MINUTES = 24 * 60
# Longer than any alert waits before it fires.
FAULT_MINUTES = 45


class HgxH100(Machine):
    """Eight rails, a slower port of the same model for Lustre, and one that has no cable."""

    RAILS = tuple(f"mlx5_{number}" for number in range(8))

    def build(self):
        adapters.nvidia_driver(self.tree)
        self.ports = {name: adapters.infiniband(self.tree, name) for name in self.RAILS}
        adapters.infiniband(self.tree, "mlx5_8", rate=HDR, sm_lid="0x2")
        adapters.set_down(adapters.infiniband(self.tree, "mlx5_9", rate="10 Gb/sec (4X SDR)"), "2: Polling")
        self.rescan()
        self.lustre = Lustre(self, "mlx5_8")

    def train(self):
        return Job(self, self.RAILS, 35 * GB).work(1)

    def day(self):
        job = self.train().checkpoint(25, self.lustre).work(240)
        self.count("mlx5_3", symbol_error=3)
        job.checkpoint(25, self.lustre).work(240).end()
        self.wait(30)
        self.train().suspend(90).work(240).end()
        self.count("mlx5_5", link_error_recovery=1)
        self.train().sleep(300).work(60)

    def fault(self):
        """One rail comes up at half its width."""
        self.ports["mlx5_2"].set(rate="200 Gb/sec (2X NDR)")
        self.rescan()
        self.train()


class HgxB200(Machine):
    """Eight rails, the four ports that manage its NVSwitches, and a slower port for Lustre."""

    RAILS = tuple(f"mlx5_{number}" for number in range(8))

    def build(self):
        adapters.nvidia_driver(self.tree)
        for name in self.RAILS:
            adapters.infiniband(self.tree, name)
        adapters.nvswitch_management(self.tree, [f"mlx5_{number}" for number in range(8, 12)])
        adapters.infiniband(self.tree, "mlx5_12", rate=HDR)
        self.rescan()
        self.lustre = Lustre(self, "mlx5_12")

    def train(self):
        return Job(self, self.RAILS, 38 * GB).work(1)

    def day(self):
        self.train().checkpoint(30, self.lustre, 20 * GB).work(400).end()
        self.count("mlx5_0", port_rcv_errors=1)
        # Its nodes are in one NVLink domain, so it sends nothing through the adapters that it has opened.
        Job(self, self.RAILS, 0).work(360).end()
        self.train().freeze(60).work(400)

    def fault(self):
        """A job hangs in a collective."""
        job = self.train()
        job.spin(FAULT_MINUTES - self.scrapes.minutes)


class CloudGuest(Machine):
    """On Azure. Its rails are virtual functions, and so is the Ethernet adapter that its host replaces."""

    RAILS = tuple(f"mlx5_ib{number}" for number in range(4))

    def build(self):
        adapters.nvidia_driver(self.tree)
        self.ports = {name: adapters.infiniband(self.tree, name, "0x101e") for name in self.RAILS}
        adapters.accelerated_networking(self.tree, "mlx5_an0", "7870:00:02.0")
        self.rescan()

    def service_host(self, minutes, new_address):
        self.tree.remove_device("mlx5_an0")
        self.rescan()
        self.wait(minutes)
        self.doctor()
        adapters.accelerated_networking(self.tree, "mlx5_an0", new_address)
        self.rescan()

    def day(self):
        job = Job(self, self.RAILS, 30 * GB).work(1).checkpoint(25, rate=2 * GB).work(300)
        self.service_host(5, "9c3a:00:02.0")
        job.work(300).end()
        self.wait(120)
        self.service_host(1, "51d2:00:02.0")
        self.count("mlx5_ib1", packet_seq_err=4)
        Job(self, self.RAILS, 5 * GB).work(1).sleep(240).work(30).sleep(120).work(60)

    def fault(self):
        """A rail goes down. It is a virtual function, but it is also the guest's way to the fabric."""
        Job(self, self.RAILS, 30 * GB).work(1).end()
        self.service_host(5, "9c3a:00:02.0")
        adapters.set_down(self.ports["mlx5_ib2"], "2: Polling")
        self.rescan()


class Efa(Machine):
    RAILS = tuple(f"rdmap{bus}s0" for bus in (16, 32, 144, 160))

    def build(self):
        adapters.nvidia_driver(self.tree)
        for name in self.RAILS:
            adapters.efa(self.tree, name)
        self.rescan()

    def train(self):
        return Job(self, self.RAILS, 10 * GB, NCCL_ON_EFA, FI_PROVIDER="efa").work(1)

    def day(self):
        job = self.train().checkpoint(25, rate=GB).work(300)
        self.count("rdmap32s0", rx_drops=12)
        job.spin(1).work(200).end()
        self.train().suspend(45).work(400).end()
        self.train().sleep(180).work(120)

    def fault(self):
        """A job's image lacks the plugin through which NCCL reaches EFA."""
        self.train().end()
        Job(self, (), 0).ranks.tcp_rate = 2 * GB


class Kubernetes(Machine):
    """Two RoCE adapters, whose virtual functions are down but for the time that a pod has them."""

    def build(self):
        adapters.nvidia_driver(self.tree)
        self.ports = {f"mlx5_{n}": adapters.roce(self.tree, f"mlx5_{n}", f"ens{n}") for n in range(2)}
        for name, parent, function in (
            ("mlx5_2", "mlx5_0", 2),
            ("mlx5_3", "mlx5_0", 3),
            ("mlx5_4", "mlx5_1", 2),
        ):
            self.ports[name] = adapters.virtual_function(self.tree, name, self.ports[parent], function)
        self.rescan()

    def start_pod(self, function):
        adapters.set_up(self.ports[function])
        self.rescan()
        return Job(self, [function], 15 * GB, opens=[function]).as_pod().work(1)

    def end_pod(self, pod, function):
        pod.end()
        adapters.set_down(self.ports[function])
        self.rescan()

    def run_short_pods(self):
        for _ in range(4):
            self.end_pod(self.start_pod("mlx5_3"), "mlx5_3")
            self.wait(1)

    def day(self):
        trainer = self.start_pod("mlx5_2").checkpoint(25, rate=GB).work(200)
        self.run_short_pods()
        self.doctor()
        self.count("mlx5_2", out_of_sequence=2)
        # In exclusive mode a function leaves the host's list while a pod has it.
        self.tree.remove_device("mlx5_4")
        self.rescan()
        trainer.work(300)
        self.ports["mlx5_4"] = adapters.virtual_function(self.tree, "mlx5_4", self.ports["mlx5_1"], 2)
        self.end_pod(trainer, "mlx5_2")
        self.wait(120)
        self.end_pod(self.start_pod("mlx5_4").sleep(400).work(60), "mlx5_4")

    def fault(self):
        """An adapter falls off the bus, and takes its virtual function along."""
        self.run_short_pods()
        for name in ("mlx5_4", "mlx5_1"):
            self.tree.remove_device(name)
        self.rescan()


class CpuWithLustre(Machine):
    """One port, which UCX shares with Lustre."""

    def build(self):
        adapters.infiniband(self.tree, "mlx5_0", rate=HDR)
        self.rescan()
        self.lustre = Lustre(self, "mlx5_0")

    def solve(self, rate):
        return Job(self, ["mlx5_0"], rate, UCX).work(1)

    def day(self):
        job = self.solve(8 * GB).checkpoint(25, self.lustre, 23 * GB).work(180)
        self.count("mlx5_0", symbol_error=2)
        job.spin(1).work(120).end()
        # The node's only job fills the port with its own output while it computes.
        job = self.solve(2 * GB)
        job.ranks.io_rate = 22 * GB
        self.lustre.move(22 * GB, 100 * MB)
        job.work(60).end()
        # A light job streams its log to its first node, and reads its input.
        job = Job(self, ["mlx5_0"], 40 * MB, UCX)
        job.ranks.tcp_rate, job.ranks.io_rate = MB, 5 * GB
        self.lustre.move(100 * MB, 5 * GB)
        job.work(240).end()
        self.lustre.rest()
        self.count("mlx5_0", port_rcv_remote_physical_errors=1)
        self.solve(8 * GB).suspend(120).work(400).end()

    def fault(self):
        """Its cable goes bad."""
        job = self.solve(8 * GB)
        while self.scrapes.minutes < FAULT_MINUTES:
            self.count("mlx5_0", symbol_error=40, port_rcv_errors=3)
            job.work(1)


NODES = {kind.__name__: kind for kind in (HgxH100, HgxB200, CloudGuest, Efa, Kubernetes, CpuWithLustre)}


def live(node, story, minutes):
    """Builds the node, and takes it through its `day` or its `fault` until `minutes` have passed."""
    node.build()
    node.wait(1)
    story()
    if node.scrapes.minutes != minutes:
        node.wait_until(minutes)
    node.doctor()
    return node
