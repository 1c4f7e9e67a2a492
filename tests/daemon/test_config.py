import pytest

from ibexporter import yaml_file
from ibexporter.config import Config, Exempt, Jobs, Sampling
from ibexporter.errors import UsageError
from tests.support.building import PROJECT

CLEAN = "sampling:\n  traffic_seconds: 0.5\njobs:\n  labels: [user]\nexempt:\n  jobs: ['007']\n  everything: true\n"
EXPECTED = Config(sampling=Sampling(0.5), jobs=Jobs(("user",)), exempt=Exempt(jobs=("007",), everything=True))


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "config.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return yaml_file.load(str(tmp_path / "config.yml"), Config)

    return from_text


def test_the_example_holds_the_defaults():
    assert yaml_file.load(str(PROJECT / "deploy/config.yml"), Config) == Config()


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "devices:\npeers: ~\n"])
def test_an_empty_file_or_section_means_the_defaults(load, text):
    assert load(text) == Config()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("[user]", "user")
        .replace("['007']", "007")
        .replace("true", "Yes")
        .replace("0.5", '".5"'),
    ],
    ids=["clean", "windows", "utf-16", "document marks", "loosely typed"],
)
def test_a_file_as_people_save_it(load, text):
    assert load(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sampeling: {}", "unknown key 'sampeling'; did you mean 'sampling'?"),
        (
            "sampling: {traffic_seconds: 100ms}",
            "sampling.traffic_seconds: expected a plain number, got '100ms'",
        ),
        ("sampling: {traffic_seconds: 0.01}", "sampling.traffic_seconds: Expected `float` >= 0.1"),
        ("sampling: {traffic_seconds: nan}", "sampling.traffic_seconds"),
        ("sampling: [1]", "sampling: Expected `object`"),
        ("jobs: {labels: [owner]}", "jobs.labels[0]: Invalid enum value 'owner'"),
        ("exempt:\n  users: a, b", "exempt.users: write several values as a list"),
        ("jobs: {cgroup_patterns: ['job_\\d+']}", "needs a group (?P<id>...)"),
        ("devices: {exclude: 'mlx5_['}", "is not a regular expression"),
        ("peers: {subnets: [10.0.0.0/33]}", "10.0.0.0/33"),
        ("peers: {name_templates: [n-ib]}", "needs {node} once"),
        ("jobs: {}\njobs: {}", "line 2: the key 'jobs' is given twice"),
        ("jobs:\n\tlabels: []", "indent with spaces"),
        ("jobs: {}\n---\npeers: {}", "holds 2 YAML documents"),
        ("# a\xa0b\nexempt: {users: [a,\xa0b]}", "line 2: a non-breaking space"),
        ("just words", "Expected `object`"),
        ("# caf\xe9".encode("latin-1"), "save the file as UTF-8"),
        ("[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_is_named_in_one_line(load, text, cause):
    with pytest.raises(UsageError) as error:
        load(text)
    assert cause in str(error.value)
    assert "\n" not in str(error.value)
