"""What needs no browser: every page renders for every awkward file, and reads no more than it shows."""

import pytest

from onnxray.registry.reports.computing import Computation
from onnxray.web.app import create_app
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import TABS, nameless
from tests.support.cases import CASES
from tests.support.stack import ok


@pytest.fixture(scope="module")
def client(stack):
    """The pages in this process, over the stack's data."""
    pages = create_app(stack.registry).test_client()
    headers = stack.client("read").headers | {"Accept": "text/html"}
    return lambda path: pages.get(path, headers=headers)


@one_database
@pytest.mark.parametrize("name", CASES)
def test_every_page_of_an_awkward_file_renders(stack, client, gated, name):
    case = CASES[name]()
    answer = stack.send("awkward", case.content, case.files, version=name, wait=170)
    if answer.status_code == 422:  # Refused by its first bytes, so it has no pages.
        assert client(f"/models/awkward/versions/{name}").status_code == 404
        return
    parts = list(TABS)
    if summary := answer.json()["summary"]:
        nodes = range(min(summary["node_count"], 8))
        parts += ["/changes", "/gate", "/graph/outline", *(f"/graph/node?id={node}" for node in nodes)]
    diffs = [f"/diff?base=gated@1&head=awkward@{name}", f"/diff?base=awkward@{name}&head=gated@1&side=base"]
    for path in (
        "/",
        "/models/awkward",
        *diffs,
        *(f"/models/awkward/versions/{name}{part}" for part in parts),
    ):
        response = client(path)
        assert response.status_code == 200, path
        assert ">None<" not in response.text, path


def test_only_the_graph_and_the_diff_decode_a_whole_report(stack, client, gated, monkeypatch):
    monkeypatch.delattr(Computation, "obtain")
    version = "/models/gated/versions/2"
    for path in ("/", "/models/gated", *(version + part for part in (*TABS, "/gate", "/graph/node?id=0"))):
        assert client(path).status_code == 200, path


@one_database
def test_a_large_model_shows_its_verdict_but_is_compared_only_on_request(stack, client, gated):
    stack.upload("large", nameless(6700))
    ok(
        stack.request(
            "POST", "/models/large/versions/1/check?record=true", data="limits: {node_count: {max: 9}}"
        ),
        200,
    )
    overview = client("/models/large/versions/1").text
    assert "data-on-request" in overview
    assert "Nodes: 20,100; the maximum is 9." in overview
    assert "data-on-request" not in client("/models/gated/versions/2").text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/models/absent", 404, "Its first upload creates it"),
        ("/models/gated/versions/9", 404, "has no version"),
        ("/models/gated/versions/1/size?module=tail", 404, "nothing under the module"),
        ("/models/gated/versions/1/graph/node?id=99", 404, "has no node"),
        ("/models/gated/versions/1/nodes?sort=mac", 422, "Did you mean macs?"),
        ("/diff?base=gated@1&head=absent@1", 404, "There is no model"),
        ("/diff?base=gated@1&head=absent", 404, "gated has no version"),
        ("/diff?base=gated@1&head=gated@%00", 422, "NUL"),
        ("/models/gated/versions/1/graph/node?id=0&target=%00", 422, "NUL"),
    ],
)
def test_a_wrong_address_gets_a_page_that_says_why(client, gated, path, status, words):
    response = client(path)
    assert (response.status_code, response.mimetype) == (status, "text/html")
    assert words in response.text
