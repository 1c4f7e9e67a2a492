"""TLS and basic authentication, against real Prometheus."""

import asyncio
import base64
import ssl
import subprocess
import time
import urllib.error
from collections import Counter
from types import SimpleNamespace

import bcrypt
import pytest
import yaml

from ibexporter.errors import UsageError
from ibexporter.serve import logins
from ibexporter.serve.http import REFUSAL_SECONDS
from ibexporter.serve.logins import Login
from ibexporter.serve.security import Security
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.monitoring import Prometheus
from tests.support.scrape import fetch
from tests.support.waiting import wait_for

pytestmark = pytest.mark.needs("openssl")

HASH = bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")
SERVER = {"cert_file": "server.pem", "key_file": "server.key"}
MUTUAL = SERVER | {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.pem"}


def certify(directory, name, alternative="IP:127.0.0.1", signer="ca"):
    signing = (
        ["-CA", f"{signer}.pem", "-CAkey", f"{signer}.key", "-addext", "basicConstraints=CA:FALSE"]
        if signer
        else []
    )
    request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name}"
    files = f"-keyout {name}.key -out {name}.pem -addext subjectAltName={alternative}"
    subprocess.run(
        [*request.split(), *files.split(), *signing], cwd=directory, check=True, capture_output=True
    )


@pytest.fixture
def web_config(tmp_path):
    certify(tmp_path, "ca", signer=None)
    certify(tmp_path, "server")

    def write(**config):
        (tmp_path / "web.yml").write_text(yaml.safe_dump(config))
        return str(tmp_path / "web.yml")

    return write


@pytest.mark.needs("prometheus")
def test_only_the_right_certificate_and_password_get_metrics(tree, tmp_path, processes, web_config):
    certify(tmp_path, "client", "DNS:prometheus")
    certify(tmp_path, "other", "DNS:other")
    certify(tmp_path, "forged", "DNS:prometheus", signer=None)
    path = web_config(
        tls_server_config=MUTUAL | {"client_allowed_sans": ["prometheus"]}, basic_auth_users={"p": HASH}
    )
    running = Daemon(processes, *daemon.on(tree), "--web.config.file", path)

    def scraper(name, certificate="client", user="p", password="right", scheme="https"):
        tls = (
            {"cert_file": f"{tmp_path}/{certificate}.pem", "key_file": f"{tmp_path}/{certificate}.key"}
            if certificate
            else {}
        )
        login = {"basic_auth": {"username": user, "password": password}} if user else {}
        place = {"static_configs": [{"targets": [f"127.0.0.1:{running.port}"]}]}
        return {
            "job_name": name,
            "scheme": scheme,
            "tls_config": tls | {"ca_file": f"{tmp_path}/ca.pem"},
            **login,
            **place,
        }

    scrapers = [
        scraper("right"),
        scraper("wrong password", password="wrong"),
        scraper("wrong user", user="q"),
        scraper("no login", user=None),
        scraper("no certificate", certificate=None),
        scraper("another's certificate", certificate="other"),
        scraper("forged certificate", certificate="forged"),
        scraper("no TLS", scheme="http"),
    ]
    prometheus = Prometheus(processes, tmp_path / "prometheus", scrapers, interval="1s")
    wait_for(lambda: prometheus.value("count(count_over_time(up[1m]) > 2)") == len(scrapers), every=0.5)
    assert [labels["job"] for labels, _ in prometheus.query("last_over_time(ib_devices[1m])")] == ["right"]
    assert "Traceback" not in running.log


def test_every_path_needs_the_password_and_gets_the_headers(tree, processes, web_config):
    path = web_config(
        basic_auth_users={"p": HASH}, http_server_config={"headers": {"X-Frame-Options": "deny"}}
    )
    running = Daemon(processes, *daemon.on(tree), "--web.config.file", path)
    for page in ("", "metrics", "overview.json", "-/healthy"):
        for header in (
            "",
            "Basic !",
            "Basic " + base64.b64encode(b"p:\0" + b"x" * 200).decode(),
            "Basic \xe9",
        ):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                fetch(f"{running.url}/{page}", Authorization=header)
        response = fetch(f"{running.url}/{page}", Authorization=login("right"))
        assert response.headers["X-Frame-Options"] == "deny"


