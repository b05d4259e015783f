import html
import re
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest
import requests

from onnxray.db import tables
from onnxray.registry import Registry
from onnxray.settings import Settings
from onnxray.web.app import create_app
from tests.service.samples import dense
from tests.support.servers import eventually
from tests.support.stack import Client, Stack, ok, refused, unique

RULES = list(create_app(Registry(Settings())).url_map.iter_rules())
PAGE = {"Accept": "text/html"}


def routes(service, model):
    """Method and URL of every route of the app, the dashboard's too."""
    values = {"model": model, "ref": "1", "alias": "stable", "target": "tensorrt", "path": "model.onnx"}
    for rule in RULES:
        path = re.sub(r"<(?:[^>]*:)?(\w+)>", lambda match: values.get(match[1], "0"), rule.rule)
        for method in sorted(rule.methods - {"HEAD"}):
            yield rule, method, service.url + path


@pytest.fixture(scope="module")
def secret(service):
    name = unique("secret")
    service.upload(name, dense(), branch="main")
    ok(service.request("PUT", f"/models/{name}/aliases/stable", json={"version": "1"}), 200)
    return name


def test_only_health_signing_in_and_the_client_are_open_without_a_token(service, secret):
    opened = set()
    for rule, method, url in routes(service, secret):
        for headers in ({}, PAGE, {"Authorization": "Bearer onnxray_wrong"}, {"Cookie": "onnxray_session=x"}):
            response = requests.request(method, url, headers=headers, allow_redirects=False, timeout=60)
            if response.status_code != 401 and not response.headers.get("Location", "").startswith(
                "/sign-in?"
            ):
                opened.add(rule.endpoint)
    style_sheets_and_scripts = {endpoint for endpoint in opened if endpoint.endswith((".static", ".asset"))}
    assert opened - style_sheets_and_scripts == {
        "health.healthz",
        "health.readyz",
        "sessions.sign_in",
        "sessions.sign_out",
        "client_file.download",
    }
    assert len(RULES) > 40


def test_a_model_outside_the_pattern_looks_absent_on_every_route(service, secret):
    own = unique("own")
    limited = service.client("admin", f"nothing,{own[:-1]}?")
    limited.upload(own, dense(), branch="main")
    absent = unique("secret")
    for (rule, method, url), (*_, other) in zip(
        routes(service, secret), routes(service, absent), strict=True
    ):
        if method == "OPTIONS" or rule.endpoint.startswith("sessions."):
            continue
        body = (
            {"reason": "x"}
            if "acceptances" in url
            else {"version": "1"}
            if "aliases" in url
            else {"forbid": []}
        )
        hidden, missing = (limited.request(method, each, json=body) for each in (url, other))
        if "model" in rule.arguments:
            assert hidden.status_code == missing.status_code and hidden.status_code in (403, 404), url
        else:
            assert secret not in hidden.text, url
    for path in ("/models", "/versions", "/versions?op_type=MatMul", "/versions?branch=main&limit=1"):
        page = limited.get(path)
        assert (page["total"], len(page["items"]), page["next"]) == (1, 1, None)
    for path in ("/models?q=secret", "/versions?q=secret"):
        assert limited.get(path)["total"] == 0
    assert limited.get("/versions", target="ort-cpu-1.20", verdict="runs")["total"] == 1
    for base, head in [(secret, own), (own, secret)]:
        refused(limited.request("GET", "/diff", params={"base": base, "head": head}), 404, "model_not_found")
        assert limited.request("GET", f"{service.url}/diff?base={base}@1&head={head}@1").status_code == 404
    refused(limited.send(secret, dense()), 403, "model_not_allowed")
    refused(limited.request("PUT", "/targets/npu", json={"ops": ["Relu"]}), 403, "model_not_allowed")
    assert service.get(f"/models/{secret}")["aliases"] == {"stable": "1"}


@pytest.mark.parametrize(
    ("pattern", "visible"), [("secret-*", 1), ("SECRET-*", 0), ("secret", 0), ("s.cret-*", 0)]
)
def test_a_pattern_matches_whole_names_in_their_case(service, secret, pattern, visible):
    assert service.client("read", pattern).get("/models", q=secret)["total"] == visible


