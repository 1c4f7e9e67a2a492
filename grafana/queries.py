"""Pieces of PromQL, and texts, that several dashboards share."""

from ibexporter.diagnoses.link_health import HARMLESS_PROBLEMS

CLUSTER = 'cluster="$cluster"'
SICK, NOTICE = (f'problem{sign}"{"|".join(HARMLESS_PROBLEMS)}"' for sign in ("!~", "=~"))
DIRECTIONS = {"sent": "transmitted", "received": "received"}
ERRORS = {
    "symbol errors": "ib_symbol_error_total",
    "receive errors": "ib_port_errors_received_total",
    "link recoveries": "ib_link_error_recovery_total",
    "link downs": "ib_link_downed_total",
    "discards": "ib_port_discards_transmitted_total",
    "sequence errors": "ib_packet_sequence_errors_total",
    "Ethernet CRC errors": "ib_ethernet_crc_errors_total",
    "Ethernet symbol errors": "ib_ethernet_symbol_errors_total",
    "Ethernet link downs": "ib_ethernet_link_down_total",
    "Ethernet discards, outbound": "ib_ethernet_transmitted_discards_total",
    "Ethernet discards, inbound": "ib_ethernet_received_discards_total",
}

OR_NO_RULES = "(or recording.yml is not loaded)."
NO_RULES = "No recording rules"
ESTIMATES = "Dashed lines are estimated shares of a port, or shared bytes that no evidence assigns to a job."


def rate(metric: str, selector: str) -> str:
    return f"rate({metric}{{{selector}}}[$__rate_interval])"


def last(metric: str, selector: str) -> str:
    """Each series' last value in the period, so that what has ended still shows."""
    return f"last_over_time({metric}{{{selector}}}[$__range])"


def labelled(expression: str, label: str, text: str, source: str = "") -> str:
    """`$1` in the text stands for the source label's value."""
    return f'label_replace({expression}, "{label}", "{text}", "{source}", "(.*)")'


def of_life(selector: str, measure: str) -> str:
    """One number for each life of a job: see recording.yml."""
    series = "life:ib_job:sum" if measure.endswith("_total") else "life:ib_job:summary"
    matchers = f'{selector}, measure="{measure}"'
    return f"max by (job_id, life) ({last(series, matchers)})"


def identity(selector: str) -> str:
    """A job whose labels changed has several series, and the latest counts."""
    latest = f"topk by (job_id, life) (1, {last('life:ib_job:info', selector)})"
    return f"group by (job_id, life, user, name, partition) ({latest})"
