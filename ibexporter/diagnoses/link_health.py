"""Finds what is wrong with a link: a port's readings go in, and the codes of its problems come out."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from ibexporter.diagnoses.entry import OPERATOR, Diagnosis, by_code
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import ARMED, INIT, Device, Link, PortReading, capacity

PROBLEMS = by_code(
    Diagnosis(
        "down",
        "The link is down, and has been up before.",
        "Drain the node, and check the cable and the switch port.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "no_subnet_manager",
        "The link is up, but no subnet manager has configured it.",
        "Check that a subnet manager runs on this fabric, and see its log.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "flapping",
        "The link went down three times in 15 minutes.",
        "Drain the node, and reseat or replace the cable.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "below_capability",
        "The link is slower than it has been, or runs on one lane.",
        "Reseat the cable, and check the switch port's width and speed.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "below_supported",
        "The link has fewer lanes than the port can run. A split cable allows no more.",
        "Compare it with a like node. If that is faster, reseat the cable and check the switch port.",
        OPERATOR,
        severity="note",
    ),
    Diagnosis(
        "bond_degraded",
        "One of the bond's links is down.",
        "Find the member in /proc/net/bonding, and check its cable and switch port.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "below_siblings",
        "The link has fewer lanes than the others of the same model and fabric on this node.",
        "Reseat the cable, and check the switch port's width and speed.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "pcie_limited",
        "The adapter's PCIe link cannot carry the port's rate.",
        "Reseat the card, or move it to a wider slot.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "errors",
        "Error counters rose twice, or by ten, in five minutes.",
        "Clean or replace the cable and its transceivers.",
        OPERATOR,
        severity="bad",
    ),
    Diagnosis(
        "remote_errors",
        "Packets keep arriving that an earlier hop has marked as bad. That is no fault of this cable.",
        "Find the link further away whose receive errors rise, with ibqueryerrors.",
        OPERATOR,
        severity="note",
    ),
    Diagnosis(
        "congestion",
        "The port spends a tenth of its effort waiting for credit, paused or told to slow down.",
        "Look for an oversubscribed uplink, or a slow link at the receiving end.",
        OPERATOR,
        severity="note",
    ),
)
# These lie elsewhere, or can be how the fabric is built or used, so they do not make a link sick.
HARMLESS_PROBLEMS = tuple(code for code, problem in PROBLEMS.items() if problem.severity == "note")
OUTAGES = ("down", "no_subnet_manager", "flapping")

# A reboot or a reseated cable takes a link down once or twice, so flapping takes more.
FLAP_DOWNS = 3
FLAP_SECONDS = 900
# Every link has a lone error now and then. Two rises in this time, or one of this many errors, are a fault.
ERROR_SECONDS = 300
BURST_ERRORS = 10

LINK_DOWNS = (counters.STANDARD["link_downed"].quantity, counters.LINK_DROPS)


class Siblings:
    """What a port is compared with on its node."""

    def __init__(self, ports: Iterable[tuple[Device, PortReading]]) -> None:
        self._ports: dict[object, list[PortReading]] = {}
        self._slots: dict[str, dict[str, float]] = {}
        for device, port in ports:
            if port.link.active and port.link.rate and (model := _model(device, port)):
                self._ports.setdefault(model, []).append(port)
            if device.card_guid and device.pcie:
                # Functions at one address share a link.
                self._slots.setdefault(device.card_guid, {})[device.pci_address[:-1]] = (
                    device.pcie.bytes_per_second
                )

    def like(self, device: Device, port: PortReading) -> list[PortReading]:
        """The other active ports of its model and link layer."""
        return [other for other in self._ports.get(_model(device, port), []) if other.id != port.id]

    def is_pcie_limited(self, device: Device, needed: float) -> bool:
        """A card can have several PCIe links, some of them another host's. One at its best is as it was built."""
        if not device.pcie or device.pcie == device.best_pcie:
            return False
        together = sum(self._slots.get(device.card_guid, {}).values()) or device.pcie.bytes_per_second
        return together < 0.95 * needed


def _model(device: Device, port: PortReading) -> object:
    if device.is_transient or not (device.board_id or device.hca_type):
        return None
    return device.board_id, device.hca_type, port.info.link_layer, port.link.members


