"""Reads files in sysfs and procfs, where any of them may be missing, vanish or fail."""

import operator
import os
import re
import resource
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, count, repeat

# A sysfs attribute holds at most one page, which is usually this size.
ATTRIBUTE_BYTES = 4096
# A 64-bit number has at most 20 digits, so this also holds a few words beside it.
NUMBER_BYTES = 64

_DESCRIPTOR = operator.attrgetter("descriptor")
_CONTENT = operator.attrgetter("content")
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


def read_text(path: str, limit: int = ATTRIBUTE_BYTES) -> str:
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

    __slots__ = ("_live", "_path", "content", "descriptor")

    def __init__(self, path: str, live: bool) -> None:
        self.descriptor = -1
        self.content = b""
        self._path = path
        self._live = live

    def __del__(self) -> None:
        self.close()

    def read(self) -> bytes:
        """Raises OSError."""
        if self.descriptor >= 0:
            before, self.content = self.content, os.pread(self.descriptor, NUMBER_BYTES, 0)
            # Outside a real sysfs, a file that stands still may have been replaced.
            if self._live or self.content != before or os.fstat(self.descriptor).st_nlink:
                return self.content
        self.close()
        self.descriptor = os.open(self._path, os.O_RDONLY)
        try:
            self.content = os.read(self.descriptor, NUMBER_BYTES)
            return self.content
        finally:
            # Half of the descriptor limit stays free for scrapers and everything else.
            if self.descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                self.close()

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def read_together(files: Sequence[Attribute]) -> list[int]:
    """Reads open files faster than one by one, and returns the positions of those that changed. Raises
    OSError.
    """
    descriptors = list(map(_DESCRIPTOR, files))
    if -1 in descriptors:
        raise OSError("a file is not open")
    contents = list(map(os.pread, descriptors, repeat(NUMBER_BYTES), repeat(0)))
    changed = list(compress(count(), map(operator.ne, contents, map(_CONTENT, files))))
    for at in changed:
        files[at].content = contents[at]
    return changed
