"""Draws a whole job as one HTML page that needs no other file, and runs no script."""

import math
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from ibexporter.cluster.archive import when
from ibexporter.cluster.job_history import Moment, WholeJob
from ibexporter.cluster.whole_job import SHORTEST_MOMENT_SECONDS
from ibexporter.model.verdicts import BY_SEVERITY
from ibexporter.printable import printable
from ibexporter.views.job import wording
from ibexporter.views.terminal import rate

# A table may list every node of a large job. The limit only keeps the page small enough to open.
MOST_ROWS = 20_000
# The plot leaves room on its left for the rates' labels, and above it for the strip of verdicts.
WIDTH_PIXELS = 900
HEIGHT_PIXELS = 180
LEFT_PIXELS = 80
TOP_PIXELS = 40
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Job {title}</title>
<style>{style}</style>
{body}
</html>
"""


def _safe(text: str) -> str:
    return escape(printable(text))


def render(whole_job: WholeJob) -> str:
    parts = [
        f'<h1 class="{whole_job.verdict}"><span>{_safe(wording.headline(whole_job))}</span></h1>',
        _facts(wording.about(whole_job)),
    ]
    for (label, title), *rows in wording.explanations(whole_job):
        parts += [f"<h2>{label}: {_safe(title)}</h2>", _facts(rows)]
    parts += ["<h2>Verdict over time, and bytes sent by all nodes</h2>", _plot(whole_job.timeline)]
    parts += map(_table, wording.listings(whole_job, MOST_ROWS))
    parts.append(f"<p>{wording.all_clear(whole_job)}</p>")
    style = (resources.files("ibexporter.views.job") / "report.css").read_text()
    return PAGE.format(
        title=_safe(whole_job.job.array_id or whole_job.job.job_id), style=style, body="\n".join(parts)
    )


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{label}</dt><dd>{_safe(fact)}</dd>" for label, fact in facts) + "</dl>"


def _table(listing: wording.Listing) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        drawn = (
            f'<{tag} class="{_cell_class(header, cell)}">{_safe(cell)}</{tag}>'
            for header, cell in zip(listing.headers, cells, strict=True)
        )
        return f"<tr>{''.join(drawn)}</tr>\n"

    rows = row("th", [header.lstrip(">") for header in listing.headers])
    rows += "".join(row("td", cells) for cells in listing.rows)
    more = f"<p>And {listing.left_out:,} more.</p>" if listing.left_out else ""
    return f'<h2>{_safe(listing.title)}</h2><div class="scroll"><table>{rows}</table></div>{more}'


def _cell_class(header: str, cell: str) -> str:
    """The style sheet aligns numbers to the right, and colours a verdict by its name."""
    if header.startswith(">"):
        return "number"
    return cell if cell in BY_SEVERITY else ""


def _plot(timeline: Sequence[Moment]) -> str:
    lines = {
        ("rdma", "RDMA"): [moment.rdma_rate for moment in timeline],
        ("possible", "RDMA at most, on shared ports"): [
            moment.rdma_rate + moment.possible_rate for moment in timeline
        ],
        ("tcp_fallback", "TCP to its other nodes"): [moment.tcp_rate for moment in timeline],
    }
    if not any(moment.possible_rate > moment.rdma_rate / 100 for moment in timeline):
        del lines["possible", "RDMA at most, on shared ports"]
    plot_width, bottom = WIDTH_PIXELS - LEFT_PIXELS, TOP_PIXELS + HEIGHT_PIXELS
    top, width = _round_up(max(map(max, lines.values()))), plot_width / len(timeline)
    shapes = [f'<text x="{LEFT_PIXELS - 8}" y="17" text-anchor="end">Verdict</text>']
    for index, moment in enumerate(timeline):
        box = f'x="{LEFT_PIXELS + index * width:.1f}" y="4" width="{width + 0.3:.1f}" height="18"'
        shapes.append(
            f'<rect class="{moment.verdict}" {box}><title>{when(moment.time)}: {moment.verdict}</title></rect>'
        )
    for part in (0, 0.5, 1):
        y = TOP_PIXELS + HEIGHT_PIXELS * (1 - part)
        shapes.append(f'<line x1="{LEFT_PIXELS}" x2="{WIDTH_PIXELS}" y1="{y}" y2="{y}"/>')
        shapes.append(f'<text x="{LEFT_PIXELS - 8}" y="{y + 4}" text-anchor="end">{rate(top * part)}</text>')
    step = timeline[1].time - timeline[0].time if len(timeline) > 1 else SHORTEST_MOMENT_SECONDS
    for part, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        at = timeline[-1].time - (1 - part) * step * len(timeline)
        place = f'x="{LEFT_PIXELS + part * plot_width}" y="{bottom + 20}" text-anchor="{anchor}"'
        shapes.append(f"<text {place}>{time.strftime('%b %d %H:%M:%S', time.localtime(at))}</text>")
    for (style, _), values in lines.items():
        corners = ((index + side, value) for index, value in enumerate(values) for side in (0, 1))
        points = " ".join(
            f"{LEFT_PIXELS + x * width:.1f},{TOP_PIXELS + HEIGHT_PIXELS * (1 - y / top):.1f}"
            for x, y in corners
        )
        shapes.append(f'<polyline class="{style}" points="{points}"/>')
    shown = {moment.verdict for moment in timeline}
    key = [f'<span class="{verdict}">■ {verdict}</span>' for verdict in BY_SEVERITY if verdict in shown]
    key += [
        f'<span class="{style}">{"┄" if style == "possible" else "━"} {name}</span>' for style, name in lines
    ]
    frame = f'role="img" aria-label="Verdict and rates over time" viewBox="0 0 {WIDTH_PIXELS} {bottom + 28}"'
    svg = f"<svg {frame}>{''.join(shapes)}</svg>"
    return f'<div class="scroll">{svg}</div><p class="key">{" ".join(key)}</p>'


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)
