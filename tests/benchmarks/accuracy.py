"""Peaks and rates through real Prometheus, in real time."""

import time

from tests.benchmarks.harness import repeating, row
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.monitoring import Prometheus, targets
from tests.support.processes import Processes
from tests.support.tree import Tree

STEADY, BURST = 10e9, 40e9


def accuracy(directory):
    tree = Tree(directory)
    steady, bursty = tree.device("mlx5_0"), tree.device("mlx5_1")
    began = time.monotonic()

    def flow():
        elapsed = time.monotonic() - began
        steady.move(int(STEADY * elapsed) - steady.sent)
        bursty.move(int(BURST * min(max(elapsed - 70.4, 0), 2)) - bursty.sent)

    with Processes() as processes, repeating(flow, every=0.002):
        scraping = [targets([Daemon(processes, *daemon.on(tree)).address], "a")]
        slow = Prometheus(processes, directory / "slow", scraping, interval="60s")
        usual = Prometheus(processes, directory / "usual", scraping)
        time.sleep(90)
        rate = 'rate(ib_port_data_transmitted_bytes_total{device="mlx5_0"}[1m])'
        errors = [(time.sleep(5), usual.value(rate) / STEADY - 1)[1] for _ in range(12)]
        peak = slow.value('max_over_time(ib_port_transmitted_peak_bytes_per_second{device="mlx5_1"}[5m])')
    row("peak of a 2 s burst, scraped every 60 s", f"{peak / BURST - 1:+.2%}")
    row("rate(...[1m]) of a steady flow, scraped every 15 s, worst of 12", f"{max(errors, key=abs):+.2%}")
