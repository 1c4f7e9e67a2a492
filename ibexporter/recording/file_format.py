"""Writes and reads a recording: gzip over lines of JSON, which are a header, the samples and their count."""

import gzip
import zlib
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from ibexporter import __version__
from ibexporter.config import Peers
from ibexporter.errors import UsageError
from ibexporter.model.readings import Readings
from ibexporter.model.records import Record
from ibexporter.recording.codec import ValueDecoder, ValueEncoder

FORMAT = "ibexporter-recording"
# Raise this when an older release would misread a new file. Every earlier version must still be read.
VERSION = 1
# These apply after decompression, and bound the time and memory that a stranger's file can take.
MOST_FILE_BYTES = 256 << 20
MOST_LINE_BYTES = 32 << 20


class Header(Record, frozen=True):
    node: str
    peers: Peers = Peers()  # This is all of the configuration that the analysis needs.
    kernel: str = ""
    is_anonymous: bool = False
    own_jobs_only: bool = False


class RecordingWriter:
    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._gzip = gzip.GzipFile(filename="", mode="wb", fileobj=file, mtime=0)
        self._encoder = ValueEncoder(lambda number, value: self._write({"shared": number, "value": value}))
        self._written_bytes = 0
        self.samples = 0
        encoded = self._encoder.encode(header, Header)
        self._write({"format": FORMAT, "version": VERSION, "release": __version__, "header": encoded})

    @property
    def is_full(self) -> bool:
        """It stops at half of what can be read, since a pseudonym may be longer than its name."""
        return self._written_bytes > MOST_FILE_BYTES // 2

    def add(self, readings: Readings) -> None:
        self._write({"sample": self._encoder.encode(readings, Readings)})
        self.samples += 1

    def finish(self) -> None:
        self._write({"samples": self.samples})
        self._gzip.close()

    def _write(self, entry: dict[str, object]) -> None:
        line = msgspec.json.encode(entry) + b"\n"
        if len(line) > MOST_LINE_BYTES:
            raise UsageError(f"one sample of this node takes over {MOST_LINE_BYTES >> 20} MiB")
        self._written_bytes += self._gzip.write(line)


class RecordingReader:
    """Raises UsageError for anything but a whole recording. A cut shows only once `samples` reaches it."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._gzip = gzip.GzipFile(mode="rb", fileobj=file)
        self._name = name
        self._decoder = ValueDecoder()
        self._line_number = 0
        self._read_bytes = 0
        first = self._next_entry()
        if not first or first.get("format") != FORMAT or type(first.get("version")) is not int:
            raise self._foreign()
        if first["version"] > VERSION:
            raise UsageError(
                f"{name} has format version {first['version']}, and this release reads up to {VERSION}. "
                "Upgrade ibexporter"
            )
        self.header: Header = self._decode(first.get("header"), Header)

    def samples(self) -> Iterator[Readings]:
        count = 0
        while (entry := self._next_entry()) is not None:
            if "sample" in entry:
                count += 1
                yield self._decode(entry["sample"], Readings)
            elif "shared" in entry:
                self._decoder.define(self._decode(entry["shared"], int), entry.get("value"))
            elif "samples" in entry:
                # Reading on to the end also has gzip verify its checksum.
                if entry["samples"] != count or self._next_entry() is not None:
                    raise self._damaged("the count of samples is wrong")
                return
            else:
                raise self._damaged("it is of no known kind")
        raise self._cut()

    def _decode(self, value: object, kind: type) -> Any:
        try:
            return self._decoder.decode(value, kind)
        except ValueError as error:
            raise self._damaged(str(error)[:200]) from None

    def _next_entry(self) -> dict[str, Any] | None:
        self._line_number += 1
        try:
            line = self._gzip.readline(MOST_LINE_BYTES + 1)
        except EOFError:
            raise self._cut() from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._damaged(str(error)) from None
        self._read_bytes += len(line)
        if len(line) > MOST_LINE_BYTES or self._read_bytes > MOST_FILE_BYTES:
            raise UsageError(
                f"{self._name} is too large: unpacked, a recording has at most {MOST_FILE_BYTES >> 20} MiB, "
                f"and {MOST_LINE_BYTES >> 20} MiB in a line"
            )
        try:
            return msgspec.json.decode(line, type=dict[str, Any]) if line else None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._damaged(str(error)) from None

    def _foreign(self) -> UsageError:
        return UsageError(f"{self._name} is not a recording made by `ibexporter record`")

    def _cut(self) -> UsageError:
        return UsageError(f"{self._name} is cut short: copy it again, or record again")

    def _damaged(self, reason: str) -> UsageError:
        if self._line_number == 1:
            return self._foreign()
        return UsageError(f"{self._name} is damaged at line {self._line_number}: {reason}")
