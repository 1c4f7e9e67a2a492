"""Takes a job's verdict at each sample, and gives its time under each verdict and cause, and its list of steps."""

from dataclasses import dataclass, field

from ibexporter.model.snapshot import Finding, JobLife, JobState, JobStep
from ibexporter.model.verdicts import BY_SEVERITY, Verdict, most_severe, overall

# Time spent reaching a verdict belongs to that verdict, unless it takes longer than this.
LONGEST_DECISION_SECONDS = 60
# This bounds the memory and the report of a job that runs thousands of steps.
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
        return JobStep(
            name=self.name,
            verdict=verdict,
            seconds=sum(self.seconds.values()),
            rdma_bytes=rdma - self.rdma_before,
            tcp_bytes=tcp - self.tcp_before,
            causes=self.causes.get(verdict, ()),
        )


class Lifetime:
    def __init__(self) -> None:
        self._seconds: dict[Verdict, float] = {}
        # For each verdict and main cause, this holds its seconds and the causes as they last stood.
        self._by_cause: dict[tuple[Verdict, str], tuple[float, tuple[Finding, ...]]] = {}
        self._undecided_seconds = 0.0
        self._step: _Step | None = None
        self._steps: tuple[JobStep, ...] = ()
        self._steps_left_out = 0

    def count(self, seconds: float, verdict: Verdict, causes: tuple[Finding, ...], is_deciding: bool) -> None:
        self._undecided_seconds += seconds
        if is_deciding and self._undecided_seconds < LONGEST_DECISION_SECONDS:
            return
        seconds, self._undecided_seconds = self._undecided_seconds, 0
        self._seconds[verdict] = self._seconds.get(verdict, 0) + seconds
        if self._step:
            self._step.seconds[verdict] = self._step.seconds.get(verdict, 0) + seconds
        if causes:
            key = verdict, causes[0].code
            earlier_seconds, _ = self._by_cause.get(key, (0, ()))
            self._by_cause[key] = earlier_seconds + seconds, causes
            if self._step:
                self._step.causes[verdict] = causes

    def next_step(self, name: str | None, rdma: int, tcp: int) -> None:
        """Ends the step, and begins one of this name if there is one. The bytes are the job's so far."""
        if self._step:
            steps = [*self._steps, self._step.summary(rdma, tcp)]
            if len(steps) > MOST_STEPS:
                # The step with the mildest verdict goes, so that a fallback stays in the list.
                steps.remove(max(steps[:-1], key=lambda step: BY_SEVERITY.index(step.verdict)))
                self._steps_left_out += 1
            self._steps = tuple(steps)
        self._step = None if name is None else _Step(name, rdma, tcp)

    def life(self, state: JobState, rdma: int, tcp: int) -> JobLife:
        verdict = overall(self._seconds)
        if not (state.ended and self._seconds):
            # The verdict that holds now counts, however short it has been.
            verdict = most_severe([verdict, state.verdict])
        fallback_seconds = tuple(
            (code, causes[0].actor, seconds)
            for (its_verdict, code), (seconds, causes) in self._by_cause.items()
            if its_verdict is Verdict.TCP_FALLBACK
        )
        return JobLife(
            verdict=verdict,
            causes=self._longest_causes(verdict, state),
            seconds=dict(self._seconds),
            fallback_seconds=fallback_seconds,
            steps=(*self._steps, self._step.summary(rdma, tcp)) if self._step else self._steps,
            steps_left_out=self._steps_left_out,
        )

    def _longest_causes(self, verdict: Verdict, state: JobState) -> tuple[Finding, ...]:
        entries = [entry for (its_verdict, _), entry in self._by_cause.items() if its_verdict is verdict]
        if not entries:
            return state.causes if state.verdict is verdict else ()
        _, causes = max(entries, key=lambda entry: entry[0])
        return causes
