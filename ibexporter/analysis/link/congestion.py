"""Whether a port is held up, and whether its counters can still show that."""

from collections import defaultdict
from collections.abc import Mapping

from ibexporter.model import counters
from ibexporter.model.counters import TRANSMIT_WAIT, Counter, Quantity
from ibexporter.model.hardware import PortReading
from ibexporter.model.records import RX, TX

CONGESTION_SECONDS, CONGESTED_SHARE = 75, 0.1
# Below this many bytes between sweeps, a few waits say nothing.
LEAST_TRAFFIC = 1 << 20
# A tick's length is the device's own, but it is about the time that this many bytes take to send.
TICK_BYTES = 4

WAITS = (TRANSMIT_WAIT.quantity, counters.VL_WAIT)
PAUSES = (counters.PRIORITY_PAUSED[RX], counters.PAUSED[RX])
SLOWED = counters.HARDWARE["rp_cnp_handled"]


class Congestion:
    def __init__(self) -> None:
        self.until = 0.0
        self.status = "no_counter"
        self._has_wide_sign = False

    def see(
        self, now: float, port: PortReading, advances: Mapping[Counter, float], seconds: float, sent: int
    ) -> None:
        """`advances` took `seconds`, in which the port sent `sent` bytes."""
        most: dict[Quantity, float] = defaultdict(float)
        for counter, step in advances.items():
            if step > most[counter.quantity]:
                most[counter.quantity] = step
        is_stuck = port.counters.get(TRANSMIT_WAIT) == TRANSMIT_WAIT.ceiling
        # A counter that has just run into its ceiling may have done so in the first second.
        has_waited = max(map(most.__getitem__, WAITS)) * TICK_BYTES > CONGESTED_SHARE * sent or (
            is_stuck
            and advances.get(TRANSMIT_WAIT, 0) * TICK_BYTES > CONGESTED_SHARE * sent / max(seconds, 1)
        )
        is_slowed = most[SLOWED] > CONGESTED_SHARE * most[counters.PACKETS[TX]] > 0
        is_paused = max(map(most.__getitem__, PAUSES)) > CONGESTED_SHARE * seconds
        if is_paused or (sent > LEAST_TRAFFIC and (has_waited or is_slowed)):
            self.until = now + CONGESTION_SECONDS
        self.status = "available" if self._has_wide_sign else "no_counter"
        if not self._has_wide_sign and TRANSMIT_WAIT in port.counters:
            self.status = "saturated" if is_stuck else "available"

    def see_counters(self, port: PortReading) -> None:
        """Call this when the port has other counters than before."""
        signs = WAITS if port.info.is_infiniband else (*WAITS, *PAUSES, SLOWED)
        # A narrow counter for a lane fills at once, so it stands in for nothing.
        self._has_wide_sign = any(c.quantity in signs and not c.ceiling for c in port.counters)
