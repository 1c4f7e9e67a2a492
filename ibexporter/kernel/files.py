"""Tolerant reads of sysfs and procfs, where any file may be missing, vanish or fail."""

import os
import re
import resource
from functools import lru_cache

ATTRIBUTE_SIZE = 4096


_LEADING_NUMBER = re.compile(r"0x[0-9a-fA-F]{1,16}|-?[0-9]{1,20}")


def decode(data: bytes) -> str:
    return data.decode(errors="replace")


def as_text(name: str) -> str:
    """A file name, which may be any bytes, as valid Unicode."""
    return decode(os.fsencode(name))


def read_bytes(path: str, limit: int) -> bytes:
    """At most `limit` bytes of a file. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while limit and (chunk := os.read(descriptor, min(limit, 65536))):
            chunks.append(chunk)
            limit -= len(chunk)
        return b"".join(chunks)
    finally:
        os.close(descriptor)


def read_text(path: str, limit: int = ATTRIBUTE_SIZE) -> str:
    try:
        return decode(read_bytes(path, limit)).strip()
    except OSError:
        return ""


@lru_cache(maxsize=256)
def leading_number(text: str) -> int | None:
    """The number that starts `4: ACTIVE`, `0x12a` or `-1`."""
    match = _LEADING_NUMBER.match(text)
    return int(match[0], 16 if "x" in match[0] else 10) if match else None


def read_number(path: str) -> int | None:
    return leading_number(read_text(path))


def list_directory(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def list_numbers(path: str) -> list[int]:
    """The entries of a directory that are named by a number, such as ports or processes."""
    return sorted(int(name) for name in list_directory(path) if name.isdecimal())


def read_link(path: str) -> str:
    try:
        return as_text(os.readlink(path))
    except OSError:
        return ""


class Attribute:
    """A short file that is read again and again through one descriptor."""

    __slots__ = ("_descriptor", "_live", "_path")

    def __init__(self, path: str, live: bool) -> None:
        self._descriptor = -1
        self._path = path
        self._live = live

    def __del__(self) -> None:
        self.close()

    def read(self, unreplaced: bool = False) -> bytes:
        """Raises OSError. `unreplaced` says that the caller knows the file to be the one that was opened."""
        # Outside a real sysfs, a file can be replaced under an open descriptor.
        if self._descriptor >= 0 and (self._live or unreplaced or os.fstat(self._descriptor).st_nlink):
            return os.pread(self._descriptor, 64, 0)
        self.close()
        self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            return os.read(self._descriptor, 64)
        finally:
            # Half of the descriptor limit stays free for scrapers and everything else.
            if self._descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
