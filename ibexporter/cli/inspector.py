"""`ibexporter inspector`: the privileged helper that answers the daemon's requests about jobs' processes."""

import socket
from argparse import Namespace
from functools import partial

import msgspec

from ibexporter.inspector import service
from ibexporter.inspector.protocol import Reply, Request
from ibexporter.kernel import network, pod_logs
from ibexporter.kernel.activity import read_activities
from ibexporter.kernel.processes import ProcessReader


def main(options: Namespace) -> int:
    service.serve(service.listen(options.inspector, "--path.inspector"), partial(_answer, options.procfs))


def _answer(procfs: str, data: bytes) -> tuple[Reply, list[socket.socket]]:
    try:
        request = msgspec.json.decode(data, type=Request)
        if request.pod:
            return Reply(pod_name=pod_logs.pod_name(*request.pod)), []
        if request.activities_of:
            return Reply(activities=read_activities(procfs, request.activities_of)), []
        reply = Reply(ProcessReader(procfs).read_all(request.processes))
        return reply, network.open_sockets_of(procfs, request.network_of) if request.network_of else []
    except (OSError, msgspec.DecodeError) as error:
        return Reply(error=str(error)), []
