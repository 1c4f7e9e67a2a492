"""Where a running demo keeps its files, so that the other commands can find it."""

import os
from pathlib import Path

from ibexporter.errors import UsageError

URL_FILE = "prometheus.url"


def usual() -> Path:
    return Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"ibexporter-demo-{os.getuid()}")


def make(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--path.demo: {path}: {error.strerror}") from None
    if not _is_own(path):
        raise UsageError(f"--path.demo: {path} belongs to another user")


def sockets() -> list[str]:
    """Returns the Unix sockets of the caller's own demo, one for each node."""
    return sorted(map(str, usual().glob("*.sock"))) if _is_own(usual()) else []


def prometheus_url() -> str:
    return (usual() / URL_FILE).read_text().strip() if sockets() and (usual() / URL_FILE).exists() else ""


def _is_own(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.getuid()
    except OSError:
        return False
