"""Finds and parses the configuration files that Open MPI, UCX and NCCL read. Only allow-listed keys come out."""

import codecs
import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ibexporter.kernel import allowlist
from ibexporter.kernel.files import decode
from ibexporter.kernel.procfs import Status
from ibexporter.model.workload import SettingsFile

# A job controls these files and paths, so the work and the memory that they can cause are limited.
MOST_FILE_BYTES = 256 << 10
MOST_PATH_CHARACTERS = 1024
MOST_VALUE_CHARACTERS = 512
MOST_LINKS = 8
# Each stack is known by the prefix of its variables.
OPEN_MPI = "OMPI_MCA_"
UCX = "UCX_"
NCCL = "NCCL_"

# Open MPI reads tokens, not lines: it skips what it does not know, and a word takes the next token with it.
_OPEN_MPI_TOKEN = re.compile(
    rb"""(?:\#|//).*\n | /\*(?s:.*?)(?:\*/|\Z)
    | --?mca[ \t]+(?P<option>[\w.-]+)[ \t]+(?P<argument>'.*'(?=[ \t])|".*"(?=[ \t])|[^ \t\n]+)
    | (?P<name>[\w.-]+)[ \t\f\v]*(?:=[ \t\f\v]*(?P<value>.*)|[\w.-]*)
    | =.*""",
    re.VERBOSE,
)
# UCX reads 199 bytes at a time, and takes the rest of a longer line for the next one.
_UCX_LINE = re.compile(rb".{0,198}\n|.{1,199}")
_UCX_FILTERS = (b"CPU vendor", b"CPU model", b"Product name")

# A setting is a name, its value and its line.
_Setting = tuple[bytes, bytes, int]


def candidates(mapped: Sequence[str], variables: Mapping[str, str], directory: str) -> Iterator[SettingsFile]:
    """For a process with these libraries and this working directory. Of each stack's files, the first wins."""

    def loaded(pattern: str) -> str:
        return next((path for path in mapped if re.search(f"/(?:{pattern})[^/]*$", path)), "")

    def files(prefix: str, *paths: str, overrides: bool = False) -> Iterator[SettingsFile]:
        for path in dict.fromkeys(map(os.path.normpath, paths)):
            if path.startswith("/") and len(path) <= MOST_PATH_CHARACTERS:
                yield SettingsFile(path, prefix, overrides)

    home = variables.get("HOME") or "nowhere"
    if library := loaded(r"libopen-pal|libmpi(?:-\w+)?\.so\.[24]0"):
        system = variables.get("OPAL_SYSCONFDIR") or _open_mpi_settings(library, variables.get("OPAL_PREFIX"))
        yield from files(OPEN_MPI, f"{system}/openmpi-mca-params-override.conf", overrides=True)
        yield from files(OPEN_MPI, f"{home}/.openmpi/mca-params.conf", f"{system}/openmpi-mca-params.conf")
    if library := loaded("libucp[.-]"):
        installed = "/etc/ucx" if _is_packaged(library) else f"{os.path.dirname(library)}/../etc/ucx"
        places = (directory, variables.get("UCX_CONFIG_DIR"), home, installed)
        yield from files(UCX, *(f"{place}/ucx.conf" for place in places if place))
    if loaded(r"lib[nr]ccl\.so|libtorch_cpu"):
        own = variables.get("NCCL_CONF_FILE") or f"{home}/.nccl.conf"
        yield from files(NCCL, os.path.join(directory, own), "/etc/nccl.conf")


def _is_packaged(library: str) -> bool:
    return library.startswith(("/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/"))


def _open_mpi_settings(library: str, prefix: str | None) -> str:
    if library.startswith("/usr/lib64/openmpi/"):  # EL's package
        return f"/etc/openmpi-{os.uname().machine}"
    if _is_packaged(library):
        return "/etc/openmpi"
    return f"{prefix or os.path.dirname(os.path.dirname(library))}/etc"


def _open_mpi_lines(data: bytes) -> Iterator[_Setting]:
    # Lines are capped, because a search of a long one could take quadratic time.
    data = b"\n".join(line[: 2 * MOST_VALUE_CHARACTERS] for line in data.split(b"\n"))
    number, position = 1, 0
    for token in _OPEN_MPI_TOKEN.finditer(data):
        number += data.count(b"\n", position, token.start())
        position = token.start()
        if token["option"]:
            yield OPEN_MPI.encode() + token["option"], token["argument"].strip(b"'\""), number
        elif token["value"] is not None:
            yield OPEN_MPI.encode() + token["name"], token["value"].rstrip(b" \t"), number


