"""Reads into a `Process` the facts about a process that only its owner or a privileged reader can see.

Everything here is under the job's control, so it is capped and allow-listed. Any read may hang.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ibexporter.kernel import allowlist, descriptors, procfs, stack_files
from ibexporter.kernel.files import decode, read_bytes, read_link, read_text
from ibexporter.kernel.procfs import Status
from ibexporter.model.workload import TICKS_PER_SECOND, KnownProcess, Process, Runtime, SettingsFile

# These limits are for one process. Higher ones would let a job take more of the reader's time and memory.
MOST_ENVIRONMENT_BYTES = 2 << 20
MOST_VALUE_BYTES = 512
MOST_HOST_LIST_BYTES = 64 << 10
MOST_MAPS_BYTES = 128 << 20
MAPS_CHUNK_BYTES = 1 << 20
MOST_MAPPED_FILES = 64
MOST_THREADS = 512
# These limits are for one job, over all its processes.
MOST_DESCRIPTORS = 4_000_000
MOST_BYTES_READ = 4 << 30
MOST_BYTES_KEPT = 4 << 20

_MAPPED_PATH = re.compile(rb"/[^\n]*")
CAP_IPC_LOCK = 1 << 14
# The `uid_map` of the first user namespace. A capability in any other lifts no limit.
ALL_UIDS = ["0", "0", "4294967295"]
_MEMLOCK = re.compile(r"^Max locked memory +(\d+)(?: +(\d+))?", re.MULTILINE)

# Ranks read their files as they start, and the files are often on shared storage. So each is read once for them all.
_files: dict[tuple[object, ...], SettingsFile | None] = {}
MOST_REMEMBERED_FILES = 4096


def parse_environment(data: bytes) -> dict[str, str]:
    found: dict[str, str] = {}
    items = data.split(b"\0")
    if len(data) >= MOST_ENVIRONMENT_BYTES:
        items.pop()  # The limit may have cut the last item short.
    for item in items:
        name, _, value = item.partition(b"=")
        if name in allowlist.MARKER_VARIABLES:
            found[decode(name)] = ""
        elif name in allowlist.VARIABLES or (
            name[:6] == b"SLURM_" and allowlist.NUMBERED_VARIABLES.fullmatch(name)
        ):
            if not name.startswith(allowlist.HOST_LISTS):
                found.setdefault(decode(name), decode(value[:MOST_VALUE_BYTES]))
            elif len(value) <= MOST_HOST_LIST_BYTES:
                found.setdefault(decode(name), decode(value))
    return found


def parse_maps(chunks: Iterable[bytes]) -> tuple[str, ...]:
    """Each chunk is whole lines."""
    found = set()
    for path in (path for chunk in chunks for path in set(_MAPPED_PATH.findall(chunk))):
        start = path.rindex(b"/") + 1
        if allowlist.LIBRARIES.match(path, start):
            found.add(path[-MOST_VALUE_BYTES:])
        elif segment := allowlist.SHARED_MEMORY.match(path, start):
            # Ranks map each other's segments by the hundred, and the kind is all that matters.
            found.add(segment[0])
    return tuple(map(decode, sorted(found)[-MOST_MAPPED_FILES:]))


def namespace_of(path: str) -> int:
    match = re.search(r"\[(\d+)\]", read_link(path))
    return int(match[1]) if match else 0


class _Stat(NamedTuple):
    """Three fields of a process's `stat` file. All are 0 if it cannot be read."""

    started: int = 0
    threads: int = 0
    address_space_bytes: int = 0


