"""The catalogue of diagnoses."""

import pytest

from ibexporter.diagnoses import catalogue, causes, findings, requests
from ibexporter.diagnoses.entry import Diagnosis
from ibexporter.model.snapshot import Finding

TABLES = ("CAUSES", "FINDINGS", "PORT_PROBLEMS", "REQUEST_FAULTS", "NODE_CHECKS")


@pytest.mark.parametrize("table", TABLES)
def test_every_entry_has_a_summary_a_fix_and_an_actor(table):
    for entry in getattr(catalogue, table).values():
        assert entry.summary.endswith(".") and entry.fix and entry.actor in ("user", "operator"), entry


@pytest.mark.parametrize(
    ("table", "modules"),
    [
        (
            "CAUSES",
            [
                causes,
                causes.host,
                causes.mooncake,
                causes.mpich,
                causes.nccl,
                causes.openmpi,
                causes.transports,
            ],
        ),
        ("FINDINGS", [findings.ports, findings.progress, findings.settings]),
        ("REQUEST_FAULTS", [requests]),
    ],
)
def test_no_entry_is_left_out_of_its_table(table, modules):
    written = {value for module in modules for value in vars(module).values() if isinstance(value, Diagnosis)}
    assert written == set(getattr(catalogue, table).values())


def test_the_manual_says_when_each_finding_is_raised():
    assert [code for code, entry in catalogue.FINDINGS.items() if not entry.condition] == []


def test_what_a_rule_passes_takes_the_place_of_the_entrys_own():
    entry = Diagnosis("code", "Summary.", "Fix.", "operator", commands=("usual",))
    assert entry.found("Seen.") == Finding("code", "Seen.", "Fix.", "operator", ("usual",), False, "")
    assert entry.found("Seen.", ["own"], "ls", "user", "Other.") == Finding(
        "code", "Seen.", "Other.", "user", ("own",), True, "ls"
    )
