"""Takes a multi-plane adapter's ports, and makes one link of them if they all show the same bytes.

Such an adapter has a port for each plane, and its driver may show the whole device's bytes on every one.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ibexporter.model.hardware import PortReading
from ibexporter.model.records import RX, TX
from ibexporter.sampler.ports.port import PortSampler


def repeat_bytes(ports: Sequence[PortSampler], now: float) -> bool | None:
    """Returns whether the ports share one count, or None until some bytes have moved.

    Call this just after their bytes were read, in order. If they share one, no read gives less than the one
    before, and neither does a last read of the first port.
    """
    counts = [port.traffic.bytes for port in ports]
    if not any(map(any, counts)):
        return None
    ports[0].traffic.read_bytes(now)
    columns = ([count[d] or 0 for count in (*counts, ports[0].traffic.bytes)] for d in (TX, RX))
    return all(column == sorted(column) for column in columns)


def as_one_link(ports: Sequence[PortReading]) -> tuple[PortReading, ...]:
    """The first port counts for all, so it gets the rate of all."""
    rate = sum(port.link.rate or 0 for port in ports if port.link.active)
    return replace(ports[0], link=replace(ports[0].link, rate=rate or None, members=len(ports))), *ports[1:]
