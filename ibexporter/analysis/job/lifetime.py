"""Keeps a job's time under each verdict and cause, step by step."""

from dataclasses import dataclass, field

from ibexporter.model.snapshot import Finding, JobLife, JobState, JobStep
from ibexporter.model.verdicts import GRAVITY, Verdict, gravest, overall

# Time spent reaching a verdict belongs to that verdict, unless it takes longer than this.
LONGEST_DECISION = 60
MOST_STEPS = 100


@dataclass
class _Step:
    name: str
    rdma_before: int
    tcp_before: int
    seconds: dict[Verdict, float] = field(default_factory=dict)
    causes: dict[Verdict, tuple[Finding, ...]] = field(default_factory=dict)

    def summary(self, rdma: int, tcp: int) -> JobStep:
        verdict = overall(self.seconds)
        amounts = rdma - self.rdma_before, tcp - self.tcp_before
        return JobStep(self.name, verdict, sum(self.seconds.values()), *amounts, self.causes.get(verdict, ()))


class Lifetime:
    def __init__(self) -> None:
        self._seconds: dict[Verdict, float] = {}
        # For each verdict and main cause: its time, and the causes as they last stood.
        self._by_cause: dict[tuple[Verdict, str], tuple[float, tuple[Finding, ...]]] = {}
        self._undecided = 0.0
        self._step: _Step | None = None
        self._steps: tuple[JobStep, ...] = ()
        self._left_out = 0

    def count(self, seconds: float, verdict: Verdict, causes: tuple[Finding, ...], is_deciding: bool) -> None:
        self._undecided += seconds
        if is_deciding and self._undecided < LONGEST_DECISION:
            return
        seconds, self._undecided = self._undecided, 0
        for totals in (self._seconds, *([self._step.seconds] if self._step else [])):
            totals[verdict] = totals.get(verdict, 0) + seconds
        if causes:
            key = verdict, causes[0].code
            self._by_cause[key] = self._by_cause.get(key, (0, ()))[0] + seconds, causes
            if self._step:
                self._step.causes[verdict] = causes

    def next_step(self, name: str | None, rdma: int, tcp: int) -> None:
        """Ends the step, and begins one of this name if there is one. The bytes are the job's so far."""
        if self._step:
            steps = [*self._steps, self._step.summary(rdma, tcp)]
            if len(steps) > MOST_STEPS:
                # The one that says least goes.
                steps.remove(max(steps[:-1], key=lambda step: GRAVITY.index(step.verdict)))
                self._left_out += 1
            self._steps = tuple(steps)
        self._step = None if name is None else _Step(name, rdma, tcp)

    def life(self, state: JobState, rdma: int, tcp: int) -> JobLife:
        """What holds now counts however short it has been."""
        verdict = gravest(
            [overall(self._seconds), *([] if state.ended and self._seconds else [state.verdict])]
        )
        times = [entry for (of, _), entry in self._by_cause.items() if of is verdict]
        fallback = (
            (code, causes[0].actor, seconds)
            for (of, code), (seconds, causes) in self._by_cause.items()
            if of is Verdict.TCP_FALLBACK
        )
        return JobLife(
            verdict,
            max(
                times,
                key=lambda entry: entry[0],
                default=(0, state.causes if state.verdict is verdict else ()),
            )[1],
            dict(self._seconds),
            tuple(fallback),
            (*self._steps, self._step.summary(rdma, tcp)) if self._step else self._steps,
            self._left_out,
        )
