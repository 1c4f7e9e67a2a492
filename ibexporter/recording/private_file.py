"""Creates a file that only its maker can read, in a way that is safe for root in a directory such as /tmp."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from ibexporter.errors import UsageError

# The kernel gives up on a path after as many.
MOST_LINKS = 40


@contextlib.contextmanager
def create(path: str) -> Iterator[IO[bytes]]:
    """The file must be new, which rules out a link in its place. It is removed again if the caller fails."""
    parent, name = os.path.split(path)
    with contextlib.ExitStack() as descriptors:
        try:
            directory = _open_directory(parent, descriptors)
            descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        except OSError as error:
            raise UsageError(f"cannot create {path}: {error.strerror}") from None
        try:
            with open(descriptor, "w+b") as file:
                yield file
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=directory)
            raise


def _open_directory(path: str, descriptors: contextlib.ExitStack) -> int:
    """Goes one name at a time, and follows only links that are root's or the caller's."""

    def open_name(name: str, directory: int | None) -> int:
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
        descriptors.callback(os.close, descriptor)
        return descriptor

    directory = open_name("/" if os.path.isabs(path) else ".", None)
    names, links = list(PurePosixPath(path).parts), 0
    while names:
        name = names.pop(0)
        entry = open_name(name, directory)
        status = os.fstat(entry)
        if not stat.S_ISLNK(status.st_mode):
            directory = entry
            continue
        if status.st_uid not in (0, os.geteuid()):
            raise OSError(errno.EPERM, f"{name} is a link that belongs to another user")
        links += 1
        if links > MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        names[:0] = PurePosixPath(os.readlink("", dir_fd=entry)).parts
    return directory