def _ucx_lines(data: bytes) -> Iterator[_Setting]:
    name, is_filtered, number = b"", False, 1
    for line in _UCX_LINE.findall(data.removeprefix(codecs.BOM_UTF8)):
        text, value = line.strip(), None
        if not text or text.startswith((b"#", b";")):
            pass
        elif name and line[:1].isspace():  # An indented line replaces the value of the setting above it.
            value = text
        elif text.startswith(b"["):
            if b"]" in text:
                name, is_filtered = b"", False
        elif match := re.match(rb"([^=:]*)[=:](.*)", re.split(rb"\s;", text)[0]):
            name, value = match[1].strip(), match[2].strip()
            if name in _UCX_FILTERS:
                is_filtered = True  # The rest of the section applies only to some machines.
        if value is not None and not is_filtered:
            yield name, value, number
        number += line.count(b"\n")


def _nccl_lines(data: bytes) -> Iterator[_Setting]:
    """NCCL trims nothing. The lines come last to first, because its first setting of a name counts."""
    for number, line in reversed(list(enumerate(data.split(b"\n"), start=1))):
        name, equals, value = line.partition(b"=")
        if equals:
            yield name, value, number


def parse(prefix: str, data: bytes) -> dict[str, tuple[str, int]]:
    """Each value as the stack's own parser has it, mistakes included, with its line."""
    lines = {OPEN_MPI: _open_mpi_lines, UCX: _ucx_lines, NCCL: _nccl_lines}[prefix]
    return {
        name.decode(): (decode(value)[:MOST_VALUE_CHARACTERS], number)
        for name, value, number in lines(data)
        if name in allowlist.VARIABLES and name.startswith(prefix.encode())
    }


def read(file: SettingsFile, locate: Callable[[str], int | None]) -> SettingsFile | None:
    """None if it sets nothing. `locate` gives an O_PATH descriptor, so that only a regular file is ever opened."""
    try:
        if (descriptor := locate(file.path)) is None:
            return None
        try:
            found = os.fstat(descriptor)
            # Files that the kernel makes up have no size.
            if not stat.S_ISREG(found.st_mode) or not found.st_size:
                return None
            with open(f"/proc/self/fd/{descriptor}", "rb") as opened:
                settings = parse(file.prefix, opened.read(MOST_FILE_BYTES))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return file
    return replace(file, settings=settings) if settings else None


def as_caller(root: str = "") -> Callable[[str], int]:
    return lambda path: os.open(root + path, os.O_PATH)


def may(user: Status, file: os.stat_result, access: int) -> bool:
    """Says whether the file's mode gives the user this access, such as `os.R_OK`."""
    if user.uid == 0:
        return True
    if file.st_uid == user.uid:
        allowed = file.st_mode >> 6
    elif file.st_gid in user.groups:
        allowed = file.st_mode >> 3
    else:
        allowed = file.st_mode
    return allowed & access == access


def on_behalf_of(user: Status, root: str) -> Callable[[str], int | None]:
    """Returns a privileged reader's `locate`. It goes only where the user may, and only through root's own links."""

    def locate(path: str) -> int | None:
        names, links = path.split("/"), 0
        with contextlib.ExitStack() as opened:
            directories = [os.open(root, os.O_PATH)]
            opened.callback(os.close, directories[0])
            while names:
                name, directory = names.pop(0), os.fstat(directories[-1])
                if not may(user, directory, os.X_OK):
                    return None
                if name in ("", ".", ".."):
                    if name == ".." and len(directories) > 1:
                        directories.pop()
                    continue
                entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directories[-1])
                opened.callback(os.close, entry)
                if not stat.S_ISLNK((found := os.fstat(entry)).st_mode):
                    directories.append(entry)
                    continue
                links += 1
                if found.st_uid or directory.st_uid or directory.st_mode & 0o022 or links > MOST_LINKS:
                    raise PermissionError("a link that a user controls")
                target = os.readlink("", dir_fd=entry)
                names = target.split("/") + names
                if target.startswith("/"):
                    del directories[1:]
            return os.dup(directories[-1]) if may(user, os.fstat(directories[-1]), os.R_OK) else None

    return locate
