"""The client's own HTTP: certificates, proxies, redirects and early refusals."""

import contextlib
import itertools
import os
import select
import socket
import ssl
import subprocess

import pytest

from onnxray.client.errors import RequestError
from onnxray.client.service import Client
from onnxray.client.transport import Body
from onnxray.client.uploads import UploadBody
from onnxray.modelfile import wire
from onnxray.modelfile.locations import local_data_files
from tests.cli.code_host import QuietHandler, serving
from tests.support.builders import external
from tests.support.servers import program


class Echo(QuietHandler):
    def do_GET(self):
        if self.path.endswith("/moved"):
            return self.answer(302, {}, Location="/api/v1/here")
        if self.path == "/cut":
            return self.answer(200, {}, **{"Content-Length": 100})
        if self.path.endswith("/busy"):
            return self.answer(429, {}, **{"Retry-After": 3})
        self.answer(200, {"target": self.path, "headers": dict(self.headers)})

    def do_PUT(self):
        self.answer(200, {"sum": sum(self.rfile.read(int(self.headers["Content-Length"])))})

    def do_POST(self):
        self.answer(413, {"code": "limit_exceeded", "detail": "Too large."})


class Proxy(Echo):
    """It answers a plain request itself, and opens tunnels to loopback alone."""

    def do_CONNECT(self):
        self.tunnels.append(dict(self.headers))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as upstream:
            self.send_response(200)
            self.end_headers()
            relay(self.connection, upstream)


def relay(near, far):
    """One thread does both directions, since two may not share a TLS socket. A read takes a whole TLS record."""
    with contextlib.suppress(OSError):
        while True:
            for source in select.select([near, far], [], [])[0]:
                if not (chunk := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(chunk)


def echoed(url, token="secret"):
    return Client(url, token, retries=0).fetch(["target"], "GET", "/here")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in (
        "http_proxy",
        "https_proxy",
        "all_proxy",
        "no_proxy",
        "requests_ca_bundle",
        "curl_ca_bundle",
    ):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def plain():
    with serving(Echo) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def secure(tmp_path):
    """The address of a server whose certificate, ca.pem, nobody trusts."""
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [program("openssl"), *command.split(), *names], cwd=tmp_path, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with serving(Echo, context) as port:
        yield f"https://127.0.0.1:{port}"


def test_a_private_authority(secure, tmp_path, monkeypatch, capsys):
    with pytest.raises(RequestError, match="REQUESTS_CA_BUNDLE"):
        Client(secure, None, retries=3).request("GET", "/here")
    assert "Retry" not in capsys.readouterr().err
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(RequestError, match=r"absent\.pem cannot be read"):
        echoed(secure)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert echoed(secure)["headers"]["Authorization"] == "Bearer secret"


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_a_proxy_and_its_exceptions(plain, monkeypatch, variable):
    with serving(Proxy) as port:
        monkeypatch.setenv(variable, f"http://a:b@127.0.0.1:{port}")
        proxied = echoed(plain)
        assert proxied["target"] == f"{plain}/api/v1/here"
        assert proxied["headers"]["Proxy-Authorization"] == "Basic YTpi"
        for exception in ("example.com,127.0.0.1", "127.0.0.0/8", "*"):
            monkeypatch.setenv("NO_PROXY", exception)
            assert echoed(plain)["target"] == "/api/v1/here"


def test_a_tunnel_keeps_each_secret_from_the_other_party(secure, tmp_path, monkeypatch):
    monkeypatch.setattr(Proxy, "tunnels", [], raising=False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with serving(Proxy) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"a:b@127.0.0.1:{port}")
        assert "Proxy-Authorization" not in echoed(secure)["headers"]
    (tunnel,) = Proxy.tunnels
    assert tunnel["Proxy-Authorization"] == "Basic YTpi" and "Authorization" not in tunnel


def test_a_secure_service_behind_a_secure_proxy(secure, tmp_path, monkeypatch):
    monkeypatch.setattr(Proxy, "tunnels", [], raising=False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    body = bytes(range(256)) * 20_000
    with serving(Proxy, context) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"https://127.0.0.1:{port}")
        assert echoed(secure)["headers"]["Authorization"] == "Bearer secret"
        answer = Client(secure, None, retries=0).fetch(["sum"], "PUT", "/here", body=Body(body, "text/plain"))
    assert answer["sum"] == sum(body) and len(Proxy.tunnels) == 2


def test_netrc_applies_only_without_a_token(plain, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert echoed(plain, None)["headers"]["Authorization"] == "Basic YTpi"
    assert echoed(plain)["headers"]["Authorization"] == "Bearer secret"


def test_a_redirect_is_not_followed(plain):
    with pytest.raises(RequestError, match="redirects to /api/v1/here"):
        Client(plain, "secret", retries=0).request("GET", "/moved")


def test_a_refusal_in_the_middle_of_a_body_is_read(plain):
    with pytest.raises(RequestError, match="Too large"):
        Client(plain, None, retries=0).request("POST", "/here", body=Body(bytes(32 << 20), "text/plain"))


def test_a_download_that_is_cut_off_can_be_retried(plain):
    with pytest.raises(RequestError, match="cut off") as raised:
        list(Client(plain, None).http.download(f"{plain}/cut", seconds=60))
    assert raised.value.is_retryable


def test_pauses_double_and_are_never_shorter_than_the_server_asks(plain, monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    monkeypatch.setattr("random.uniform", min)
    with pytest.raises(RequestError, match="429"):
        Client(plain, None, retries=9).request("GET", "/busy")
    assert pauses == [3, 3, 3, 4, 8, 16, 32, 60, 60]


def test_a_model_beyond_2_gib_is_streamed_with_its_data_file(tmp_path):
    """The weight that names the data file comes after one of 2.1 GB, which is a hole in the file."""
    inline = 2**31 + 5
    last = wire.delimited(5, external("w", [1], location="w.bin").SerializeToString())
    tensor = b"\x4a" + wire.encode_varint(inline)  # raw_data
    graph = b"\x2a" + wire.encode_varint(len(tensor) + inline) + tensor  # initializer
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(b"\x08\x08\x3a" + wire.encode_varint(len(graph) + inline + len(last)) + graph)
        file.seek(inline, os.SEEK_CUR)
        file.write(last)
    (tmp_path / "w.bin").write_bytes(bytes(4))

    form = UploadBody({"model.onnx": tmp_path / "model.onnx"}, local_data_files(tmp_path / "model.onnx"))
    assert form.file_bytes == (tmp_path / "model.onnx").stat().st_size + 4
    assert max(map(len, itertools.islice(form, 5))) <= 1 << 20
