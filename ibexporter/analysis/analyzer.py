"""Ties ports, sockets and jobs together into a snapshot."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ibexporter import config
from ibexporter.analysis.attribution import Attribution
from ibexporter.analysis.failures import JobFailures
from ibexporter.analysis.job.changes import ChangeDetector, JobChange
from ibexporter.analysis.job.tracker import JobTracker, NodeView
from ibexporter.analysis.job_findings import JobFindings
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.networks import Networks
from ibexporter.analysis.tcp.peers import Site
from ibexporter.model.readings import Readings, ReadRequests
from ibexporter.model.snapshot import JobView, PortState, Snapshot
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import JobReading

# An ended job's counters stay for the last scrape, and its report for an epilog.
LINGER_SECONDS = 300
MOST_ENDED_JOBS = 256
# Its last bytes arrive a little after it has gone, so its totals are announced this much later.
ANNOUNCE_SECONDS = 3
# The longest time between two samples of a job that is yet to show its transport, and of one that has.
UNJUDGED_PAUSE, JUDGED_PAUSE = 3, 5


class Analyzer:
    def __init__(self, peers: config.Peers) -> None:
        self._devices = DeviceTable()
        self._jobs: dict[str, JobTracker] = {}
        self._ended: dict[str, JobTracker] = {}  # oldest first
        self._unannounced: dict[str, JobTracker] = {}
        self._final_views: dict[str, JobView] = {}
        self._attribution = Attribution()
        self.failures = JobFailures()
        self._findings = JobFindings(self._devices, self._attribution, self.failures)
        self._networks = Networks(peers)
        self._have_jobs_changed = False
        self.wants = ReadRequests()
        self.finished: list[JobView] = []  # in the last update
        self.changes: list[JobChange] = []  # in the last update
        self._detector = ChangeDetector(
            lambda job_id: (self._jobs.get(job_id) or self._ended[job_id]).figures
        )

    def reconfigure(self, peers: config.Peers) -> None:
        self._networks.site = Site(peers)

    def update(self, observation: Readings) -> Snapshot:
        now = observation.time
        self.failures.start_sample(now, self._jobs.keys() | self._ended.keys())
        self._follow_jobs(observation)
        self._devices.keep(observation.present, observation.excluded)
        self._attribution.update(observation, self._devices, self._jobs, self._for_credit)
        self._networks.update(observation, self._devices, self._jobs.values())
        ports = self._devices.port_states(now)

        for job in [job for job in self._unannounced.values() if job.ended_at is None]:
            with self.failures.isolate(job.reading.id):
                try:
                    self._judge(job, observation, ports, has_ended=True)
                finally:
                    job.end(now)
        for job_id, job in self._jobs.items():
            with self.failures.isolate(job_id):
                self._judge(job, observation, ports, has_ended=False)
        self._findings.update(now, self._jobs, ports, observation.activities)
        self._retire(now)

        faults = (fault.code for job in self._jobs.values() for fault in job.state.request_faults)
        watches = self._findings.watches(self._jobs)
        self.wants = ReadRequests(
            watches,
            self._attribution.outsiders(),
            self._networks.lookups,
            any(code.startswith("pkey") for code in faults),
            self._attribution.sweeps(),
            0 if watches else self._pause(),
            # Following queue pairs takes a sample each second, which is no reason to read the sockets as often.
            JUDGED_PAUSE if watches and all(job.is_off_tcp for job in self._jobs.values()) else 0,
            self._findings.wanted_activities(self._jobs),
        )
        # A device that no longer answers would look idle and healthy, so its counters are left out.
        stale = {source.device for source in observation.sources if source.stale}
        views = [self._view(job, now) for job in self._jobs.values()]
        views += (
            self._final_views.get(job_id) or self._view(job, now) for job_id, job in self._ended.items()
        )
        snapshot = Snapshot(
            observation.wall_time,
            self._devices.devices,
            self._devices.lost,
            ports,
            tuple(
                self._attribution.traffic(port)
                for port in self._devices.ports.values()
                if port.id.device not in stale
            ),
            self._devices.counters(stale),
            tuple(views),
            (*observation.sources, self.failures.status()),
            observation.unrecognised,
            observation.jobs_over_limit,
            observation.process,
            observation.simulated,
        )
        self.changes = self._detector.update(views)
        self._announce(now)
        return snapshot

    def _view(self, job: JobTracker, now: float) -> JobView:
        view = None
        with self.failures.isolate(job.reading.id):
            view = job.view(now)
        if view and not self.failures.is_failing(job.reading.id):
            return view
        state = replace(job.state, verdict=Verdict.UNKNOWN, unknown_reason="analysis_failed", causes=())
        return replace(view, state=state) if view else JobView(state)

    def _pause(self) -> float:
        jobs = self._jobs.values()
        if (
            self._unannounced
            or self._attribution.is_waiting
            or any(job.verdicts.is_close_to_verdict for job in jobs)
        ):
            return 0
        pauses = (UNJUDGED_PAUSE if job.may_yet_fall_back else JUDGED_PAUSE for job in jobs)
        return min(pauses, default=math.inf)

    def _judge(
        self, job: JobTracker, observation: Readings, ports: Sequence[PortState], has_ended: bool
    ) -> None:
        now, has_adapter, watched = observation.time, self._devices.has_had_adapter, observation.networks
        if not job.ports <= self._devices.ports.keys():
            job.ports = job.ports.intersection(self._devices.ports)
            job.undecided = {port: amount for port, amount in job.undecided.items() if port in job.ports}
        networks = job.profile.networks or {observation.own_network}
        obstacle = ""
        if not networks <= watched.keys():
            obstacle = "network_namespace" if observation.own_network in watched else "sockets_unreadable"
        is_read = not obstacle and any(watched[network] for network in networks)
        job.update(NodeView(now, ports, has_adapter, observation.own_network, is_read, obstacle), has_ended)

    def _follow_jobs(self, observation: Readings) -> None:
        """Each job is in one of the tables at all times, so that an exception loses none."""
        readings = {reading.id: reading for reading in reversed(observation.jobs)}
        for job_id in [job_id for job_id in self._jobs if job_id not in readings]:
            self._ended[job_id] = self._unannounced[job_id] = self._jobs.pop(job_id)
            self._have_jobs_changed = True
        for job_id, reading in reversed(readings.items()):
            is_new = job_id not in self._jobs
            job = self._jobs[job_id] = self._revive(reading, observation) if is_new else self._jobs[job_id]
            if is_new or job.reading is not reading:
                self._have_jobs_changed = True
                with self.failures.isolate(job_id):
                    job.see(reading, observation.time)
        if self._have_jobs_changed:
            self._attribution.follow(self._jobs.values())
            self._networks.follow(self._jobs.values())
            self._have_jobs_changed = False

    def _revive(self, reading: JobReading, observation: Readings) -> JobTracker:
        """A requeued job carries on its counters, which must not fall."""
        self._unannounced.pop(reading.id, None)
        self._final_views.pop(reading.id, None)
        return self._ended.pop(reading.id, None) or JobTracker(
            reading, observation.time, observation.wall_time
        )

    def _retire(self, now: float) -> None:
        while self._ended:
            job_id, job = next(iter(self._ended.items()))
            if len(self._ended) <= MOST_ENDED_JOBS and now - (job.ended_at or now) < LINGER_SECONDS:
                break
            del self._ended[job_id]
            self._final_views.pop(job_id, None)

    def _announce(self, now: float) -> None:
        self.finished = []
        for job_id, job in list(self._unannounced.items()):
            if now - (job.ended_at or 0) >= ANNOUNCE_SECONDS:
                del self._unannounced[job_id]
                self.finished.append(self._view(job, now))
                if job_id in self._ended:
                    self._final_views[job_id] = self.finished[-1]

    def _for_credit(self, job_id: str) -> JobTracker | None:
        self._final_views.pop(job_id, None)
        return self._jobs.get(job_id) or self._ended.get(job_id)
