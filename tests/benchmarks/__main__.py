"""`make benchmark ARGS="scrapes footprint"`. docs/performance.md has the method and the results."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks import accuracy, attribution, beside_peer, day, footprint, scale

BENCHMARKS = {
    "scrapes": beside_peer.scrapes,
    "cpu": beside_peer.cpu,
    "early": beside_peer.early,
    "reads": beside_peer.reads,
    "footprint": footprint.footprint,
    "commands": footprint.commands,
    "accuracy": accuracy.accuracy,
    "attribution": attribution.attribution,
    "scale": scale.scale,
    "day": day.day,
}

parser = argparse.ArgumentParser()
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: the first two)"
)
for name in parser.parse_args().names or ("scrapes", "cpu"):
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        BENCHMARKS[name](Path(directory))
