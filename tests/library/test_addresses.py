"""Models at https:// and hf:// addresses, from servers that the tests start."""

import hashlib
import json
import os
import ssl
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
from click.testing import CliRunner

import onnxray
from onnxray.cli.main import cli
from tests.cli.code_host import QuietHandler, serving
from tests.service.samples import with_data
from tests.support.servers import program

COMMIT = "c0" * 20
LOCATION = "weights/w #1.bin"


def handler(files, requests):
    """Serves the files by path, with the headers that the Hub adds. A string is where to redirect to."""

    class Files(QuietHandler):
        def do_GET(self):
            requests.append(SimpleNamespace(path=self.path, headers=self.headers))
            found = files.get(unquote(self.path.partition("?")[0]))
            headers = {"X-Repo-Commit": COMMIT}
            if found is None:
                status, content, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            elif isinstance(found, str):
                status, content, headers["Location"] = 302, b"", found
            else:
                status, content, headers["ETag"] = 200, found, f'"{hashlib.sha1(found).hexdigest()}"'
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[:-9] if "broken" in self.path else content)

        do_HEAD = do_GET

    return Files


@pytest.fixture
def site(tmp_path, monkeypatch):
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [program("openssl"), *command.split(), *names], cwd=tmp_path, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    content, data = with_data(LOCATION)
    files, requests = {"/v1/model.onnx": content, f"/v1/{LOCATION}": data[LOCATION]}, []
    with serving(handler(files, requests), context) as port:
        weight = np.frombuffer(data[LOCATION], np.float32).reshape(8, 4)
        yield SimpleNamespace(url=f"https://127.0.0.1:{port}", files=files, requests=requests, weight=weight)


def test_a_model_comes_with_its_data_file(site):
    x = np.ones((1, 8), np.float32)
    run = onnxray.run(f"{site.url}/v1/model.onnx?key=a", {"x": x, "y": x @ site.weight})
    assert run.expected.relative_error < 1e-6
    assert [each.path for each in site.requests] == ["/v1/model.onnx?key=a", "/v1/weights/w%20%231.bin?key=a"]


@pytest.mark.parametrize(
    "line",
    [
        "analyze URL",
        "diff URL URL",
        "run URL --against URL",
        "check URL --baseline URL --against URL --policy policy.yaml --markdown out.md",
        "fix URL -o out.onnx",
    ],
)
def test_every_local_command_takes_an_address_and_shows_no_secret(site, tmp_path, line):
    (tmp_path / "policy.yaml").write_text("run: {against: old}")
    address = site.url.replace("//", "//me:secret@") + "/v1/model.onnx?key=secret"
    result = CliRunner().invoke(cli, line.replace("URL", address).split())
    assert result.exit_code == 0, result.output
    assert "secret" not in result.output + "".join(path.read_text() for path in tmp_path.glob("*.md"))


@pytest.mark.parametrize("location", ["absent.bin", "../outside.bin"])
def test_a_data_file_that_is_absent_or_outside_is_a_finding(site, location):
    site.files["/v1/other.onnx"] = with_data(location)[0]
    report = onnxray.analyze(f"{site.url}/v1/other.onnx")
    assert "missing_external_data" in [finding.code for finding in report.findings]
    assert not any("outside" in each.path for each in site.requests)


@pytest.mark.parametrize(
    ("path", "exit_code", "words"),
    [
        ("/absent.onnx", 2, "HTTP 404"),
        ("/plain.onnx", 2, "not https"),
        ("/page.onnx", 3, "not an ONNX model"),
        ("/broken.onnx", 4, "could not be downloaded"),
    ],
)
def test_a_failed_download_names_its_cause(site, path, exit_code, words):
    site.files["/plain.onnx"] = site.url.replace("https", "http") + "/v1/model.onnx"
    site.files |= {"/page.onnx": b"<html>Sign in</html>", "/broken.onnx": site.files["/v1/model.onnx"]}
    result = CliRunner().invoke(cli, ["analyze", f"{site.url}{path}?key=secret"])
    assert (result.exit_code, words in result.output, "secret" in result.output) == (exit_code, True, False)


def test_only_a_trusted_https_server_is_asked(site, monkeypatch):
    with pytest.raises(ValueError, match="hf:// or https://"):
        onnxray.analyze(site.url.replace("https", "http") + "/v1/model.onnx")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with pytest.raises(OSError, match="certificate"):
        onnxray.analyze(f"{site.url}/v1/model.onnx")
    assert not site.requests


def test_the_hub_gives_the_data_file_of_the_same_commit_and_is_sent_nothing_else(tmp_path):
    content, data = with_data("w.bin")
    wanted = {
        "/me/net/resolve/v2/onnx/model.onnx": content,
        f"/me/net/resolve/{COMMIT}/onnx/w.bin": data["w.bin"],
    }
    requests = []
    with serving(handler(wanted, requests)) as port:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }

        def analyze(address):
            # The library reads its endpoint when it is imported.
            command = [sys.executable, "-m", "onnxray.cli", "analyze", address, "--json"]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        report = json.loads(analyze("hf://me/net@v2/onnx/model.onnx").stdout)
        assert {each.path for each in requests} == set(wanted)
        absent = analyze("hf://me/net/absent.onnx")
    assert report["summary"]["file_bytes"] == len(content) + 8 * 4 * 4
    assert not any(word in each.headers["User-Agent"] for each in requests for word in ("torch/", "agent/"))
    assert absent.returncode == 2 and "no such file" in absent.stderr


@pytest.mark.parametrize("address", ["hf://me/net", "hf://me/net/../other/model.onnx"])
def test_a_hub_address_needs_a_plain_path(address):
    with pytest.raises(ValueError, match="OWNER/REPO/PATH"):
        onnxray.analyze(address)
