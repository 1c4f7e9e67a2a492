"""Turns the advances of a port's counters into what each lane carried, and how long it was held up.

It also finds the lane that a job's settings ask for.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ibexporter.analysis.link.congestion import PAUSES, WAITS
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import LaneRequest, Tables
from ibexporter.model.records import TX, Pair, Record, add

# A port counts by one of these kinds of lane.
VL = "vl"
SL = "sl"
PRIORITY = "priority"
NAMES = {VL: "VL", SL: "SL", PRIORITY: "priority"}
BYTES = {VL: counters.VL_BYTES, SL: counters.SL_BYTES, PRIORITY: counters.PRIORITY_BYTES}

# A delay is the ticks of transmit wait, and the seconds paused by the other end.
Delay = tuple[float, float]


class LaneUse(Record, frozen=True):
    kind: str = ""
    bytes: Mapping[str, Pair] = {}
    delays: Mapping[str, Delay] = {}
    delay: Delay = (0, 0)  # This is the whole port's.


def kind_of(present: Collection[Counter], tables: Tables) -> str:
    """Virtual lanes also count waiting, but only the port's table says which one a job is on."""
    quantities = {counter.quantity for counter in present}
    order = (VL, SL, PRIORITY) if tables.sl_to_vl else (SL, VL, PRIORITY)
    return next((kind for kind in order if quantities.issuperset(BYTES[kind])), "")


def lane_of(lane_request: LaneRequest, kind: str, tables: Tables) -> str | None:
    if kind == PRIORITY:
        # The priority follows from the DSCP by the default map, or else from the VLAN tag.
        return str(lane_request.traffic_class >> 5 or lane_request.service_level & 7)
    if kind == VL and tables.sl_to_vl:
        return str(tables.sl_to_vl[lane_request.service_level])
    return str(lane_request.service_level) if kind == SL else None


def measure(kind: str, advances: Mapping[Counter, float]) -> LaneUse:
    carried: dict[str, Pair] = {}
    waits: dict[str, float] = defaultdict(float)
    pauses: dict[str, float] = defaultdict(float)
    counts_bytes = BYTES.get(kind, ())
    for counter, step in advances.items():
        quantity = counter.quantity
        if quantity in counts_bytes:
            amount = (int(step), 0) if quantity is BYTES[kind][TX] else (0, int(step))
            carried[counter.index] = add(carried.get(counter.index, (0, 0)), amount)
        elif quantity in WAITS and (quantity is not counters.VL_WAIT or not counter.ceiling):
            waits[counter.index] += step
        elif quantity in PAUSES:
            pauses[counter.index] += step
    whole_wait, whole_pause = waits.pop("", 0), pauses.pop("", 0)
    delay = (sum(waits.values()) or whole_wait, sum(pauses.values()) or whole_pause)
    delays = (
        {lane: (waits[lane], pauses[lane]) for lane in {*waits, *pauses}} if kind in (VL, PRIORITY) else {}
    )
    return LaneUse(kind, carried, delays, delay)
