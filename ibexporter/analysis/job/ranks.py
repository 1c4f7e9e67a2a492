"""Tells from readings of a job's processes what its ranks are doing."""

from collections.abc import Collection

from ibexporter.model.workload import Activity, JobActivity, RankState

# These are the letters of /proc/PID/stat.
STOPPED_STATES = ("T", "t")
BLOCKED_STATE = "D"
SLEEPING_STATE = "S"
# A rank that waits for its peers takes a whole core. Watchdog threads and idle servers take a few percent.
SPINNING_CORES = 0.2
# Logs and heartbeats stay far below this, and a checkpoint far above.
FILE_BYTES_PER_SECOND = 1_000_000


class RankActivity:
    """Covers one unbroken series of readings."""

    def __init__(self) -> None:
        self.doing = RankState.UNKNOWN
        self.seconds = 0.0
        self.io_bytes = 0
        self._last: JobActivity | None = None

    def see(self, reading: JobActivity, rank_pids: Collection[int]) -> None:
        last, self._last = self._last, reading
        seconds = reading.time - last.time if last else 0
        if last and seconds <= 0:
            return
        earlier = {(each.pid, each.started): each for each in last.processes} if last else {}
        pairs = [(earlier.get((each.pid, each.started), each), each) for each in reading.processes]
        io_bytes = sum(max(0, after.io_bytes - before.io_bytes) for before, after in pairs)
        self.seconds += seconds
        self.io_bytes += io_bytes
        ranks = [(before, after) for before, after in pairs if after.pid in rank_pids]
        # Flushing a file blocks its writer, and moves no counter.
        is_flushing = self.doing is RankState.FILE_IO and any(
            after.state == BLOCKED_STATE for _, after in pairs
        )
        if ranks and all(after.is_frozen or after.state in STOPPED_STATES for _, after in ranks):
            self.doing = RankState.SUSPENDED
        elif not ranks or not seconds:
            self.doing = RankState.UNKNOWN
        elif io_bytes >= FILE_BYTES_PER_SECOND * seconds or is_flushing:
            self.doing = RankState.FILE_IO
        elif all(_has_slept(before, after, seconds) for before, after in ranks):
            self.doing = RankState.ASLEEP
        else:
            self.doing = RankState.ACTIVE


def _has_slept(before: Activity, after: Activity, seconds: float) -> bool:
    """Ranks that spin on a shared core take little of it each, but are never seen asleep."""
    is_spinning = after.cpu_seconds - before.cpu_seconds >= SPINNING_CORES * seconds
    return not is_spinning and SLEEPING_STATE in (before.state, after.state)