class ProcessReader:
    """Reads one job's processes, within one allowance of work."""

    def __init__(self, procfs_path: str) -> None:
        self._procfs = procfs_path
        self._descriptors_left = MOST_DESCRIPTORS
        self._bytes_left = MOST_BYTES_READ
        self._room_left = MOST_BYTES_KEPT
        self._is_cut_short = False  # This is about the process that is being read.

    def read_all(self, wanted: Mapping[int, KnownProcess]) -> list[Process]:
        """Those of the processes that still exist."""
        return [process for pid, known in wanted.items() if (process := self._read(pid, known))]

    def _read(self, pid: int, known: KnownProcess) -> Process | None:
        path = f"{self._procfs}/{pid}"
        before = self._stat(path)
        status = procfs.read_status(self._procfs, pid)
        if not status and not os.path.isdir(path):
            return None
        name, uid = (status.name, status.uid) if status else ("", None)
        self._is_cut_short = False
        try:
            opened = descriptors.read(path, self._descriptors_left, known.file_runs)
            self._descriptors_left -= opened.count
            if not self._descriptors_left:
                self._is_cut_short = True
            # The heap changes all the time, and says nothing of libraries.
            mapped = before.address_space_bytes - (status.heap_bytes if status else 0)
            version = (
                hash((before.started, before.threads, mapped, len(name), uid or 0, len(opened.devices))) or 1
            )
            known_version = known.version if any(before) else 0  # A captured tree may lack `stat`.
            if version != known_version and min(self._bytes_left, self._room_left) <= 0:
                # The allowance is used up, so this process waits for the next reading.
                version = known_version
                self._is_cut_short = True
            runtime = None if version == known_version else self._read_runtime(path, status, before.started)
        except PermissionError:
            # A zombie's files belong to root, but it has nothing left to hide.
            is_zombie = any(before) and not before.address_space_bytes
            return None if is_zombie else Process(pid, name, uid, before.started, readable=False)
        except ProcessLookupError:
            return None
        network = namespace_of(f"{path}/ns/net")
        if self._stat(path).started != before.started:
            return None  # The process has ended, or its number has gone to another.
        output = read_link(f"{path}/fd/1") if name in allowlist.BATCH_SCRIPTS else ""
        return Process(
            pid,
            name,
            uid,
            before.started,
            readable=True,
            network=network,
            sockets=opened.sockets,
            devices=opened.devices,
            known=KnownProcess(version, opened.runs),
            runtime=runtime,
            output=output,
            is_cut_short=self._is_cut_short,
        )

    @staticmethod
    def _stat(path: str) -> _Stat:
        fields = read_text(f"{path}/stat").rpartition(")")[2].split()
        try:
            return _Stat(int(fields[19]), int(fields[17]), int(fields[20]))
        except (IndexError, ValueError):
            return _Stat()

    def _read_runtime(self, path: str, status: Status | None, started: int) -> Runtime:
        memlock = _MEMLOCK.search(read_text(f"{path}/limits"))
        device_files, in_container = _look_inside(path, f"{self._procfs}/1", status)
        # Pods are given this capability instead of a higher limit. Root's shell on the node has it too, but
        # `doctor` judges that shell's limit as the one that jobs inherit.
        is_exempt = in_container and status and status.capabilities & CAP_IPC_LOCK
        if is_exempt and read_text(f"{path}/uid_map").split() == ALL_UIDS:
            memlock = None
        variables = self._read_capped(f"{path}/environ", MOST_ENVIRONMENT_BYTES)
        environment = parse_environment(variables)
        mapped = parse_maps(self._read_lines(f"{path}/maps"))
        self._room_left -= sum(map(len, (*environment, *environment.values(), *mapped)))
        return Runtime(
            environment=environment,
            mapped=mapped,
            threads=_thread_names(path),
            memlock=int(memlock[1]) if memlock else None,
            device_files=device_files,
            in_container=in_container,
            memlock_ceiling=int(memlock[2]) if memlock and memlock[2] else None,
            files=tuple(_read_files(path, status, started, mapped, variables)) if status else (),
        )

    def _read_lines(self, path: str) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            for _ in range(MOST_MAPS_BYTES // MAPS_CHUNK_BYTES):
                if not (chunk := file.read(MAPS_CHUNK_BYTES) + file.readline(MAPS_CHUNK_BYTES)):
                    return
                self._bytes_left -= len(chunk)
                yield chunk
            self._is_cut_short = True

    def _read_capped(self, path: str, limit: int) -> bytes:
        try:
            data = read_bytes(path, limit)
        except FileNotFoundError:
            return b""
        self._bytes_left -= len(data)
        return data


def _read_files(
    path: str, user: Status, started: int, mapped: Sequence[str], variables: bytes
) -> Iterator[SettingsFile]:
    if not mapped:
        return
    places = {decode(name): decode(value) for name, value in allowlist.PLACES.findall(variables)}
    root = f"{path}/root"
    locate = stack_files.as_caller(root) if user.uid == os.getuid() else stack_files.on_behalf_of(user, root)
    reader = namespace_of(f"{path}/ns/mnt") or root, user.uid, user.groups, started // TICKS_PER_SECOND
    if len(_files) > MOST_REMEMBERED_FILES:
        _files.clear()
    for candidate in stack_files.candidates(mapped, places, read_link(f"{path}/cwd")):
        key = (*reader, candidate.path, candidate.prefix, candidate.overrides)
        file = (
            _files.get(key) if key in _files else _files.setdefault(key, stack_files.read(candidate, locate))
        )
        if file:
            yield file


def _thread_names(path: str) -> tuple[str, ...]:
    try:
        with os.scandir(f"{path}/task") as entries:
            names = {read_text(f"{entry.path}/comm") for entry in islice(entries, MOST_THREADS)}
    except OSError:
        return ()
    return tuple(known for known in allowlist.THREAD_NAMES if any(name.startswith(known) for name in names))


def _look_inside(path: str, init_path: str, status: Status | None) -> tuple[dict[str, bool] | None, bool]:
    """The verbs files that a process sees, and whether its view of the files is another than the node's.

    The job may own this tree, so no link in it is followed and no file in it is opened.
    """
    with contextlib.ExitStack() as opened:

        def enter(name: str, parent: int | None, flags: int) -> int:
            descriptor = os.open(name, os.O_DIRECTORY | flags, dir_fd=parent)
            opened.callback(os.close, descriptor)
            return descriptor

        try:
            root = enter(f"{path}/root", None, os.O_PATH)
            node_root = f"{init_path}/root" if read_link(f"{init_path}/root") else "/"
            in_container = not os.path.samestat(os.fstat(root), os.stat(node_root))
        except OSError:
            return None, False
        try:
            devices = enter("infiniband", enter("dev", root, os.O_PATH | os.O_NOFOLLOW), os.O_NOFOLLOW)
            with os.scandir(devices) as entries:
                files = [entry for entry in islice(entries, 1024) if re.fullmatch(r"uverbs\d+", entry.name)]
                return {f.name: _may_open(f.stat(follow_symlinks=False), status) for f in files}, in_container
        except FileNotFoundError:
            return {}, in_container or os.path.isdir(f"{node_root}/dev/infiniband")
        except OSError:
            return None, in_container


def _may_open(file: os.stat_result, status: Status | None) -> bool:
    return not status or stack_files.may(status, file, os.R_OK | os.W_OK)
