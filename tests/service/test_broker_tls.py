"""`rediss://` against a real Redis, whose certificate is for "localhost" and which no system trusts."""

import pytest

from onnxray.broker.connection import Broker, BrokerError
from onnxray.settings import Settings, SettingsError
from tests.service.samples import dense
from tests.support.servers import TlsRedis, eventually
from tests.support.stack import Stack, ok


@pytest.fixture(scope="module")
def redis():
    with TlsRedis() as server:
        yield server


def url(redis, host, query=""):
    return f"rediss://{host}:{redis.tls_port}/0?{query.format(ca=redis.certificate)}".rstrip("?")


@pytest.mark.parametrize(
    ("host", "query"),
    [
        ("localhost", "ssl_ca_certs={ca}"),
        ("localhost", "ssl_ca_certs={ca}&ssl_cert_reqs=CERT_REQUIRED"),
        ("127.0.0.1", "ssl_ca_certs={ca}&ssl_check_hostname=false"),
        ("127.0.0.1", "ssl_cert_reqs=none"),
        ("127.0.0.1", "ssl_cert_reqs=CERT_NONE"),
    ],
)
def test_the_url_says_what_to_trust(redis, host, query):
    assert Broker(Settings(broker_url=url(redis, host, query))).waiting("analyses") == 0


@pytest.mark.parametrize(
    ("host", "query", "cause"),
    [
        ("localhost", "", "self.signed"),
        ("localhost", "ssl_cert_reqs=", "self.signed"),
        ("127.0.0.1", "ssl_ca_certs={ca}", "mismatch"),
    ],
)
def test_an_untrusted_certificate_or_a_wrong_name_is_refused(redis, host, query, cause):
    with pytest.raises(BrokerError, match=f"certificate verify failed.*{cause}"):
        Broker(Settings(broker_url=url(redis, host, query))).waiting("analyses")


def test_a_misspelt_requirement_is_named(redis):
    with pytest.raises(SettingsError, match="ssl_cert_reqs"):
        Broker(Settings(broker_url=url(redis, "localhost", "ssl_cert_reqs=requierd")))


def test_a_worker_connects_only_if_the_system_trusts_the_certificate(redis, tmp_path):
    trusting = {"SSL_CERT_FILE": str(redis.certificate)}
    with Stack(tmp_path, broker_url=url(redis, "localhost"), environment=trusting) as stack:
        assert stack.upload("a", dense())["summary"]["macs"] == 32
        ok(stack.request("GET", f"{stack.url}/readyz"), 200)
        assert "certificate verify failed" not in stack.log()
        stack.start("worker", SSL_CERT_FILE=str(tmp_path / "absent"))
        eventually(lambda: "certificate verify failed" in stack.log())
