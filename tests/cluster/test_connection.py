"""Finding Prometheus and a job in it, and the one line that each failure gives."""

import base64
import json
import shutil
import time
from http.server import BaseHTTPRequestHandler

import bcrypt
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ibexporter import config
from ibexporter.cli.history import parse_time
from ibexporter.cluster.archive import when
from ibexporter.cluster.prometheus import Client, Query, literal, quote
from ibexporter.errors import UsageError
from tests.daemon.test_security import certify
from tests.support import history
from tests.support.monitoring import Prometheus, free_port, serve
from tests.support.processes import Processes
from tests.support.scrape import fetch

pytestmark = pytest.mark.needs("prometheus", "promtool")

HOUR = 3600
NOW = int(time.time())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Six hours, in which job 500 ran twice."""
    directory = tmp_path_factory.mktemp("stored")
    jobs = (
        *history.steady_job("500", NOW - 6 * HOUR + 600, 600, 1000),
        *history.steady_job("500", NOW - 2 * HOUR, 1200, 2000),
    )
    history.backfill(directory, (*history.heartbeat(NOW - 6 * HOUR, NOW), *jobs))
    return directory


@pytest.fixture(scope="module")
def url(stored, tmp_path_factory):
    with Processes() as processes:
        directory = shutil.copytree(stored, tmp_path_factory.mktemp("plain"), dirs_exist_ok=True)
        yield f"http://{Prometheus(processes, directory, []).address}"


def sent(result):
    assert not result.stderr
    return json.loads(result.stdout)["rdma"]["transmitted_bytes"]


def complaint(result, status=2):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    return result.stderr


def test_a_reused_id_is_two_jobs(ask):
    assert sent(ask("report", 500, "--json")) == 2_400_000
    assert sent(ask("report", 500, "--json", "--at", when(NOW - 6 * HOUR + 900))) == 600_000
    assert "also ran from" in ask("report", 500).stdout
    assert "was not running at" in complaint(ask("report", 500, "--at", "4h"), 4)
    assert [job["rdma_transmitted_bytes"] for job in json.loads(ask("jobs", "--json").stdout)] == [
        2_400_000,
        600_000,
    ]


def test_only_what_moved_in_the_period_counts(ask):
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(NOW - 2 * HOUR + 900))
    (job,) = json.loads(ask("jobs", "--json", "--since", since).stdout)
    assert job["rdma_transmitted_bytes"] == 600_000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((900,), "no job 900 in Prometheus"),
        ((20,), "has probably expired"),
        ((900, "--since", "1h"), "give --since"),
    ],
)
def test_a_job_that_is_not_there(ask, arguments, words):
    assert words in complaint(ask("report", *arguments), 4)


@pytest.mark.parametrize("command", [("report", 1), ("jobs",)])
@pytest.mark.parametrize(
    ("series", "words"), [("ib_devices", "lacks the recording rules"), ("up", "no data from")]
)
def test_a_prometheus_that_lacks_something(ask, processes, tmp_path, command, series, words):
    history.backfill(tmp_path, [f"{series} 1 {int(time.time())}\n"])
    address = Prometheus(processes, tmp_path, [], rules=()).address
    assert words in complaint(ask(*command, "--prometheus.url", address))


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("127.0.0.1:{closed}", "cannot reach Prometheus at http://127.0.0.1:"),
        ("{url}/wrong", "HTTP 404"),
        ("ftp://127.0.0.1", "not of the form"),
        ("", "no Prometheus is named"),
    ],
)
def test_a_wrong_address(ask, url, address, words):
    address = address.format(url=url, closed=free_port())
    assert words in complaint(ask("report", 500, IBEXPORTER_PROMETHEUS_URL=address))


def configured(ask, directory, **keys):
    (directory / "client.yml").write_text(yaml.safe_dump({"prometheus": keys}))
    return ask(
        "report", 500, "--json", "--config.file", directory / "client.yml", IBEXPORTER_PROMETHEUS_URL=""
    )


@pytest.mark.needs("openssl")
def test_tls_and_a_password(ask, processes, stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    certify(tmp_path, "ca", signer=None)
    certify(tmp_path, "server")
    web = {
        "tls_server_config": {"cert_file": "server.pem", "key_file": "server.key"},
        "basic_auth_users": {"reader": bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode()},
    }
    (tmp_path / "web.yml").write_text(yaml.safe_dump(web))
    (tmp_path / "right").write_bytes(b"\xef\xbb\xbfright\r\n")
    address = Prometheus(processes, tmp_path, [], flags=[f"--web.config.file={tmp_path}/web.yml"]).address
    keys = {"url": f"https://{address}", "ca_file": f"{tmp_path}/ca.pem"}
    assert "not trusted" in complaint(configured(ask, tmp_path, url=keys["url"]))
    assert "wants credentials (HTTP 401)" in complaint(configured(ask, tmp_path, **keys))
    refused = complaint(configured(ask, tmp_path, **keys | {"url": f"https://reader:hunter2@{address}"}))
    assert "refuses these credentials (HTTP 401)" in refused
    assert "hunter2" not in refused
    assert sent(configured(ask, tmp_path, **keys, username="reader", password_file=f"{tmp_path}/right"))


def test_a_token_and_a_tenant_through_a_gateway(ask, url, processes, tmp_path):
    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            if (self.headers["Authorization"], self.headers["X-Scope-OrgID"]) != ("Bearer right", "hpc"):
                self.send_error(401)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(fetch(f"{url}{self.path.removeprefix('/prometheus')}?{form}").read())

        def log_message(self, *_):
            pass

    keys = {"url": f"http://127.0.0.1:{serve(processes, Gateway)}/prometheus/", "tenant": "hpc"}
    (tmp_path / "token").write_text("right\n")
    assert "HTTP 401" in complaint(configured(ask, tmp_path, **keys))
    assert "No such file" in complaint(configured(ask, tmp_path, **keys, bearer_token_file="/no/such"))
    assert sent(configured(ask, tmp_path, **keys, bearer_token_file=f"{tmp_path}/token"))


@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="$\ufffd"), min_size=1))
def test_any_text_matches_itself_in_promql(url, text):
    labelled = f'label_replace(vector(1), "id", {quote(text)}, "", "")'
    matched = f'label_replace({labelled}, "same", "yes", "id", {quote(literal(text))})'
    (row,) = Client(config.Prometheus(url)).ask(Query(matched, NOW))
    assert row.metric == {"id": text, "same": "yes"}


@given(st.text("0123456789:-+ .TZhdm", max_size=25))
def test_a_time_is_understood_or_refused(text):
    try:
        assert isinstance(parse_time("--at", text, NOW), float | int)
    except UsageError as error:
        assert "is no time" in str(error)


def test_a_user_and_password_in_the_url_are_percent_decoded(processes):
    seen = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"status": "success"}')

    address = f"http://ops%40site:a%2Fb%25@127.0.0.1:{serve(processes, Server)}"
    Client(config.Prometheus(address)).ask(Query("up", NOW))
    assert seen == [b"ops@site:a/b%"]
