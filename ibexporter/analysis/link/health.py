"""What is wrong with a link."""

from collections import deque
from collections.abc import Iterable, Mapping

from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import ARMED, INIT, Device, Link, PortInfo
from ibexporter.model.records import RX, TX

PROBLEMS = {
    "down": "The link is down, and has been up before.",
    "no_subnet_manager": "The link is up, but no subnet manager has configured it.",
    "flapping": "The link went down three times in 15 minutes.",
    "below_capability": "The link is slower than it has been, or runs on one lane.",
    "below_siblings": "The link is slower than another of the same model and link layer on this node.",
    "pcie_limited": "The adapter's PCIe link cannot carry the port's rate.",
    "errors": "Error counters rose twice, or by ten, in five minutes.",
    "congestion": "The port spends a tenth of its effort waiting for credit, paused or told to slow down.",
}

FLAP_SECONDS, FLAPS = 900, 3
ERROR_SECONDS, ERROR_BURST = 300, 10
CONGESTION_SECONDS, CONGESTED_SHARE = 75, 0.1
# Below this many bytes between sweeps, a few waits say nothing.
CONGESTION_TRAFFIC = 1 << 20

LINK_DOWNED = counters.STANDARD["link_downed"]
TRANSMIT_WAIT = counters.STANDARD["port_xmit_wait"]
SLOWED = counters.HARDWARE["rp_cnp_handled"]


def capacity(link: Link, info: PortInfo) -> float | None:
    """Data bytes per second. Up to QDR the stated rate includes the 8b/10b encoding."""
    if link.rate and info.is_infiniband and link.generation in ("SDR", "DDR", "QDR"):
        return link.rate * 0.8
    return link.rate or None


def fastest_by_model(ports: Iterable[tuple[Device, PortInfo, Link]]) -> dict[object, float]:
    fastest: dict[object, float] = {}
    for device, info, link in ports:
        if link.active and link.rate and (key := _siblings(device, info)):
            fastest[key] = max(link.rate, fastest.get(key, 0))
    return fastest


def _siblings(device: Device, info: PortInfo) -> object:
    """What ports must share to be compared. A bond's rate is the sum of its members'."""
    if device.is_virtual_function or not (device.board_id or device.hca_type):
        return None
    return device.board_id, device.hca_type, info.link_layer, "bond" in device.name


class Health:
    """Remembers enough of one port's past to judge it."""

    def __init__(self) -> None:
        self._link = Link()
        self._was_up = False
        self._best_rate = 0.0
        self._downs_seen: deque[float] = deque(maxlen=FLAPS)
        self._downs_counted: deque[float] = deque(maxlen=FLAPS)
        self._errors: deque[float] = deque(maxlen=2)
        self._congested_until = 0.0

    def see_link(self, now: float, link: Link, has_carried_traffic: bool) -> None:
        if self._link.active and link.state is not None and not link.active:
            self._downs_seen.append(now)
        self._was_up |= has_carried_traffic or (link.state or 0) >= INIT
        if link.active:
            self._best_rate = max(self._best_rate, link.rate or 0)
        self._link = link

    def see_counters(
        self,
        now: float,
        values: Mapping[Counter, float],
        advances: Mapping[Counter, float],
        seconds: float,
        sent: int,
    ) -> None:
        """`advances` took `seconds`, in which the port sent `sent` bytes."""
        self._was_up |= bool(values.get(LINK_DOWNED))
        self._downs_counted.extend([now] * min(int(advances.get(LINK_DOWNED, 0)), FLAPS))
        if errors := sum(step for counter, step in advances.items() if counter.quantity.is_error):
            self._errors.extend([now] * (2 if errors >= ERROR_BURST else 1))
        by_quantity = {counter.quantity: step for counter, step in advances.items()}
        paused = max(
            (step for c, step in advances.items() if c.quantity is counters.PRIORITY_PAUSED[RX]), default=0
        )
        # A tick's length is the device's own, but it is about the time that a word takes to send.
        waited = advances.get(TRANSMIT_WAIT, 0) * 4 > CONGESTED_SHARE * sent
        slowed = by_quantity.get(SLOWED, 0) > CONGESTED_SHARE * by_quantity.get(
            counters.PACKETS[TX], float("inf")
        )
        if paused > CONGESTED_SHARE * seconds or (sent > CONGESTION_TRAFFIC and (waited or slowed)):
            self._congested_until = now + CONGESTION_SECONDS

    def problems(
        self, now: float, device: Device, info: PortInfo, fastest: Mapping[object, float]
    ) -> tuple[str, ...]:
        link = self._link
        rate = link.rate if link.active and link.rate else None
        one_lane = info.is_infiniband and link.width == 1 and link.generation != "XDR" and not device.is_iwarp
        needed = capacity(link, info) or 0
        found = {
            "down": link.state is not None and link.state < INIT and self._was_up,
            "no_subnet_manager": link.state in (INIT, ARMED) and info.is_infiniband,
            "flapping": _full_since(self._downs_seen, now - FLAP_SECONDS)
            or _full_since(self._downs_counted, now - FLAP_SECONDS),
            "below_capability": rate and (rate < self._best_rate or one_lane),
            "below_siblings": rate and rate < fastest.get(_siblings(device, info), 0),
            "pcie_limited": rate and device.pcie and device.pcie.bytes_per_second < 0.95 * needed,
            "errors": _full_since(self._errors, now - ERROR_SECONDS),
            "congestion": now < self._congested_until,
        }
        return tuple(problem for problem, present in found.items() if present)


def _full_since(events: deque[float], start: float) -> bool:
    return len(events) == events.maxlen and events[0] >= start