class Health:
    """Remembers enough of one port's past to judge it."""

    def __init__(self) -> None:
        self._link = Link()
        self._was_up = False
        self._best_rate = 0.0
        self._downs_seen: deque[float] = deque(maxlen=FLAP_DOWNS)
        self._downs_counted: deque[float] = deque(maxlen=FLAP_DOWNS)
        self._errors: deque[float] = deque(maxlen=2)
        self._remote_errors: deque[float] = deque(maxlen=2)

    def see_link(self, now: float, link: Link, has_carried_traffic: bool) -> None:
        if link is self._link and self._was_up:
            return
        if self._link.active and link.state is not None and not link.active:
            self._downs_seen.append(now)
        self._was_up |= has_carried_traffic or (link.state or 0) >= INIT
        if link.active:
            self._best_rate = max(self._best_rate, link.rate or 0)
        self._link = link

    def see_counters(
        self, now: float, values: Mapping[Counter, float], advances: Mapping[Counter, float]
    ) -> None:
        self._was_up = self._was_up or any(
            n for counter, n in values.items() if counter.quantity in LINK_DOWNS
        )
        downs = errors = 0.0
        for counter, step in advances.items():
            if counter.quantity in LINK_DOWNS:
                downs = max(downs, step)
            if counter.quantity.is_error:
                errors += step
        if downs:
            self._downs_counted.extend([now] * min(int(downs), FLAP_DOWNS))
        _note_errors(self._errors, now, errors)
        _note_errors(self._remote_errors, now, advances.get(counters.REMOTE_ERRORS, 0))

    def of_late(self, now: float) -> tuple[bool, bool, bool, bool]:
        """Whether it has been up, is flapping, and has its own or remote errors: all that changes with time."""
        if not (self._downs_seen or self._downs_counted or self._errors or self._remote_errors):
            return self._was_up, False, False, False
        return (
            self._was_up,
            any(_full_since(downs, now - FLAP_SECONDS) for downs in (self._downs_seen, self._downs_counted)),
            _full_since(self._errors, now - ERROR_SECONDS),
            _full_since(self._remote_errors, now - ERROR_SECONDS),
        )

    def problems(self, now: float, device: Device, port: PortReading, siblings: Siblings) -> tuple[str, ...]:
        link, info = self._link, port.info
        was_up, is_flapping, has_errors, has_remote_errors = self.of_late(now)
        found = {
            "down": link.state is not None and link.state < INIT and was_up,
            "no_subnet_manager": link.state in (INIT, ARMED) and info.is_infiniband,
            "flapping": is_flapping,
            "errors": has_errors,
            "remote_errors": has_remote_errors,
        }
        slowness = self._slowness(device, port, siblings) if link.active and link.rate else {}
        return tuple(problem for problem, present in (found | slowness).items() if present)

    def _slowness(self, device: Device, port: PortReading, siblings: Siblings) -> dict[str, bool]:
        link, info, rate = port.link, port.info, port.link.rate or 0
        if link.lost_members:
            return {"bond_degraded": True}
        could_be_wider = port.tables.supported_width != 1 and link.generation != "XDR" and not device.is_iwarp
        has_shrunk = rate < self._best_rate or (info.is_infiniband and link.width == 1 and could_be_wider)
        others = siblings.like(device, port)
        is_narrow = 0 < (link.width or 0) < port.tables.supported_width and rate < port.tables.supported_rate
        return {
            "below_capability": has_shrunk,
            "below_siblings": _has_lost_lanes(port, others),
            # Where there are like ports, they show better what the node was cabled for.
            "below_supported": is_narrow and not has_shrunk and not others,
            "pcie_limited": siblings.is_pcie_limited(device, (capacity(link, info) or 0) / link.members),
        }


def _has_lost_lanes(port: PortReading, others: Sequence[PortReading]) -> bool:
    """Slower lanes are what an older switch or cable gives, and two narrow ports were cabled so."""
    link = port.link
    peers = [other for other in others if other.link.generation == link.generation]
    is_narrowest = all(
        (link.width or 0) < (peer.link.width or 0) and (link.rate or 0) < (peer.link.rate or 0)
        for peer in peers
    )
    # Where the others share one subnet manager and this port has another, it leads to another fabric.
    managers = {peer.info.manager_lid for peer in peers}
    is_elsewhere = len(managers) == 1 and port.info.manager_lid not in managers
    return bool(peers) and is_narrowest and not is_elsewhere


def _note_errors(events: deque[float], now: float, count: float) -> None:
    if count:
        events.extend([now] * (2 if count >= BURST_ERRORS else 1))


def _full_since(events: deque[float], start: float) -> bool:
    return len(events) == events.maxlen and events[0] >= start
