"""A job's TCP to its other nodes, as its verdict weighs it."""

from dataclasses import dataclass

# A small segment costs a job as much time as a full one.
SEGMENT_BYTES = 1280
# Latency-bound traffic is many segments on few connections. Heartbeats are the opposite.
BUSY_SEGMENTS_PER_SECOND = 50
# A heartbeat's segments carry less.
MESSAGE_BYTES = 256


@dataclass(slots=True)
class Exchange:
    bytes: int = 0
    busy_segments: int = 0
    messages: int = 0  # segments that carry more than a heartbeat

    def count(self, amount: int, segments: int, seconds: float) -> None:
        """What one connection has moved."""
        self.bytes += amount
        if segments >= BUSY_SEGMENTS_PER_SECOND * seconds:
            self.busy_segments += segments
        if amount >= MESSAGE_BYTES * segments:
            self.messages += segments

    def take(self) -> "Exchange":
        """What it holds, leaving it empty."""
        taken = Exchange(self.bytes, self.busy_segments, self.messages)
        self.bytes = self.busy_segments = self.messages = 0
        return taken

    @property
    def weight(self) -> int:
        """In bytes."""
        return max(self.bytes, self.busy_segments * SEGMENT_BYTES)
