"""The manual keeps up with the code."""

import re

import msgspec

from docs import generate
from ibexporter.cli.main import build_parser
from ibexporter.config import Config
from ibexporter.metrics import families
from tests.support.building import PROJECT

PAGES = [
    *(PROJECT / f"{name}.md" for name in ("README", "CONTRIBUTING", "SECURITY")),
    *PROJECT.glob("docs/*.md"),
]


def read(name):
    return (PROJECT / name).read_text()


def test_generated_pages_are_current():
    assert {path: path.read_text() for path in generate.files()} == generate.files(), "run `make generate`"


def test_every_alert_has_a_runbook():
    alerts = re.findall(r"- alert: (\w+)", read("deploy/prometheus/alerts.yml"))
    assert alerts == re.findall(r"^## (\w+)", read("docs/runbooks.md"), re.MULTILINE)


def test_every_key_and_flag_is_documented():
    keys = [key for section in msgspec.to_builtins(Config()).values() for key in section]
    flags = set(re.findall(r"--(?:no-collector|web|path|log|config)\.[\w.-]+", build_parser().format_help()))
    assert [name for name in (*keys, *flags) if f"`{name}`" not in read("docs/configuration.md")] == []


def test_every_metric_that_is_named_exists():
    files = [*PAGES, *PROJECT.glob("deploy/prometheus/*.yml"), *PROJECT.glob("grafana/dashboards/*.json")]
    named = {
        name
        for path in files
        for name in re.findall(r"(?<![\w:/-])ib(?:exporter)?_[a-z0-9_]+(?![\w:*(])", path.read_text())
    }
    not_metrics = {name for name in named if name.endswith("_bw")} | {
        "ib_uverbs",
        "ib_umad",
        "ibexporter_package",
    }
    assert named - not_metrics <= {family.name for family in families.ALL}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
                ], (page, anchor)


def test_every_source_file_that_the_developers_pages_name_exists():
    text = read("CONTRIBUTING.md") + read("docs/development.md")
    named = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text))
    found = {
        "/" + str(path.relative_to(PROJECT))
        for top in ("ibexporter", "tests", "docs", "grafana", "deploy")
        for path in (PROJECT / top, *(PROJECT / top).rglob("*"))
    }
    assert [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in found)] == []
