"""The node's page, in a real browser."""

import re
import signal
import sys

import pytest
from playwright.sync_api import expect

from ibexporter.diagnoses.catalogue import CAUSES, FINDINGS, PORT_PROBLEMS
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.demo import DEMO_FINDINGS
from tests.support.processes import Processes
from tests.support.scrape import fetch
from tests.support.waiting import wait_for

expect.set_options(timeout=60_000)

# The demo, with a sampler that stands still between two SIGUSR1.
PAUSABLE = """
import signal, sys, time
from ibexporter.cli.main import main
from ibexporter.demo.stand_in import DemoSampler
paused, read = [], DemoSampler.read
signal.signal(signal.SIGUSR1, lambda *_: paused.pop() if paused else paused.append(1))
def slow(self, *arguments):
    while paused:
        time.sleep(0.1)
    return read(self, *arguments)
DemoSampler.read = slow
main(sys.argv[1:])
"""

LEAST_CONTRAST = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (element) => (getComputedStyle(element).backgroundColor === "rgba(0, 0, 0, 0)"
    ? behind(element.parentElement) : getComputedStyle(element).backgroundColor);
  const texts = [...document.body.querySelectorAll("*")].filter((element) => element.textContent);
  return Math.min(...texts.map((element) => {
    const ratio = luminance(getComputedStyle(element).color) / luminance(behind(element));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The addresses of a demo cluster's pages."""
    with Processes() as processes:
        demo = Daemon(processes, "demo", "--nodes", "4", "--path.demo", tmp_path_factory.mktemp("demo"))
        wait_for(lambda: demo.log.count("is serving") == 4)
        urls = re.findall(r"is serving (\S+)/metrics", demo.log)
        yield sorted(
            urls, key=lambda url: re.search(rb'"node":"(\w+)', fetch(f"{url}/overview.json").read())[1]
        )


@pytest.fixture
def visit(browser):
    contexts, faults = [], []

    def open_page(url, width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url)
        )
        page.goto(url)
        expect(page.locator("main")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def row(page, table, key):
    return page.locator(f'#{table} > [data-key="{key}"]')


def plotted(page, table, key):
    """Its times, its first series, and its two scales."""
    cell = row(page, table, key).locator(".plot")
    cell.scroll_into_view_if_needed()
    expect(cell.locator("canvas")).to_be_visible()
    return cell.evaluate("({plot}) => [plot.data[0], plot.data[1], [plot.scales.x.max, plot.scales.y.max]]")


def test_what_needs_attention_comes_first_in_words_with_a_fix_to_copy(nodes, visit):
    page = visit(nodes[0], permissions=["clipboard-read"])
    first, cause = page.locator("#notices li").first, CAUSES["nccl_ib_disabled"]
    expect(first).to_contain_text(f"Job 101: Fallen back to TCP. {cause.summary}")
    first.get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()").endswith(
        f"{cause.summary}\nFor the user: {cause.fix}"
    )
    expect(row(page, "notices", "errors")).to_contain_text(f"mlx5_7/1: {PORT_PROBLEMS['errors'].summary}")
    expect(row(page, "notices", "pkey_absent")).to_contain_text("Job 103")
    assert "0x8005" not in page.content()
    expect(row(page, "ports", "mlx5_6/1").locator(".badge")).to_have_text("active")  # only congested
    other = visit(nodes[3])
    for code in DEMO_FINDINGS:
        assert FINDINGS[code].summary in page.inner_text("#notices") + other.inner_text("#notices")


def test_ports_show_use_lanes_and_every_job(nodes, visit):
    page = visit(nodes[0])
    expect(page.locator("#simulated")).to_be_visible()
    expect(row(page, "ports", "mlx5_1/1")).to_contain_text(
        re.compile(r"job 100.*VL 1: 100 %.*40.0 GB/s80 %", re.S)
    )
    expect(row(page, "ports", "mlx5_0/1")).to_contain_text("job 100, job 101 over IPoIB")
    expect(row(page, "ports", "mlx5_2/1")).to_contain_text("job 102, job 103VL 2: 86 %, VL 3: 14 %")
    expect(row(page, "ports", "mlx5_bond_0/1")).to_contain_text("storage")
    expect(row(page, "jobs", "100")).to_contain_text(re.compile("On RDMA.*80.0 GB/s80 % of its link", re.S))
    other = visit(nodes[2])
    expect(row(other, "jobs", "110")).to_contain_text("quiet for")
    expect(row(other, "jobs", "107")).to_contain_text("up to")


def test_plots_have_minutes_of_real_time_and_a_scale_at_once(nodes, visit):
    times, sent, (now, top) = plotted(page := visit(nodes[0]), "ports", "mlx5_1/1")
    assert (now - times[0] > 140, top) == (True, 50e9)
    assert sent[-1] == pytest.approx(40e9, rel=0.02)
    assert max(filter(None, plotted(page, "jobs", "100")[1][:100])) == pytest.approx(80e9, rel=0.01)


def test_a_selection_and_the_rows_stay_put_across_refreshes(nodes, visit):
    page = visit(nodes[2])
    row(page, "jobs", "109").locator("th").evaluate("(cell) => getSelection().selectAllChildren(cell)")
    places = "[...document.querySelectorAll('#jobs > tr')].slice(0, 5).map((row) => [row.dataset.key, row.offsetTop])"
    selected, before, (*_, (began, _)) = (
        page.evaluate("String(getSelection())"),
        page.evaluate(places),
        plotted(page, "jobs", "109"),
    )
    wait_for(lambda: plotted(page, "jobs", "109")[0][-1] > began + 3, every=0.5)
    assert "genome" in selected
    assert (page.evaluate("String(getSelection())"), page.evaluate(places)) == (selected, before)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_it_fits_a_phone_and_has_contrast(nodes, visit, theme):
    page = visit(nodes[0], width=390, color_scheme=theme)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    box = page.locator("#notices li").first.bounding_box()
    assert box["y"] + box["height"] < 600
    page.evaluate("document.getElementById('stale').textContent = 'also this'")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_a_job_that_has_just_ended(nodes, visit):
    ended = row(visit(nodes[0]), "ended", "105")
    expect(ended).to_contain_text(
        re.compile(r"sweep.*On RDMA.*\d{3}\.\d GB.*ran \d\d s, and ended", re.S), timeout=120_000
    )


@pytest.mark.parametrize(
    ("stop", "resume", "warning"),
    [
        (signal.SIGUSR1, signal.SIGUSR1, "has taken no sample for"),
        (signal.SIGSTOP, signal.SIGCONT, "has not answered for"),
    ],
    ids=["stopped sampler", "hung daemon"],
)
def test_old_data_never_looks_live_and_leaves_a_gap(processes, visit, tmp_path, stop, resume, warning):
    demo = Daemon(processes, "demo", "--path.demo", tmp_path, command=(sys.executable, "-c", PAUSABLE))
    processes.callback(demo.process.send_signal, signal.SIGCONT)
    page = visit(demo.url)
    demo.process.send_signal(stop)
    expect(page.locator("#stale")).to_contain_text(warning)
    times, _, (now, _) = plotted(page, "jobs", "100")
    assert "GB/s" not in page.inner_text("#jobs") + page.inner_text("#ports")
    assert (now - times[-1] > 3, page.title().startswith("Out of date")) == (True, True)
    demo.process.send_signal(resume)
    expect(page.locator("#stale")).to_be_hidden()
    wait_for(lambda: None in plotted(page, "jobs", "100")[1][len(times) - 2 :], every=0.5)


def test_a_jobs_name_stays_text_and_a_node_with_no_adapter_says_what_to_do(tree, processes, tmp_path, visit):
    name = "<img src=x onerror=alert(1)>"
    tree.slurm_job(7, tree.process(10, environment={"SLURM_JOB_NAME": name}))
    (tmp_path / "config.yml").write_text("jobs: {labels: [name]}")
    page = visit(Daemon(processes, *daemon.on(tree), "--config.file", tmp_path / "config.yml").url)
    expect(row(page, "jobs", "7")).to_contain_text(name)
    assert page.locator("img").count() == 0
    expect(row(page, "notices", "no_adapter")).to_contain_text("load its driver")
    expect(row(page, "notices", "sockets_unreadable")).to_contain_text("It cannot be judged")
