"""A port that several jobs use at once: evidence builds up, and bytes wait a little for it."""

from collections import deque

from ibexporter.analysis.rdma.queue_pairs import Owner
from ibexporter.analysis.rdma.split import Evidence, Packet, halve, split
from ibexporter.model.records import RX, TX, Pair, add, subtract

# Bytes that no evidence has claimed after this long stay unattributed.
HOLD_SECONDS = 15
# Old evidence counts half each time this passes, so that a job's past does not outweigh its present.
HALF_LIFE = 60


class Waiting:
    """Bytes that have no owner yet, oldest first."""

    def __init__(self) -> None:
        self._lots: tuple[deque[tuple[float, int]], ...] = (deque(), deque())
        self.total: Pair = (0, 0)

    def put(self, now: float, amount: Pair) -> None:
        for lots, part in zip(self._lots, amount, strict=True):
            if part:
                lots.append((now, part))
        self.total = add(self.total, amount)

    def take(self, wanted: Pair) -> Pair:
        """As much as there is of `wanted`."""
        taken = min(max(wanted[TX], 0), self.total[TX]), min(max(wanted[RX], 0), self.total[RX])
        for lots, part in zip(self._lots, taken, strict=True):
            while part:
                since, size = lots.popleft()
                if size > part:
                    lots.appendleft((since, size - part))
                part -= min(size, part)
        self.total = subtract(self.total, taken)
        return taken

    def take_older(self, cutoff: float) -> Pair:
        sent, received = (sum(size for since, size in lots if since < cutoff) for lots in self._lots)
        return self.take((sent, received))


class Sharing:
    def __init__(self) -> None:
        self._evidence = Evidence()
        self._paid: dict[Owner, Pair] = {}
        self._began = self._halved = 0.0
        self._contiguous = False
        self._moved_at: dict[Owner, float] = {}
        self.waiting = Waiting()

    def give_up(self, cutoff: float) -> Pair:
        """Takes the bytes that have waited since before `cutoff`. Those left are not theirs who stopped by then."""
        if not self._moved_at and not any(self.waiting.total):
            return 0, 0
        self._moved_at = {owner: at for owner, at in self._moved_at.items() if at >= cutoff}
        return self.waiting.take_older(cutoff)

    def pause(self) -> None:
        """Some bytes were settled without it."""
        self._contiguous = False

    def settle(self, now: float, step: Evidence, packet: Packet) -> dict[Owner, Pair]:
        """What each owner is now owed."""
        # A newcomer's few packets would vanish in the others' history.
        newcomer = not step.queues.keys() <= self._evidence.queues.keys()
        if not self._evidence.queues or (newcomer and now - self._began > HOLD_SECONDS):
            self._evidence, self._paid = Evidence(), {}
            self._began = self._halved = now
        if now - self._halved > HALF_LIFE:
            self._evidence = self._evidence.halved()
            self._paid = {
                owner: halve(paid) for owner, paid in self._paid.items() if owner in self._evidence.queues
            }
            self._halved = now
        self._evidence = self._evidence.joined(step, self._contiguous)
        self._contiguous = True
        self.waiting.put(now, step.bytes)
        self._moved_at |= dict.fromkeys(step.queues.keys() | step.unmeasured, now)
        payments = {}
        # The smallest first: where the bytes do not quite cover everyone, the largest feels it least.
        for owner, share in sorted(split(self._evidence, packet).items(), key=lambda item: sum(item[1])):
            if owner in self._moved_at:
                paid = self._paid.get(owner, (0, 0))
                payments[owner] = self.waiting.take(subtract(share, paid))
                self._paid[owner] = add(paid, payments[owner])
        return payments
