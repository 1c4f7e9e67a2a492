"""Draws a node's overview as the lines and tables of `top`."""

import time

from rich.table import Table
from rich.text import Text

from ibexporter.model.records import RX, TX
from ibexporter.views.node.overview import Overview
from ibexporter.views.terminal import VERDICT_STYLES, rate, table, text

# The daemon samples each second while someone watches, so this age means several missed samples.
STALE_SECONDS = 5
BYTES_PER_GIGABIT = 125e6


def draw_overview(overview: Overview, hint: str = "") -> list[Text | Table | str]:
    clock = time.strftime("%H:%M:%S", time.localtime(overview.time))
    node = f"{overview.node} (simulated)" if overview.simulated else overview.node
    parts: list[Text | Table | str] = [text(f"{node}  {clock}", "bold").append(hint, "dim")]
    if overview.age > STALE_SECONDS:
        parts.append(text(f"The daemon has taken no sample for {overview.age:.0f} s.", "bold red"))
    parts += [text(warning, "yellow") for warning in overview.warnings]
    parts += ["", _jobs(overview) if overview.jobs else "No jobs on this node."]
    if any(job.is_estimated for job in overview.jobs):
        parts.append(text("~ an estimated share of a port", "dim"))
    parts += ["", _ports(overview) if overview.ports else "No RDMA adapter on this node."]
    return parts


def _jobs(overview: Overview) -> Table:
    rows = table("Job", "Verdict", ">RDMA", ">Peer TCP", "Cause")
    for job in sorted(overview.jobs, key=lambda job: job.verdict != "tcp_fallback"):
        rows.add_row(
            text(f"{job.id} {job.user}".strip()),
            text(job.verdict, VERDICT_STYLES.get(job.verdict, "")),
            ("~" if job.is_estimated else "") + rate(max(job.rdma_rates)),
            rate(max(job.tcp_rates)),
            text(job.detail),
        )
    return rows


def _ports(overview: Overview) -> Table:
    rows = table("Port", ">Gb/s", ">Sent", ">Received", ">Use", "State")
    for port in overview.ports:
        gigabits = f"{port.link_rate / BYTES_PER_GIGABIT:g}" if port.link_rate else ""
        rates = (rate(port.rates[TX]), rate(port.rates[RX])) if port.rates else ("", "")
        use = f"{max(port.rates) / port.capacity:.0%}" if port.rates and port.capacity else ""
        state = text(" ".join(port.problems), "bold red") if port.problems else text(port.state)
        rows.add_row(text(port.name), gigabits, *rates, use, state)
    return rows
