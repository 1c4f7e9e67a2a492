"""Builds the page that draws a dashboard, serves it, and reads back what it shows."""

import json
import os
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.support.dashboards import dashboards
from tests.support.monitoring import serve

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ibexporter-dashboards"
ICONS = CACHE / "node_modules/@grafana/ui/dist/public"
WIDTH = 1600
PREFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 1024, "%": 0.01}

READ = """() => Object.fromEntries([...document.querySelectorAll("[data-panel]")].map((panel) => {
  const all = (selector, within = panel) => [...within.querySelectorAll(selector)];
  const cut = (each) => each.clientWidth && (each.scrollWidth > each.clientWidth + 1
    || each.role === "gridcell" && each.scrollHeight > each.clientHeight + 1);
  const titles = all("[role=columnheader]").map((cell) => cell.innerText.trim());
  const rows = all("[role=row]").map((row) => all("[role=gridcell]", row)).filter((cells) => cells.length);
  const box = panel.getBoundingClientRect();
  return [panel.dataset.panel, {
    text: panel.querySelector(".body").innerText.trim(),
    colour: panel.querySelector("[data-colour]")?.dataset.colour,
    columns: titles,
    rows: rows.map((cells) => Object.fromEntries(cells.map((cell, n) => [titles[n], cell.innerText.trim()]))),
    links: Object.fromEntries(all("[role=gridcell] a")
      .map((link) => [link.innerText.trim(), link.getAttribute("href")])),
    clipped: all("h2, [role=grid], [role=gridcell], [role=columnheader], [role=columnheader] *").filter(cut)
      .map((each) => each.innerText),
    is_on_screen: box.right <= window.innerWidth,
    is_plotted: all("canvas").length > 0,
  }];
}))"""


def build():
    """Installs the packages only when package.json has changed."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for source in (HERE / "package.json", *HERE.glob("*.*js"), *HERE.glob("*.jsx")):
        shutil.copy(source, CACHE)
    wanted, installed = (HERE / "package.json").read_text(), CACHE / "installed.json"
    if not installed.exists() or installed.read_text() != wanted:
        command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        subprocess.run(["nice", *command], cwd=CACHE, check=True, timeout=900)
        installed.write_text(wanted)
    subprocess.run(["node", "build.mjs"], cwd=CACHE, check=True, timeout=600)


def site(processes, prometheus):
    page = (HERE / "page.html").read_text().replace("PROMETHEUS", f"http://{prometheus.address}")
    files = {
        f"/dashboards/{each['uid']}": ("application/json", json.dumps(each).encode())
        for each in dashboards().values()
    }
    files |= {f"/d/{each['uid']}": ("text/html", page.encode()) for each in dashboards().values()}
    files["/page.js"] = "text/javascript", (CACHE / "site/page.js").read_bytes()
    files["/page.css"] = "text/css", (CACHE / "site/page.css").read_bytes()
    for icon in ICONS.rglob("*.svg"):
        files[f"/d/public/build/{icon.relative_to(ICONS)}"] = "image/svg+xml", icon.read_bytes()

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, body = files.get(self.path.partition("?")[0], ("text/plain", b""))
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", kind)
            self.send_header("Cache-Control", "max-age=3600")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return f"http://127.0.0.1:{serve(processes, Files)}"


def amount(text):
    """`1.25 GB/s` or `80%` as a number."""
    number, prefix = re.match(r"([\d.]+)\s*(Ki|[kKMGT%]?)", text).groups()
    return float(number) * PREFIXES[prefix]


class View:
    """An open dashboard. `view[title]` is what that panel shows."""

    def __init__(self, page, url):
        self.page, self.errors = page, []
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.set_viewport_size({"width": WIDTH, "height": 900})
        page.goto(url)
        assert not self.errors
        self._read(page.evaluate("window.drawn"))

    def change_period(self, start, end):
        self._read(self.page.evaluate("(period) => changePeriod(period)", {"from": start, "to": end}))

    def _read(self, drawn):
        self.variables, self.start = drawn["variables"], drawn["from"] / 1000
        self.lines = {title: dict(lines) for title, lines in drawn["lines"].items()}
        self.page.wait_for_function(
            """([start, plots]) => document.querySelector(`main[data-from="${start}"]`)
              && document.querySelectorAll(".uplot canvas").length === plots""",
            arg=[drawn["from"], sum(map(bool, self.lines.values()))],
        )
        # Tables draw nothing while they are out of view.
        self.page.set_viewport_size(
            {"width": WIDTH, "height": self.page.evaluate("document.body.scrollHeight")}
        )
        self.page.wait_for_function(
            """() => [...document.querySelectorAll("[role=grid]")].every((grid) => grid.innerText.trim())"""
        )
        # They measure their columns once they have been painted.
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        self.panels = self.page.evaluate(READ)
        assert not self.errors

    def __getitem__(self, title):
        return self.panels[title]

    def level(self, title, line):
        """The median of a line's last ten points, since some counters rise in steps."""
        points = sorted(map(amount, self.lines[title][line][-10:]))
        return points[len(points) // 2]

    def photograph(self, name):
        self.page.screenshot(path=CACHE / f"screenshots/{name}.png")
