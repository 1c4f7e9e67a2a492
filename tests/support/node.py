"""The whole pipeline over a made-up tree, in this process and on a clock that the test turns."""

import msgspec

from ibexporter.cli.main import COLLECTORS
from ibexporter.config import Config
from ibexporter.kernel.mounts import Root
from ibexporter.metrics.exposition import OPENMETRICS, TEXT, Encoder
from ibexporter.pipeline import Pipeline
from ibexporter.sampler import node
from tests.support.scrape import Metrics


class Node:
    def __init__(self, tree, **config):
        self.tree = tree
        self.config = config
        self.now = 1000.0
        self.patience = 60  # a slow machine must not turn into a missed read
        self.sampler = None
        self.umad_socket = ""

    def sample(self, seconds=1):
        if not self.sampler:
            config = msgspec.convert(self.config, Config)
            setup = node.Setup(
                Root(self.tree.sys),
                Root(self.tree.proc),
                COLLECTORS,
                config,
                "",
                self.umad_socket,
                clock=lambda: self.now,
            )
            self.sampler = node.NodeSampler(setup)
            self.pipeline = Pipeline(self.sampler, config)
            self._encoders = {form: Encoder(form, config.jobs.labels) for form in (TEXT, OPENMETRICS)}
        self.now += seconds
        self.sampler.read_timeout_seconds = self.patience
        self.snapshot = self.pipeline.sample(self.now)
        return self.snapshot

    def pass_second(self):
        """As the daemon spends one between samples. Returns whether there was news, and so a sample."""
        if has_news := self.sampler.has_news(self.now + 1):
            self.sample()
        else:
            self.now += 1
            self.sampler.glance(is_checked=True)
        return has_news

    @property
    def pause(self):
        return self.sampler.pace(self.now, self.pipeline.analyzer.wants).seconds

    def tick(self, seconds=1, times=1):
        for _ in range(times):
            self.sample(seconds)
        return Metrics(self.encode(OPENMETRICS).decode())

    def encode(self, form=TEXT, compress=False):
        return self._encoders[form].encode(self.snapshot, compress)

    def close(self):
        if self.sampler:
            self.sampler.close()
