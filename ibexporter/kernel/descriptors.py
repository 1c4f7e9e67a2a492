"""Reads a process's `fd` directory, to find which sockets and RDMA devices it has open."""

import os
import re
from collections.abc import Sequence
from itertools import chain, groupby, islice

from msgspec.structs import replace

from ibexporter.model.records import Record
from ibexporter.model.workload import FileRuns

# A process can have tens of thousands of files open. Its longest runs of consecutive ones are remembered
# and not looked at every time. More and shorter runs would save more reads, but make each request larger.
SHORTEST_RUN_FILES = 64
MOST_RUNS = 16

_DEVICE_FILE = re.compile(r"/dev/(?:infiniband/(uverbs\d+)|(hfi1_\d+|ipath|cxi\d+))(?: \(deleted\))?$")


class Descriptors(Record, frozen=True):
    count: int = 0
    sockets: tuple[int, ...] = ()  # Each is an inode number.
    devices: tuple[str, ...] = ()
    runs: FileRuns | None = None


def read(process_path: str, most: int, earlier: FileRuns | None) -> Descriptors:
    """Reads at most `most` descriptors. Those in the `earlier` runs are taken to be files still.

    Raises PermissionError.
    """
    try:
        directory = os.open(f"{process_path}/fd", os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return Descriptors()
    try:
        # Since Linux 6.2 the directory's size is the count.
        if earlier and most >= earlier.count == os.fstat(directory).st_size > earlier.highest // 2:
            return replace(_identify(directory, [], _outside(earlier)), count=earlier.count, runs=earlier)
        with os.scandir(directory) as entries:
            numbers = [int(entry.name) for entry in islice(entries, most) if entry.name.isdecimal()]
        files = set(chain(*(range(*run) for run in earlier.runs))).intersection(numbers) if earlier else set()
        return _identify(directory, list(files), [number for number in numbers if number not in files])
    except FileNotFoundError:
        return Descriptors()
    finally:
        os.close(directory)


def _outside(known: FileRuns) -> list[int]:
    edges = [0, *chain(*sorted(known.runs)), known.highest + 1]
    return [number for gap in zip(edges[::2], edges[1::2], strict=True) for number in range(*gap)]


def _identify(directory: int, files: list[int], unknown: Sequence[int]) -> Descriptors:
    sockets, devices, others = [], set(), []
    for number in unknown:
        try:
            target = os.readlink(str(number), dir_fd=directory)
        except PermissionError:
            raise
        except OSError:
            continue
        if target.startswith("socket:["):
            sockets.append(int(target[len("socket:[") : -1]))
        elif "/dev/" in target and (match := _DEVICE_FILE.search(target)):
            devices.add(match[1] or match[2])
        else:
            files.append(number)
            continue
        others.append(number)
    count, runs = len(files) + len(others), _longest_runs(files)
    remembered = FileRuns(count, max(files + others), runs) if runs else None
    return Descriptors(count, tuple(sockets), tuple(sorted(devices)), remembered)


def _longest_runs(numbers: list[int]) -> tuple[tuple[int, int], ...]:
    if len(numbers) < SHORTEST_RUN_FILES:
        return ()
    numbers.sort()
    runs, at = [], 0
    # Along a run, a number stays the same distance from its position.
    for _, run in groupby(map(int.__sub__, numbers, range(len(numbers)))):
        length = len(list(run))
        if length >= SHORTEST_RUN_FILES:
            runs.append((numbers[at], numbers[at] + length))
        at += length
    return tuple(sorted(runs, key=lambda run: run[0] - run[1])[:MOST_RUNS])
