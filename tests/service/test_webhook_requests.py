"""Which addresses a webhook may have, and what one request makes of its answer."""

import ssl
import subprocess

import pytest

from onnxray.registry.errors import Invalid
from onnxray.registry.webhooks.attempts import Reply, post
from onnxray.registry.webhooks.subscriptions import Address, allowed_address
from onnxray.settings import Settings, SettingsError
from tests.service.receiver import Receiver, answer, endless
from tests.support.servers import program

# These are only parsed. Nothing connects to them.
HOSTS = Settings.from_environment(
    {"ONNXRAY_WEBHOOK_HOSTS": "LocalHost, *.ci.localhost,127.0.0.1:8080 [::1]:9000"}
).webhook_hosts


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("HTTPS://LOCALHOST", ("https", "localhost", 443, "/")),
        ("http://localhost:80/A?b=C@d", ("http", "localhost", 80, "/A?b=C@d")),
        ("https://a.b.ci.localhost?x", ("https", "a.b.ci.localhost", 443, "/?x")),
        ("http://127.0.0.1:8080/%2F", ("http", "127.0.0.1", 8080, "/%2F")),
        ("http://[::1]:9000/", ("http", "[::1]", 9000, "/")),
    ],
)
def test_an_allowed_url_is_split_into_what_is_sent(url, parts):
    assert allowed_address(url, HOSTS) == Address(*parts)


REFUSED = {
    "webhook_host_not_allowed": [
        *("http://localhost:8080/", "http://localhost:443/", "http://127.0.0.1/", "http://127.0.0.1:808/"),
        *("http://ci.localhost/", "http://xci.localhost/", "http://a.ci.localhost:81/", "http://[::1]/"),
        *("http://localhost.localhost/", "http://127.1:8080/", "http://2130706433:8080/"),
    ],
    "invalid_url": [
        *("http://localhost@127.0.0.2/", "http://user:hush@localhost/", "http://127.0.0.2\\@localhost/"),
        *("http://127.0.0.2\\.ci.localhost/", "http://127.0.0.2#.ci.localhost/", "http://localhost./"),
        *("http://local\thost/", " http://localhost/", "http://localhost/\r\nX: y", "http://ｌocalhost/"),
        *("http://localhost:/", "http://localhost:0/", "http://localhost:65616/", "http://localhost:+80/"),
        *("http://%6cocalhost/", "http://.ci.localhost/", "http://[::1", "http://[::1]x:9000/"),
        *("ftp://localhost/", "localhost/", "http:localhost/", "http:///localhost/"),
    ],
}


@pytest.mark.parametrize(("code", "url"), [(code, url) for code, urls in REFUSED.items() for url in urls])
def test_no_other_url_slips_past(code, url):
    with pytest.raises(Invalid) as refusal:
        allowed_address(f"{url}?key=hush", HOSTS)
    assert refusal.value.code == code and "hush" not in refusal.value.detail


def test_no_host_is_allowed_by_default():
    with pytest.raises(Invalid, match=r"localhost:81\. Add it to ONNXRAY_WEBHOOK_HOSTS"):
        allowed_address("http://localhost:81/", Settings().webhook_hosts)


@pytest.mark.parametrize("text", ["*", "https://localhost", "localhost/a", "localhost:0", "localhost:70000"])
def test_a_setting_that_could_match_nothing_is_an_error(text):
    with pytest.raises(SettingsError, match="ONNXRAY_WEBHOOK_HOSTS must be hosts"):
        Settings.from_environment({"ONNXRAY_WEBHOOK_HOSTS": text})


def send(receiver, scheme="http", host="127.0.0.1"):
    return post(Address(scheme, host, receiver.server_port, "/hook"), {}, b"{}")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (answer(503, "Retry-After: 120"), Reply(503, 120)),
        (answer(429, "Retry-After: soon"), Reply(429)),
        (endless(b"HTTP/1.1 200 OK\r\n\r\n", b"a" * 4096), Reply(200)),
        (endless(b"HTTP/1.1 200 OK\r\n", b"X: " + b"a" * 4096 + b"\r\n"), "longer than 65,536 bytes"),
        (endless(b"HTTP/1.1 200 ", b"a" * 4096), "longer than 65,536 bytes"),
        (b"POST /hook?key=hush\r\n", "The answer is not valid HTTP."),
        (b"", "closed without an answer"),
    ],
)
def test_only_the_head_of_an_answer_is_read(reply, expected):
    with Receiver() as receiver:
        receiver.answers["hook"] = [reply]
        result = send(receiver)
    assert result == expected if isinstance(expected, Reply) else expected in result.message


def test_a_closed_port_is_a_failure_that_says_so():
    with Receiver() as receiver:
        pass
    assert send(receiver).message == "The connection failed: Connection refused."


def test_https_needs_a_trusted_certificate_for_the_host(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    making = (
        "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    command = [program("openssl"), *making.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Receiver(tls) as receiver:
        assert "certificate was refused" in send(receiver, "https", "localhost").message
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "certificate was refused" in send(receiver, "https", "127.0.0.1").message
        assert send(receiver, "https", "localhost") == Reply(204)
        assert len(receiver.received["hook"]) == 1
