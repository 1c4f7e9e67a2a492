"""`ibexporter umad`: the privileged helper that answers the daemon's requests for InfiniBand ports' lanes."""

from argparse import Namespace

import msgspec

from ibexporter.inspector import service
from ibexporter.inspector.datagrams import PortReader
from ibexporter.inspector.protocol import PortRequest


def main(options: Namespace) -> int:
    reader = PortReader(options.sysfs)
    service.serve(
        service.listen(options.umad, "--path.umad"),
        lambda data: (reader.read(msgspec.json.decode(data, type=PortRequest)), ()),
    )
