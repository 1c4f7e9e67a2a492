"""Wires the pipeline to the listeners, and runs until told to stop."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from ibexporter import __version__, listeners
from ibexporter.config import Config
from ibexporter.errors import UsageError
from ibexporter.metrics.store import FRESH_SECONDS, Store
from ibexporter.model.records import RX, TX
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.loop import SamplingLoop
from ibexporter.serve.http import UNHEALTHY_SECONDS, HttpServer
from ibexporter.serve.local import LocalServer
from ibexporter.serve.security import Security
from ibexporter.views.node.recent_rates import RecentRates

log = logging.getLogger(__name__)

# systemd's watchdog is told this often that all is well, which is three times within the unit's WatchdogSec.
WATCHDOG_SECONDS = 30
# The web configuration is looked at this often, so that a changed password or certificate soon takes effect.
SECURITY_SECONDS = 5
# A request that finds the snapshot old waits this long at most for a new one, which is far below a scrape's timeout.
SAMPLE_TIMEOUT_SECONDS = 1
# This is ample for a node's counters, and the hard limit may be unlimited.
MOST_DESCRIPTORS = 65536
# A sample makes thousands of objects and next to no cycles, so Python's usual 700 would search them in vain.
GARBAGE_THRESHOLD_OBJECTS = 20_000


def run(daemons: Sequence["Daemon"], load_config: Callable[[], Config]) -> None:
    """Serves until SIGTERM or SIGINT, and reloads on SIGHUP. Only the demo has more than one daemon."""
    # Each counter keeps a descriptor open.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_DESCRIPTORS)), hard))
    gc.freeze()  # Imported modules need never be searched for garbage.
    gc.set_threshold(GARBAGE_THRESHOLD_OBJECTS)

    def reload() -> None:
        try:
            config = load_config()
            log.info("reloaded the configuration")
        except UsageError as error:
            log.error("keeping the earlier configuration: %s", error)
            config = None
        for daemon in daemons:
            daemon.reconfigure(config)

    async def serve_all() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
        await asyncio.gather(*(daemon.serve(stopping) for daemon in daemons))

    asyncio.run(serve_all())


class Daemon:
    def __init__(
        self,
        pipeline: Pipeline,
        config: Config,
        security: Security | None,
        tcp: Sequence[socket.socket],
        unix: socket.socket | None,
    ) -> None:
        self._pipeline = pipeline
        self._store = Store(config.jobs.labels)
        self._sampling = SamplingLoop(pipeline, config, self._publish, self._store.needed_at)
        self._sampled = asyncio.Event()
        self._on_next_sample: Callable[[], object] | None = None
        self._has_refused_config = False
        self._security = security
        self._tcp, self._unix = tcp, unix
        self._recent_rates = RecentRates()
        self._last_plotted: Snapshot | None = None
        self._devices: list[str] | None = None

    def recall(self, snapshots: Iterable[Snapshot]) -> None:
        """Fills the page's plots with snapshots from before the daemon was started."""
        for snapshot in snapshots:
            self._plot(snapshot, pause_seconds=1)

    def _plot(self, snapshot: Snapshot, pause_seconds: float) -> None:
        self._recent_rates.add(snapshot, pause_seconds)
        self._last_plotted = snapshot

    def reconfigure(self, config: Config | None) -> None:
        """None stands for a configuration that was refused."""
        self._has_refused_config = not config
        if config:
            self._store.show_labels(config.jobs.labels)
            self._sampling.reconfigure(config)

    async def serve(self, stopping: asyncio.Event) -> None:
        tcp, unix, sampled = self._tcp, self._unix, self._next_sample()
        self._sampling.start()
        # Until there is something to serve, clients wait in the listeners' queues.
        starting = [asyncio.create_task(event.wait()) for event in (sampled, stopping)]
        await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
        http = HttpServer(self._store, self._sample_if_old, self._recent_rates, self._security)
        http.start(tcp)
        socket_path = unix.getsockname() if unix else ""
        local = await LocalServer(self._store, self._sample_if_old).start(unix) if unix else None
        scheme = "https" if self._security and self._security.context else "http"
        for listener in tcp:
            log.info(
                "ibexporter %s is serving %s://%s/metrics", __version__, scheme, listeners.describe(listener)
            )
        _notify_systemd("READY=1")

        timers = asyncio.create_task(self._run_timers(http))
        await stopping.wait()
        _notify_systemd("STOPPING=1")
        timers.cancel()
        if local:
            local.close()
            with contextlib.suppress(OSError):
                os.unlink(socket_path)
        await http.stop()
        self._sampling.stop()
        log.info("stopped")

    def _next_sample(self) -> asyncio.Event:
        """The event loop is woken only for samples that somebody waits for."""
        self._sampled.clear()
        self._on_next_sample = partial(asyncio.get_running_loop().call_soon_threadsafe, self._sampled.set)
        return self._sampled

    async def _sample_if_old(self) -> None:
        if self._store.age <= FRESH_SECONDS:
            return
        sampled = self._next_sample()
        if self._store.age > FRESH_SECONDS:  # A sample may have come since the first look.
            self._sampling.sample_now()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SAMPLE_TIMEOUT_SECONDS):
                    await sampled.wait()

    async def _run_timers(self, http: HttpServer) -> None:
        while True:
            await asyncio.sleep(SECURITY_SECONDS if self._security else WATCHDOG_SECONDS)
            if self._store.age < UNHEALTHY_SECONDS:
                _notify_systemd("WATCHDOG=1")
            with contextlib.suppress(RuntimeError):  # No thread can start at the limit on threads.
                changed = await asyncio.to_thread(self._security.refresh) if self._security else False
                if changed:
                    http.drop_connections()

    def _publish(self, snapshot: Snapshot) -> None:
        if snapshot is not self._last_plotted:  # A replay gives its last snapshot again and again.
            self._plot(snapshot, self._pipeline.pace.seconds)
        self._store.publish(
            replace(snapshot, has_refused_config=True) if self._has_refused_config else snapshot
        )
        self._log_events(snapshot)
        if wake := self._on_next_sample:
            self._on_next_sample = None
            wake()

    def _log_events(self, snapshot: Snapshot) -> None:
        devices = [device.name for device in snapshot.devices]
        if devices != self._devices:
            self._devices = devices
            if devices:
                log.info("%s devices: %s", "simulated" if snapshot.simulated else "RDMA", ", ".join(devices))
            else:
                log.info("found no RDMA adapter")
        for job in self._pipeline.finished:
            log.info("job ended %s", json.dumps(_summary(job, self._store.job_labels)))


def _summary(job: JobView, shown_labels: Sequence[str]) -> dict[str, object]:
    state = job.state
    totals = {
        "rdma": [row.bytes for row in job.rdma],
        "tcp_job": [row.bytes for row in job.tcp if row.peer == "job"],
        "tcp_external": [row.bytes for row in job.tcp if row.peer == "external"],
    }
    return {
        "job_id": state.id,
        "scheduler": state.scheduler,
        **state.private_labels(shown_labels),
        "verdict": job.life.verdict,
        "causes": [cause.code for cause in job.life.causes],
        "findings": [finding.code for finding, _ in job.past_findings],
        "seconds": round(job.seconds),
        "seconds_by_verdict": {verdict: round(seconds) for verdict, seconds in job.life.seconds.items()},
        "steps": [{"name": step.name, "verdict": step.verdict} for step in job.life.steps],
        "partial": state.is_partial,
        **{
            f"{kind}_{word}_bytes": sum(amount[direction] for amount in amounts)
            for kind, amounts in totals.items()
            for direction, word in ((TX, "transmitted"), (RX, "received"))
        },
    }


def _notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as s,
        ):
            s.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)
