"""`make benchmark ARGS="jobs felt"`. docs/performance.md has the methods and the results."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks import accuracy, attribution, beside_peer, commands, day, footprint, scale

BENCHMARKS = {
    "main": beside_peer.main_table,
    "defaults": beside_peer.defaults,
    "freshness": beside_peer.freshness,
    "scrapes": beside_peer.scrapes,
    "reads": beside_peer.reads,
    "jobs": footprint.jobs,
    "large-ranks": footprint.large_ranks,
    "ten-times": footprint.ten_times,
    "felt": footprint.felt,
    "commands": commands.commands,
    "accuracy": accuracy.accuracy,
    "attribution": attribution.attribution,
    "scale": scale.scale,
    "day": day.day,
}
# The others' made-up trees are in memory, as sysfs is. On a disk, each read would journal a time of access.
ON_DISK = ("accuracy", "scale", "day")

parser = argparse.ArgumentParser()
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: main)"
)
names = parser.parse_args().names or ["main"]
if unknown := [name for name in names if name not in BENCHMARKS]:
    parser.error(f"no benchmark is named {unknown[0]}")
for name in names:
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory(dir=None if name in ON_DISK else "/dev/shm") as directory:
        BENCHMARKS[name](Path(directory))
