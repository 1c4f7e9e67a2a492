"""One request for each connection, as JSON. The reply is JSON too, with descriptors where sockets were asked for."""

from typing import Annotated

from msgspec import Meta

from ibexporter.model.hardware import Tables
from ibexporter.model.records import Record
from ibexporter.model.workload import Process

Pid = Annotated[int, Meta(gt=0, lt=1 << 31)]

LARGEST_REQUEST = 1 << 20


class Request(Record, frozen=True):
    versions: dict[Pid, int] = {}  # the processes to read, and the version that the daemon has of each
    network_of: Pid | None = None


class Reply(Record, frozen=True):
    processes: list[Process] = []
    error: str = ""


class PortRequest(Record, frozen=True, forbid_unknown_fields=True):
    device: str
    port: int
    with_tables: bool = False


class PortReply(Record, frozen=True):
    status: str
    counters: dict[str, int] = {}
    tables: Tables | None = None
