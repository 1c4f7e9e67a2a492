"""Takes the readings of one sample, and gives a snapshot of the node. `Analyzer.update` lists the steps."""

import math
from collections.abc import Sequence

from ibexporter import config
from ibexporter.analysis.attribution import Attribution
from ibexporter.analysis.failures import JobFailures
from ibexporter.analysis.job.changes import ChangeDetector, JobChange
from ibexporter.analysis.job.explanation import NodeState
from ibexporter.analysis.job.table import JobTable
from ibexporter.analysis.job_findings import JobFindings
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.networks import Networks
from ibexporter.analysis.tcp.peers import Site
from ibexporter.model.readings import Readings, ReadRequests
from ibexporter.model.snapshot import JobView, PortState, Snapshot

# These are the longest times between two samples of a job. Longer ones would cost less CPU and delay verdicts,
# which matters most for a job that has yet to show its transport.
PAUSE_WITHOUT_VERDICT_SECONDS = 3
PAUSE_WITH_VERDICT_SECONDS = 5


class Analyzer:
    def __init__(self, peers: config.Peers) -> None:
        # Besides its snapshot, each update leaves these four for the caller.
        self.wants = ReadRequests()
        self.finished: list[JobView] = []
        self.changes: list[JobChange] = []
        self.failures = JobFailures()

        self._devices = DeviceTable()
        self._jobs = JobTable(self.failures)
        self._attribution = Attribution()
        self._networks = Networks(peers)
        self._findings = JobFindings(self._devices, self._attribution, self.failures)
        self._change_detector = ChangeDetector(self._jobs.figures_of)

    def reconfigure(self, peers: config.Peers) -> None:
        self._networks.site = Site(peers)

    def update(self, readings: Readings) -> Snapshot:
        now, devices, jobs = readings.time, self._devices, self._jobs

        # Find which jobs and devices there are.
        self._update_jobs(readings)
        devices.keep(readings.present, readings.excluded)

        # Find whose bytes the ports and the sockets have carried.
        port_use = self._attribution.update(readings, devices, jobs.accesses())
        jobs.add_port_use(port_use)
        sockets_read = self._networks.update(readings, devices)

        # Decide each job's verdict, causes and findings.
        ports = devices.port_states(now)
        jobs.decide(NodeState(now, ports, devices.has_had_adapter, readings.own_network, sockets_read))
        self._findings.update(now, jobs.running, ports, readings.activities)

        # Give the results.
        jobs.forget_old(now)
        self.wants = self._read_requests()
        snapshot = self._snapshot(readings, ports, jobs.views(now))
        self.changes = self._change_detector.update(snapshot.jobs)
        self.finished = jobs.take_finished(now)
        return snapshot

    def _update_jobs(self, readings: Readings) -> None:
        jobs = self._jobs
        jobs.update(readings)
        if jobs.has_changed:
            self._attribution.follow([job.reading for job in jobs.running.values()])
            self._networks.follow([job.sockets() for job in jobs.running.values()])
            # This comes last, so that the next sample tries again after an exception.
            jobs.has_changed = False

    def _read_requests(self) -> ReadRequests:
        running = self._jobs.running
        faults = (fault.code for job in running.values() for fault in job.state.request_faults)
        watches = self._findings.watches(running)
        # Following queue pairs takes a sample each second, which is no reason to read the sockets as often.
        can_sockets_wait = watches and all(job.is_off_tcp for job in running.values())
        return ReadRequests(
            watches=watches,
            outsiders=self._attribution.outsiders(),
            names=self._networks.lookups,
            tables=any(code.startswith("pkey") for code in faults),
            sweeps=self._attribution.sweeps(),
            pause=0 if watches else self._pause_seconds(),
            socket_pause=PAUSE_WITH_VERDICT_SECONDS if can_sockets_wait else 0,
            activities=self._findings.wanted_activities(running),
        )

    def _pause_seconds(self) -> float:
        jobs = self._jobs.running.values()
        if self._jobs.has_finishing or self._attribution.is_waiting:
            return 0
        if any(job.is_close_to_verdict for job in jobs):
            return 0
        if any(job.may_yet_fall_back for job in jobs):
            return PAUSE_WITHOUT_VERDICT_SECONDS
        return PAUSE_WITH_VERDICT_SECONDS if jobs else math.inf

    def _snapshot(
        self, readings: Readings, ports: tuple[PortState, ...], views: Sequence[JobView]
    ) -> Snapshot:
        devices = self._devices
        # A device that no longer answers would look idle and healthy, so its counters are left out.
        stale = {source.device for source in readings.sources if source.stale}
        return Snapshot(
            wall_time=readings.wall_time,
            devices=devices.devices,
            lost_devices=devices.lost,
            ports=ports,
            traffic=tuple(
                self._attribution.traffic(port)
                for port in devices.ports.values()
                if port.id.device not in stale
            ),
            counters=devices.counters(stale),
            jobs=tuple(views),
            sources=(*readings.sources, self.failures.status()),
            unrecognised=readings.unrecognised,
            jobs_over_limit=readings.jobs_over_limit,
            process=readings.process,
            simulated=readings.simulated,
        )
