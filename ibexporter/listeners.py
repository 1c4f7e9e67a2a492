"""Opens listening sockets before anything else starts, so that a mistake is one line and an exit."""

import contextlib
import errno
import os
import socket
import stat

from ibexporter.errors import UsageError

# The kernel queues this many connections, so that a burst of clients waits and is not refused.
BACKLOG_CONNECTIONS = 512


def listen_tcp(address: str, port_offset: int = 0) -> socket.socket:
    """The address is `:port`, `host:port` or `[v6]:port`. The offset gives each node of a demo its own port."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or len(port) > 5 or int(port) + port_offset > 65535:
        raise UsageError(f"--web.listen-address: {address!r} is not [host]:port, such as :10415")
    # Port 0 lets the kernel choose, so it takes no offset.
    number = int(port) + port_offset if int(port) else 0
    address = f"{host}:{number}"
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", number), family=socket.AF_INET6, dualstack_ipv6=True, backlog=BACKLOG_CONNECTIONS
            )
        family, *_, place = socket.getaddrinfo(
            host.strip("[]") or "0.0.0.0", number, type=socket.SOCK_STREAM
        )[0]
        return socket.create_server(place, family=family, backlog=BACKLOG_CONNECTIONS)
    except (socket.gaierror, UnicodeError):
        raise UsageError(f"cannot listen on {address}: {host!r} is no address or known name") from None
    except OSError as error:
        raise UsageError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None


def listen_unix(path: str, mode: int = 0o666) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.makedirs(os.path.dirname(path) or ".", mode=0o755, exist_ok=True)
        _remove_if_abandoned(path)
        listener.bind(path)
        os.chmod(path, mode)
        listener.listen(BACKLOG_CONNECTIONS)
    except OSError as error:
        listener.close()
        raise UsageError(f"cannot listen on {path}: {error.strerror or error}") from None
    return listener


def _remove_if_abandoned(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def describe(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if host in ("::", "0.0.0.0"):
        return f"localhost:{port}"
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
