"""Takes the bytes and segments of a job's connections to its peers, and gives their weight for its verdict."""

from dataclasses import dataclass

# A small segment costs a job as much time as a full one, so each busy segment weighs this much.
SEGMENT_BYTES = 1280
# Latency-bound traffic is many segments on few connections. Heartbeats stay below this rate on each.
BUSY_SEGMENTS_PER_SECOND = 50
# A segment counts as a message from this size. A heartbeat's segments carry less.
MESSAGE_BYTES = 256


@dataclass(slots=True)
class Exchange:
    bytes: int = 0
    busy_segments: int = 0
    messages: int = 0  # These are the segments that carry more than a heartbeat.

    def count(self, amount: int, segments: int, seconds: float) -> None:
        """Adds what one connection has moved."""
        self.bytes += amount
        if segments >= BUSY_SEGMENTS_PER_SECOND * seconds:
            self.busy_segments += segments
        if amount >= MESSAGE_BYTES * segments:
            self.messages += segments

    def take(self) -> "Exchange":
        """Returns a copy and empties this one, which connections keep adding to."""
        taken = Exchange(self.bytes, self.busy_segments, self.messages)
        self.bytes = self.busy_segments = self.messages = 0
        return taken

    @property
    def weight(self) -> int:
        """The weight is in bytes."""
        return max(self.bytes, self.busy_segments * SEGMENT_BYTES)
