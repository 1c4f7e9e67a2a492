"""A recording gives back what was read, and any other file gets a clear error."""

import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibexporter.errors import UsageError
from ibexporter.metrics.exposition import TEXT, Encoder
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.readings import Readings
from ibexporter.model.workload import Hints, JobReading, Process, Runtime
from ibexporter.recording import file_format
from ibexporter.recording.file_format import Header, RecordingWriter
from ibexporter.views.node import job_report
from tests.support.random_nodes import crowded_node
from tests.support.recording import Recording, play, reader, record_demo, text_of

KEPT = Path(__file__).parent / "files"


@pytest.fixture(scope="module")
def small():
    return record_demo(4)[0]


def entries(data):
    return [json.loads(line) for line in text_of(data).splitlines()]


def packed(lines):
    return gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode(), compresslevel=1)


def written(samples):
    file = io.BytesIO()
    writer = RecordingWriter(file, Header("n1"))
    for readings in samples:
        writer.add(readings)
    writer.finish()
    return file.getvalue()


def places(value, path=()):
    """The path of every value inside a JSON value."""
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*path, key)
        yield from places(item, (*path, key))


def test_a_replay_gives_the_same_jobs_and_the_same_scrape():
    data, live = record_demo(40)
    replayed = play(data).snapshot
    assert replayed.jobs == live.jobs != ()
    assert Encoder(TEXT, ()).encode(replayed, False) == Encoder(TEXT, ()).encode(live, False)


@pytest.mark.parametrize("seed", range(4))
def test_a_crowded_port_is_split_in_the_same_way(seed):
    node, _ = crowded_node(seed)
    recording = Recording(node)
    node.run(20)
    replayed = play(recording.finish()).snapshot
    assert (replayed.jobs, replayed.traffic) == (node.snapshot.jobs, node.snapshot.traffic)


NUMBERS = st.integers(0, 2**64 - 1)
ADDRESSES = st.binary(min_size=4, max_size=4) | st.binary(min_size=16, max_size=16)
SOCKETS = st.builds(Socket, *[NUMBERS] * 4, st.booleans(), ADDRESSES, NUMBERS, ADDRESSES, *[NUMBERS] * 4)
RUNTIMES = st.builds(Runtime, st.dictionaries(st.text(), st.text(), max_size=2), st.tuples(st.text()))
JOBS = st.builds(
    JobReading,
    st.text(),
    st.text(),
    hints=st.builds(Hints, name=st.text()),
    processes=st.tuples(st.builds(Process, NUMBERS, runtime=st.none() | RUNTIMES)),
    steps=st.dictionaries(NUMBERS, st.text(), max_size=2),
)
NETWORKS = st.builds(
    NetworkReading,
    st.just(0),
    st.just({}),
    st.lists(SOCKETS, max_size=2),
    st.frozensets(NUMBERS),
    st.just([]),
)


@settings(max_examples=20)
@given(
    st.floats(0, 1e10),
    st.lists(JOBS, max_size=2),
    st.none() | NETWORKS,
    st.dictionaries(ADDRESSES, st.text()),
)
def test_any_readings_come_back_equal(time, jobs, network, names):
    readings = Readings(time, time, [], jobs=jobs, networks={1: network}, names=names, sources=[])
    first, second = reader(written([readings, readings])).samples()
    assert first == second == readings
    assert all(one is other for one, other in zip(first.jobs, second.jobs, strict=True))


@settings(max_examples=20)
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(small, data):
    length = data.draw(st.integers(2, len(small) - 1) | st.integers(len(small) - 9, len(small) - 1))
    with pytest.raises(UsageError, match="FILE is cut short"):
        list(reader(small[:length]).samples())


VALUES = st.sampled_from(
    [None, True, -1, 0, 3, 2**70, 1e300, 0.5, "", "inf", "-inf", "x", [], [0], [[]], {}, {"0": 0}]
)


