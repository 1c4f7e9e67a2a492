"""A simulated node whose adapters are read from a made-up sysfs, and which keeps all that it has raised."""

import contextlib
import io
import json
import os
import resource
from itertools import count
from unittest import mock

from msgspec.structs import replace

from ibexporter.cli import asking
from ibexporter.cli.main import main
from ibexporter.demo.flows import Flow
from ibexporter.demo.simulation import Simulation
from ibexporter.metrics.exposition import TEXT, Encoder
from ibexporter.model import counters
from ibexporter.model.readings import SourceStatus
from ibexporter.views.node.answers import answer
from tests.gallery.alerts import Scrapes
from tests.support.node import Node
from tests.support.tree import Tree

# The first minute after a change is sampled as the daemon would sample it.
FIRST_STEPS_SECONDS = (1, 1, 3, *[5] * 11)
# Then samples are a minute apart for a while, and then as far apart as this.
SINGLE_MINUTES, LONGEST_STEP_MINUTES = 3, 10


class Machine(Simulation):
    def __init__(self, directory):
        super().__init__()
        self.tree = Tree(directory)
        self.scrapes = Scrapes()
        # Each with the minute in which it was first seen, and its evidence.
        self.findings, self.complaints = {}, {}
        self.verdicts = {}  # the set of each job
        self.senders = set()  # the jobs that really use RDMA
        self._encoder = Encoder(TEXT, ())
        self._counters = {}  # of each adapter
        self._swept = {}
        self._job_ids = map(str, count(1))

    def adapter(self, name):
        return next(adapter for adapter in self.adapters if adapter.device.name == name)

    def rescan(self):
        """Call this when the tree has changed. The real sampler says what is there now."""
        with contextlib.closing(Node(self.tree)) as reader:
            seen = reader.sample()
        ports = {port.device.name: port for port in seen.ports}
        for adapter in self.adapters:
            if adapter.device.name not in ports:
                self.unplug(adapter)
        known = {adapter.device.name for adapter in self.adapters}
        files = {owner.id: owner.values for owner in seen.counters}
        for name, port in ports.items():
            if name not in known:
                adapter = self.plug_in(port.device, port.info, port.link)
                adapter.query_seconds, adapter.are_numbers_live = 0, bool(port.device.numbers_packets)
                self._counters[adapter] = dict.fromkeys(files[port.id], 0)
            adapter = self.adapter(name)
            adapter.device, adapter.info, adapter.link = port.device, port.info, port.link

    def count(self, device, **errors):
        values = self._counters[self.adapter(device)]
        for counter in values:
            values[counter] += errors.pop(counter.name, 0)
        assert not errors, f"{device} has no such counter"

    def next_job_id(self):
        return next(self._job_ids)

    def flow(self, device, owner, *rates, **options):
        return self.start_flow(Flow(owner, *rates, **options), self.adapters.index(self.adapter(device)))

    def wait(self, minutes):
        for seconds in FIRST_STEPS_SECONDS:
            self.tick(seconds)
        self._scrape(1)
        passed = 1
        while passed < minutes:
            step = 1 if passed < SINGLE_MINUTES else min(LONGEST_STEP_MINUTES, minutes - passed)
            self.tick(60 * step)
            self._scrape(step)
            passed += step

    def wait_until(self, minute):
        assert minute > self.scrapes.minutes
        self.wait(minute - self.scrapes.minutes)

    def _scrape(self, minutes):
        self.scrapes.add(self._encoder.encode(self.snapshot, compress=False).decode(), minutes)

    def tick(self, seconds=1):
        for adapter in self.adapters:
            adapter.carrier.slice_seconds = seconds
        snapshot = super().tick(seconds)
        for job in snapshot.jobs:
            self.verdicts.setdefault(job.state.id, set()).add(job.state.verdict.value)
            for finding in (*job.findings, *job.state.request_faults):
                self.findings.setdefault(finding.code, (self.scrapes.minutes, finding.evidence))
        return snapshot

    def observe(self, seconds):
        devices = [SourceStatus("device", adapter.device.name) for adapter in self.adapters]
        return replace(super().observe(seconds), sources=devices)

    def slow_counters(self, adapter):
        """As from the sampler, this is a new mapping only when a value has changed."""
        values, total = dict(self._counters[adapter]), adapter.carrier.total
        for counter in values:
            if counter.quantity in counters.PACKETS:
                values[counter] = int(total.packets[counters.PACKETS.index(counter.quantity)])
        if adapter.info.is_infiniband and values.pop(counters.TRANSMIT_WAIT, None) is not None:
            values[counters.WIDE_TRANSMIT_WAIT] = int(total.waits)
        if values != self._swept.get(adapter):
            self._swept[adapter] = values
        return self._swept[adapter]

    def doctor(self):
        """The real command, from a plain shell that may lock memory. This node's snapshot is its daemon's answer."""
        self._write_counters()
        with (
            mock.patch.object(asking, "ask_daemon", lambda question, _: answer(question, self.snapshot, 0)),
            mock.patch.object(resource, "getrlimit", _with_unlimited_memlock),
            mock.patch.dict(os.environ, {"PATH": ""}, clear=True),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            main(["doctor", "--json", f"--path.sysfs={self.tree.sys}", f"--path.procfs={self.tree.proc}"])
        for check in json.loads(output.getvalue())["checks"]:
            if check["status"] != "ok":
                self.complaints.setdefault(check["message"], self.scrapes.minutes)

    def _write_counters(self):
        for adapter in self.adapters:
            folder = self.tree.sys / f"class/infiniband/{adapter.device.name}/ports/1/counters"
            total = adapter.carrier.total
            values = {counter.name: value for counter, value in self._counters[adapter].items()}
            values["port_xmit_data"], values["port_rcv_data"] = (int(amount / 4) for amount in total.bytes)
            values["port_xmit_wait"] = min(int(total.waits), counters.TRANSMIT_WAIT.ceiling)
            for name, value in values.items():
                if value and (folder / name).exists():
                    (folder / name).write_text(f"{value}\n")


def _with_unlimited_memlock(which, real=resource.getrlimit):
    return (resource.RLIM_INFINITY,) * 2 if which == resource.RLIMIT_MEMLOCK else real(which)