def test_each_scope_reaches_no_further_than_it_should(service, secret):
    reader, writer = service.client("read"), service.client("write")
    for _, method, url in routes(service, secret):
        if "/api/" not in url or method in ("GET", "OPTIONS") or url.endswith("/check"):
            continue
        refused(reader.request(method, url), 403, "insufficient_scope")
        if "/targets/" in url or (method == "DELETE" and url.endswith((secret, "/versions/1"))):
            refused(writer.request(method, url), 403, "insufficient_scope")
    assert writer.upload(unique(), dense())["status"] == "succeeded"
    ok(reader.request("POST", f"/models/{secret}/versions/1/check", data="forbid: [dead_node]"), 200)


def test_a_large_upload_without_a_token_is_told_so(service, name):
    refused(Client(service.url).send(name, dense() + bytes(50_000_000)), 401, "token_required")


def test_tokens_are_managed_from_the_command_line(service, name):
    created = service.run("token", "create", name, "--scope", "write", "--models", "a-*, b")
    token = created.stdout.strip()
    assert Client(service.url, token).get("/models")["total"] == 0
    listed = service.run("token", "list").stdout
    assert re.search(rf"{name} +write +a-\*,b ", listed)
    assert "There is a token called" in service.run("token", "create", name).stderr
    with service.registry.database.read() as connection:
        stored = str(connection.exec_driver_sql("SELECT * FROM tokens").all())
    assert name in stored and name in service.log()
    assert token.removeprefix("onnxray_") not in stored + listed + service.log() + created.stderr
    assert service.run("token", "revoke", name).returncode == 0
    refused(Client(service.url, token).request("GET", "/models"), 401, "invalid_token")


def csrf_token(page):
    return html.unescape(re.search(r'name="csrf_token"[^>]*value="([^"]+)"', page.text)[1])


def sign_in(browser, service, token, following="/"):
    url = f"{service.url}/sign-in?next={following}"
    form = {"token": token, "csrf_token": csrf_token(browser.get(url))}
    return browser.post(url, data=form, allow_redirects=False)


def test_a_browser_session(service, name):
    with requests.Session() as browser:
        token, upload = service.token("write"), f"{service.url}/api/v1/models/{name}/versions"
        assert browser.post(f"{service.url}/sign-in", data={"token": token}).status_code == 403
        assert sign_in(browser, service, "wrong").status_code == 401
        before = browser.cookies["onnxray_session"]
        signed_in = sign_in(browser, service, f" {token}\n", "/models/a")
        cookie = browser.cookies["onnxray_session"]
        assert (signed_in.status_code, signed_in.headers["Location"]) == (303, "/models/a")
        assert cookie != before and re.search("HttpOnly.*SameSite=Lax", signed_in.headers["Set-Cookie"])

        proof = {"X-CSRF-Token": csrf_token(browser.get(f"{service.url}/sign-in"))}
        ok(browser.get(f"{service.url}/api/v1/models"), 200)
        refused(browser.post(upload, data=dense()), 403, "csrf_failed")
        refused(browser.post(upload, data=dense(), headers={"X-CSRF-Token": "é"}), 403, "csrf_failed")
        foreign = proof | {"Origin": "https://elsewhere.example"}
        refused(browser.post(upload, data=dense(), headers=foreign), 403, "origin_not_allowed")
        ok(browser.post(upload, data=dense(), headers=proof | {"Origin": service.url}), 202)

        browser.post(f"{service.url}/sign-out", headers=proof)
        stolen = requests.get(f"{service.url}/api/v1/models", cookies={"onnxray_session": cookie}, timeout=60)
        refused(stolen, 401, "token_required")


@pytest.mark.parametrize(
    "following", ["//elsewhere.example", "/%5Celsewhere.example", "https://elsewhere.example", "/%09/a"]
)
def test_signing_in_never_leads_to_another_site(service, following):
    with requests.Session() as browser:
        assert sign_in(browser, service, service.token("read"), following).headers["Location"] == "/"


