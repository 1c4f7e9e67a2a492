"""Encodes snapshots, redoing only what has changed since the last one.

prometheus-client writes each family's headers and series names, escaping included. That text is kept as a
template, so a new sample only has its numbers filled in. What has not changed stays compressed.
"""

import struct
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from prometheus_client import exposition as text_format
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.openmetrics import exposition as open_format

from ibexporter.metrics import rows
from ibexporter.metrics.families import Family
from ibexporter.model.snapshot import Snapshot

# This header says deflate, with no file name, time or operating system (RFC 1952).
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


@dataclass(frozen=True, eq=False)
class Format:
    content_type: str
    generate: Callable[[Any], bytes]
    ending: bytes


TEXT = Format("text/plain; version=0.0.4; charset=utf-8", text_format.generate_latest, b"")
OPENMETRICS = Format(open_format.CONTENT_TYPE_LATEST, open_format.generate_latest, b"# EOF\n")


def choose_format(accept: str) -> Format:
    return OPENMETRICS if "openmetrics" in text_format.choose_encoder(accept)[1] else TEXT


@dataclass
class _OneFamily:
    """Stands in for a registry, which is what prometheus-client's writers take."""

    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]


class _FamilyText:
    """One family's text, and the template that it is filled in from while its labels stay the same."""

    def __init__(self, family: Family, form: Format) -> None:
        self._family = family
        self._form = form
        self._lines: dict[tuple[str, ...], str] = {}
        self._labels: tuple[tuple[str, ...], ...] = ()
        self._template = ""
        self.columns: rows.Columns | None = None
        self.text = b""
        self.has_changed = False

    def render(self, columns: rows.Columns) -> None:
        if columns != self.columns:
            if columns.labels != self._labels:
                self._make_template(columns.labels)
            self.has_changed = self.columns is not None
            self.text = (self._template % columns.values).encode()
        self.columns = columns

    def _make_template(self, labels: tuple[tuple[str, ...], ...]) -> None:
        family = self._family
        new = [values for values in labels if values not in self._lines]
        metric = (CounterMetricFamily if family.is_counter else GaugeMetricFamily)(family.name, family.help)
        for values in new:
            # To Prometheus an empty label is no label.
            metric.add_sample(family.name, {k: v for k, v in zip(family.labels, values, strict=True) if v}, 0)
        text = self._form.generate(_OneFamily(metric)).removesuffix(self._form.ending).decode()
        help_line, type_line, *lines, _ = text.replace("%", "%%").split("\n")
        known = self._lines | {
            values: f"{line.rpartition(' ')[0]} %r\n" for values, line in zip(new, lines, strict=True)
        }
        self._labels, self._lines = labels, {values: known[values] for values in labels}
        self._template = "".join((f"{help_line}\n{type_line}\n", *self._lines.values()))


class _Chunk:
    """A piece of the scrape, which is compressed again only when its text has changed."""

    def __init__(self) -> None:
        self.text = b""
        self._deflated: bytes | None = None

    def set(self, text: bytes) -> None:
        if text != self.text:
            self.text, self._deflated = text, None

    def deflated(self) -> bytes:
        if self._deflated is None:
            self._deflated = _deflate(self.text, zlib.Z_SYNC_FLUSH) if self.text else b""
        return self._deflated


class _Section:
    """The families that one view makes of some parts of the snapshot."""

    def __init__(
        self, view: Callable[..., rows.Series], parts: Callable[[Snapshot], tuple[object, ...]], form: Format
    ) -> None:
        self._view = view
        self._parts_of = parts
        self._form = form
        self._parts: object = None
        self._families: dict[Family, _FamilyText] = {}
        # The families that have never changed are kept apart, so that they are compressed only once.
        self.chunks = (_Chunk(), _Chunk())

    def update(self, snapshot: Snapshot) -> None:
        parts = self._parts_of(snapshot)
        if parts != self._parts:
            earlier, self._families = self._families, {}
            constant: list[bytes] = []
            changing: list[bytes] = []
            for family, columns in self._view(*parts).items():
                known = self._families[family] = earlier.get(family) or _FamilyText(family, self._form)
                if columns is not known.columns:
                    known.render(columns)
                if known.has_changed:
                    changing.append(known.text)
                else:
                    constant.append(known.text)
            for chunk, pieces in zip(self.chunks, (constant, changing), strict=True):
                chunk.set(b"".join(pieces))
        self._parts = parts


def _deflate(data: bytes, flush: int) -> bytes:
    """Returns raw deflate blocks. Flushed to a byte boundary, they can follow one another in one gzip stream."""
    # Series repeat their neighbours, so a small window does as well, and is much quicker to set up.
    compressor = zlib.compressobj(level=1, wbits=-12, memLevel=5)
    return compressor.compress(data) + compressor.flush(flush)


class Encoder:
    """Turns one snapshot after another into the body of a scrape, in one format."""

    def __init__(self, form: Format, job_labels: Collection[str]) -> None:
        self._ending = form.ending
        self._last_block = _deflate(form.ending, zlib.Z_FINISH)
        self._sections = [
            _Section(rows.inventory, lambda s: (s.devices, s.lost_devices, s.ports, s.simulated), form),
            _Section(rows.SlowCounters(), lambda s: (s.counters,), form),
            _Section(rows.traffic, lambda s: (s.traffic,), form),
            _Section(rows.job_states, lambda s: ([job.state for job in s.jobs], job_labels), form),
            _Section(rows.job_traffic, lambda s: (s.jobs,), form),
            _Section(rows.exporter, lambda s: (s,), form),
        ]

    def encode(self, snapshot: Snapshot, compress: bool) -> bytes:
        for section in self._sections:
            section.update(snapshot)
        chunks = [chunk for section in self._sections for chunk in section.chunks]
        text = b"".join([*(chunk.text for chunk in chunks), self._ending])
        if not compress:
            return text
        trailer = struct.pack("<II", zlib.crc32(text), len(text) & 0xFFFFFFFF)
        return b"".join([GZIP_HEADER, *(chunk.deflated() for chunk in chunks), self._last_block, trailer])
