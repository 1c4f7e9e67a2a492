"""Finds from a port's waits, pauses and congestion notifications whether it is congested.

It also says whether the port's counters can still show that.
"""

from collections import defaultdict
from collections.abc import Mapping

from ibexporter.model import counters
from ibexporter.model.counters import TRANSMIT_WAIT, Counter, Quantity
from ibexporter.model.hardware import PortReading
from ibexporter.model.records import RX, TX

# A port stays congested for longer than a minute, so that a scrape each minute sees it.
CONGESTION_SECONDS = 75
# A port is congested if it is held up for this share of its sending. A lower share would also name busy ports.
CONGESTED_SHARE = 0.1
# Below this many bytes between sweeps, a few waits say nothing.
LEAST_SENT_BYTES = 1 << 20
# A tick's length is the device's own, but it is about the time that this many bytes take to send.
TICK_BYTES = 4
# Omni-Path's lanes count cycles of 1.242 ns, in which a full link sends two flits of 8 bytes.
OMNI_PATH_TICK_BYTES = 16

WAITS = (TRANSMIT_WAIT.quantity, counters.VL_WAIT)
PAUSES = (counters.PRIORITY_PAUSED[RX], counters.PAUSED[RX])


class Congestion:
    def __init__(self, driver: str) -> None:
        self._tick_bytes = OMNI_PATH_TICK_BYTES if driver == "hfi1" else TICK_BYTES
        self.until = 0.0  # The port counts as congested until this time.
        self.status = "no_counter"
        self._has_wide_counter = False

    def see(
        self, now: float, port: PortReading, advances: Mapping[Counter, float], seconds: float, sent: int
    ) -> None:
        """Takes the counters' advances over `seconds`, in which the port sent `sent` bytes."""
        most: dict[Quantity, float] = defaultdict(float)
        for counter, step in advances.items():
            if step > most[counter.quantity]:
                most[counter.quantity] = step
        is_stuck = port.counters.get(TRANSMIT_WAIT) == TRANSMIT_WAIT.ceiling
        has_waited = max(most[wait] for wait in WAITS) * self._tick_bytes > CONGESTED_SHARE * sent
        if is_stuck and not has_waited:
            # A counter that has just run into its ceiling may have done so in the first second.
            waited_bytes = advances.get(TRANSMIT_WAIT, 0) * TICK_BYTES
            has_waited = waited_bytes > CONGESTED_SHARE * sent / max(seconds, 1)
        notifications = sum(step for counter, step in advances.items() if counter.name in counters.SLOWED)
        is_slowed = notifications > CONGESTED_SHARE * most[counters.PACKETS[TX]] > 0
        is_paused = max(most[pause] for pause in PAUSES) > CONGESTED_SHARE * seconds
        if is_paused or (sent > LEAST_SENT_BYTES and (has_waited or is_slowed)):
            self.until = now + CONGESTION_SECONDS
        if self._has_wide_counter:
            self.status = "available"
        elif TRANSMIT_WAIT in port.counters:
            self.status = "saturated" if is_stuck else "available"
        else:
            self.status = "no_counter"

    def see_counters(self, port: PortReading) -> None:
        """Call this when the port has other counters than before."""
        quantities = WAITS if port.info.is_infiniband else (*WAITS, *PAUSES)
        names = () if port.info.is_infiniband else counters.SLOWED
        # A narrow counter for a lane fills at once, so it stands in for nothing.
        self._has_wide_counter = any(
            (c.quantity in quantities or c.name in names) and not c.ceiling for c in port.counters
        )