@settings(max_examples=40)
@given(st.randoms(use_true_random=False), VALUES)
def test_any_value_in_any_place_is_replayed_or_refused(small, chance, value):
    lines = entries(small)
    *path, last = chance.choice(list(places(lines)))
    holder = lines
    for key in path:
        holder = holder[key]
    holder[last] = value
    try:
        reports = play(packed(lines)).reports
    except UsageError:
        return
    assert reports
    job_report.show(next(iter(reports.values())), io.StringIO(), as_json=True)


@given(st.binary(), st.booleans())
def test_other_files_are_refused(data, is_packed):
    with pytest.raises(UsageError, match=r"is not a recording|is cut short"):
        play(gzip.compress(data) if is_packed else data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [lines[0] | {"version": 2}], "format version 2, and this release reads up to 1"),
        (lambda lines: [{"version": 1}], "is not a recording"),
        (lambda lines: lines[:-1], "is cut short"),
        (lambda lines: lines[:-2] + lines[-1:], "the count of samples is wrong"),
        (lambda lines: lines + lines, "the count of samples is wrong"),
        (lambda lines: lines[:1] + lines[2:], "shared value 0 is missing"),
        (lambda lines: [lines[0], {"sample": {"time": "x"}}], "line 2: time: expected float, got str"),
        (lambda lines: [*lines[:-1], {"sample": {"time": 0, "wall_time": 0}}], "sample 5 is out of order"),
    ],
)
def test_the_error_says_what_is_wrong(small, change, message):
    with pytest.raises(UsageError, match=message):
        play(packed(change(entries(small))))


@pytest.mark.parametrize("limit", ["MOST_FILE_BYTES", "MOST_LINE_BYTES"])
def test_a_small_file_that_unpacks_to_too_much_is_refused(small, monkeypatch, limit):
    monkeypatch.setattr(file_format, limit, 100_000)
    sizes = [1000] * 200 if limit == "MOST_FILE_BYTES" else [200_000]
    data = packed([entries(small)[0], *({"shared": 0, "value": "x" * size} for size in sizes)])
    assert len(data) < 10_000
    with pytest.raises(UsageError, match="is too large"):
        play(data)


def test_a_field_may_be_added_or_left_out(small):
    sample = {"time": 1, "wall_time": 2, "of_a_later_release": [1]}
    assert list(reader(packed([entries(small)[0], {"sample": sample}, {"samples": 1}])).samples()) == [
        Readings(1, 2)
    ]


# Never make these files again. They stand for what users have already sent.
@pytest.mark.parametrize(
    ("name", "job_id", "verdict", "causes"),
    [
        ("version-1-simulated.rec", "100", "rdma", []),
        ("version-1-simulated.rec", "101", "tcp_fallback", ["nccl_ib_disabled"]),
        ("version-1-lab.rec", "1", "tcp_fallback", ["openmpi_forced_tcp", "low_memlock"]),
    ],
)
def test_a_kept_recording_still_gives_its_verdict(name, job_id, verdict, causes):
    life = play((KEPT / name).read_bytes()).reports[job_id].job.life
    assert (life.verdict, [cause.code for cause in life.causes]) == (verdict, causes)


def test_the_kept_lab_recording_gives_the_bytes_that_the_live_daemon_counted():
    job = play((KEPT / "version-1-lab.rec").read_bytes()).reports["1"].job
    assert sum(sum(row.bytes) for row in job.tcp if row.peer == "job") == 816_663_604


@pytest.mark.parametrize("path", sorted(KEPT.glob("*.rec")), ids=lambda path: path.name)
def test_no_stored_field_has_lost_its_name(path):
    """A renamed field would silently take its default. `msgspec.field(name=...)` keeps its stored name."""

    def names(data):
        lines = entries(data)[1:]
        return {
            place[-1] for place in places(lines) if isinstance(place[-1], str) and place[-1].isidentifier()
        }

    kept = path.read_bytes()
    assert names(kept) <= names(written(reader(kept).samples()))
