"""Gathers every diagnosis by its code. Commands, pages, dashboards, alerts and the manual take their words here."""

from ibexporter.diagnoses import causes, findings, link_health, node_checks, requests, unknown_reasons
from ibexporter.diagnoses.entry import by_code

# Causes are in the order of precedence, and findings in that of severity.
CAUSES = by_code(*causes.RULES, causes.UNDETERMINED)
FINDINGS = by_code(*findings.ENTRIES)
PORT_PROBLEMS = link_health.PROBLEMS
REQUEST_FAULTS = by_code(*requests.FAULTS)
UNKNOWN_REASONS = unknown_reasons.REASONS
NODE_CHECKS = by_code(*node_checks.ENTRIES)

PRECEDENCE = {code: position for position, code in enumerate(CAUSES, start=1)}