def test_revoking_a_token_ends_its_sessions(service, name):
    with requests.Session() as browser:
        sign_in(browser, service, service.run("token", "create", name).stdout)
        ok(browser.get(f"{service.url}/api/v1/models"), 200)
        service.run("token", "revoke", name)
        refused(browser.get(f"{service.url}/api/v1/models"), 401, "token_required")


def test_a_session_runs_out(service):
    with requests.Session() as browser:
        sign_in(browser, service, service.token("read"))
        with service.registry.database.write() as connection:
            connection.execute(tables.sessions.update().values(expires_at=datetime.now(UTC)))
        refused(browser.get(f"{service.url}/api/v1/models"), 401, "token_required")


def test_serve_beyond_loopback_needs_a_token(tmp_path):
    with closing(Stack(tmp_path)) as stack:
        stack.wait_until_up(stack.start("serve", "--host", "0.0.0.0", "--port", str(stack.port)))
        refused(stack.request("GET", "/models"), 401, "token_required")
        assert "onnxray token create" in stack.log()


def test_serve_on_loopback_is_open_to_this_machine_only(tmp_path):
    with Stack(tmp_path) as stack:
        for host in ("localhost", f"localhost:{stack.port}", f"[::1]:{stack.port}"):
            ok(stack.request("GET", "/models", headers={"Host": host}), 200)
        for host in ("elsewhere.example", "localhost.elsewhere.example", "local host"):
            refused(stack.request("GET", "/models", headers={"Host": host}), 403, "host_not_allowed")
        for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1"):
            sent = stack.request("POST", "/models/a/versions", data=dense(), headers={"Origin": origin})
            refused(sent, 403, "origin_not_allowed")
        assert stack.get("/models")["total"] == 0


def test_behind_a_proxy_under_a_prefix(tmp_path):
    public = "https://tools.example/onnxray"
    with Stack(tmp_path, public_url=public + "/") as stack:
        refused(stack.request("GET", "/models"), 401, "token_required")  # Although it listens on loopback.
        client = stack.client("write")
        for prefix in ("", "/onnxray"):  # The proxy cuts it off, or leaves it.
            url = f"{stack.url}{prefix}/api/v1/models/a/versions"
            response = client.request("POST", url, data=dense(), headers={"Origin": "https://tools.example"})
            assert response.headers["Location"].startswith(f"{public}/api/v1/models/a/versions/")
        assert client.get("/versions", limit=1)["next"].startswith(f"{public}/api/v1/versions?")
        assert client.get(f"{stack.url}/openapi.json")["servers"] == [{"url": "/onnxray"}]
        asked = stack.request("GET", f"{stack.url}/onnxray/models/a", headers=PAGE, allow_redirects=False)
        assert asked.headers["Location"] == "/onnxray/sign-in?next=/models/a"
        form = stack.request("GET", f"{stack.url}/onnxray/sign-in")
        assert re.search("Secure.*Path=/onnxray", form.headers["Set-Cookie"])
        assert not re.search(r'(href|src|action)="/(?!onnxray/)', form.text)


@pytest.mark.parametrize(("hops", "root"), [(0, None), (1, "https://tools.example/x")])
def test_forwarded_headers_count_only_when_trusted(tmp_path, hops, root):
    stack = Stack(tmp_path, trusted_proxies=hops)
    try:
        stack.run("migrate")
        stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
        # Only `serve` is ever open by itself.
        refused(stack.request("GET", "/models"), 401, "token_required")
        names = {"Proto": "https", "Host": "tools.example", "Prefix": "/x", "For": "192.0.2.7"}
        headers = {f"X-Forwarded-{name}": value for name, value in names.items()}
        response = stack.client("write").request("POST", "/models/a/versions", data=dense(), headers=headers)
        assert response.headers["Location"] == f"{root or stack.url}/api/v1/models/a/versions/1"
        (line,) = eventually(lambda: stack.events("POST /api/v1/models/a/versions"))
        assert line["client"] == ("192.0.2.7" if hops else "127.0.0.1")
    finally:
        stack.close()


def test_the_web_process_never_imports_onnx():
    script = "import sys, onnxray.web.server, onnxray.cli.server_commands as roles\n"
    script += "roles.openapi.callback(); sys.exit('onnx' in sys.modules or 'onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0
