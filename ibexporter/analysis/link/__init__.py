"""A port's counters over time: advances, bursts and health."""
