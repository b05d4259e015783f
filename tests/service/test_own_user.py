"""Who gets in without a token, on a shared machine and behind a real proxy."""

import os
import pwd
import socket
import subprocess
from contextlib import closing

import pytest

from onnxray.web.own_user import Endpoint, is_own_by_kernel_table, is_own_by_processes
from tests.service.samples import dense
from tests.support.nginx import Nginx
from tests.support.servers import program
from tests.support.stack import Client, Stack, ok, refused

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
both_ways = pytest.mark.parametrize("is_own", [is_own_by_kernel_table, is_own_by_processes])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("own-user")) as stack:
        yield stack


@pytest.fixture
def as_nobody():
    if os.geteuid():
        pytest.skip("Starting a process as another user needs root.")
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/", "env": {}}


def test_another_user_needs_a_token(served, as_nobody):
    def status(*options, **user):
        command = [program("curl"), "-s", "--noproxy", "*", "-w", "%{http_code}", *options]
        return subprocess.check_output([*command, f"{served.url}/api/v1/models"], text=True, **user)[-3:]

    assert status() == "200"
    assert status(**as_nobody) == "401"
    assert status("-H", f"Authorization: Bearer {served.token('read')}", **as_nobody) == "200"


@pytest.mark.parametrize("extra", ["", "proxy_http_version 1.1;", "proxy_set_header Host $http_host;"])
def test_a_bare_proxy_of_the_same_user_lets_nobody_in(served, extra):
    with Nginx(served.url, f"location / {{ proxy_pass http://127.0.0.1:8000; {extra} }}") as proxy:
        detail = refused(Client(proxy.url).request("GET", "/models", verify=False), 401, "token_required")
        assert "not through a proxy" in detail
        assert 'name="token"' in Client(proxy.url).request("GET", f"{proxy.url}/sign-in", verify=False).text
        ok(Client(proxy.url, served.token("read")).request("GET", "/models", verify=False), 200)
        ok(served.request("GET", "/models"), 200)


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "Via"])
def test_a_proxy_is_known_by_its_headers(served, header):
    refused(served.request("GET", "/models", headers={header: "x"}), 401, "token_required")


def endpoints(accepted):
    return Endpoint(*accepted.getpeername()[:2]), Endpoint(*accepted.getsockname()[:2])


@both_ways
def test_our_own_connection_is_known_only_while_it_is_open(is_own):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            accepted = server.accept()[0]
            assert is_own(*endpoints(accepted))
        with accepted:
            assert not is_own(*endpoints(accepted))


@both_ways
def test_another_users_connection_is_not_ours(is_own, as_nobody):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with subprocess.Popen([program("curl"), "-s", url], **as_nobody), server.accept()[0] as accepted:
            assert not is_own(*endpoints(accepted))


@pytest.mark.parametrize(
    "settings", [{}, {"public_url": "https://tools.example"}, {"trusted_proxies": 1}], ids=str
)
def test_open_access_answers_to_no_strange_name(tmp_path, settings):
    with closing(Stack(tmp_path, auth="open", **settings)) as stack:
        stack.run("migrate")
        stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
        for host in ("localhost", "192.0.2.7:8000", *(["tools.example"] if "public_url" in settings else [])):
            ok(stack.request("GET", "/models", headers={"Host": host}), 200)
        strange = {"Host": "elsewhere.example", "X-Forwarded-Host": "localhost"}
        refused(stack.request("GET", "/models", headers=strange), 403, "host_not_allowed")


def test_the_manuals_proxy_sets_the_headers_that_may_be_trusted(tmp_path):
    with closing(Stack(tmp_path, trusted_proxies=1)) as stack, Nginx(stack.url) as proxy:
        stack.run("migrate")
        stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
        own = {"X-Forwarded-Host": "elsewhere.example", "X-Forwarded-Prefix": "/x"}
        client = Client(proxy.url, stack.token())
        answer = client.request("POST", "/models/a/versions", data=dense(), headers=own, verify=False)
        assert answer.headers["Location"] == f"{proxy.url}/api/v1/models/a/versions/1"