def test_a_certificate_rotates_and_a_broken_one_changes_nothing(tree, tmp_path, processes, web_config):
    running = Daemon(processes, *daemon.on(tree), "--web.config.file", web_config(tls_server_config=SERVER))

    def served():
        return ssl.get_server_certificate(("127.0.0.1", running.port))

    first = served()
    (tmp_path / "server.pem").write_text("half a file")
    wait_for(lambda: "keeping the earlier web configuration" in running.log)
    assert served() == first
    certify(tmp_path, "server")
    wait_for(lambda: served() == (tmp_path / "server.pem").read_text() != first, every=0.5)


def test_a_file_that_is_emptied_does_not_turn_passwords_off(web_config):
    security = Security(web_config(basic_auth_users={"p": HASH}))
    web_config(basic_auth_users={"p": HASH, "q": HASH})
    assert security.refresh()
    web_config()
    assert not security.refresh()
    assert list(security.config.basic_auth_users) == ["p", "q"]


def test_inline_certificates(tmp_path, web_config):
    inline = {"cert": (tmp_path / "server.pem").read_text(), "key": (tmp_path / "server.key").read_text()}
    assert (
        Security(web_config(tls_server_config=inline | {"min_version": "TLS13"})).context.minimum_version
        == ssl.TLSVersion.TLSv1_3
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"tls_server_config": SERVER | {"cipher_suites": ["TLS_AES_128_GCM_SHA256"]}},
            "cipher_suites is not supported",
        ),
        (
            {"tls_server_config": SERVER | {"curve_preferences": ["X25519"]}},
            "curve_preferences is not supported",
        ),
        ({"tls_server_config": MUTUAL | {"client_auth_type": "RequireAnyClientCert"}}, "is not supported"),
        ({"tls_server_config": SERVER | {"client_ca_file": "ca.pem"}}, "go together"),
        ({"tls_server_config": SERVER | {"min_version": "TLS10"}}, "min_version"),
        ({"tls_server_config": SERVER | {"key_file": "ca.key"}}, "cannot use the certificate"),
        ({"tls_server_config": SERVER | {"key_file": "absent.key"}}, "absent.key"),
        ({"tls_server_config": {"cert_file": "server.pem"}}, "needs one of key_file and key"),
        ({"tls_config": SERVER}, "did you mean 'tls_server_config'"),
        ({"rate_limit": {"burst": 5}}, "rate_limit is not supported"),
        ({"basic_auth_users": {"p": "plain"}}, "needs a bcrypt hash"),
        ({"basic_auth_users": {"p": None}}, "needs a bcrypt hash"),
        ({"http_server_config": {"headers": {"Server": "x"}}}, "'Server' cannot be set"),
    ],
)
def test_what_is_not_supported_is_refused(web_config, config, cause):
    with pytest.raises(UsageError, match=cause):
        Security(web_config(**config))


def login(password):
    return "Basic " + base64.b64encode(f"p:{password}".encode()).decode()


def test_wrong_passwords_are_hashed_seldom_and_lock_no_other_client_out(monkeypatch):
    checks, check = [], bcrypt.checkpw
    monkeypatch.setattr(bcrypt, "checkpw", lambda *arguments: checks.append(1) or check(*arguments))
    # Each check seems to take a second, and no time passes between them.
    clocks = SimpleNamespace(thread_time=lambda: len(checks), monotonic=lambda: 1000)
    monkeypatch.setattr(logins, "time", clocks)

    async def answers(address, *passwords):
        return Counter(await asyncio.gather(*(users.check(login(word), address) for word in passwords)))

    async def scenario():
        assert await answers("stale", *["old"] * 500) == {Login.WRONG: 500}
        assert len(checks) == 1
        assert await answers("guesser", *range(500)) == {Login.WRONG: 10, Login.TOO_MANY: 490}
        assert await answers("stale", *["right"] * 500) == {Login.RIGHT: 500}
        assert await answers("guesser", "right") == {Login.RIGHT: 1}
        assert len(checks) == 12
        clocks.monotonic = lambda: 1000 + 1 / logins.FAILURES_CPU_SHARE
        assert await answers("guesser", "a", "b") == {Login.WRONG: 1, Login.TOO_MANY: 1}

    users = logins.Logins({"p": HASH})
    asyncio.run(scenario())


@pytest.mark.parametrize("config", [{"basic_auth_users": {"p": HASH}}, {"tls_server_config": MUTUAL}])
def test_a_client_that_is_refused_cannot_retry_quickly(tree, processes, web_config, config):
    running = Daemon(processes, *daemon.on(tree), "--web.config.file", web_config(**config))
    began = time.monotonic()
    for _ in range(9):
        with pytest.raises(OSError):
            fetch(f"{running.url}/metrics", Authorization=login("wrong"))
    assert time.monotonic() - began > 2 * REFUSAL_SECONDS
