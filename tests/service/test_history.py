import csv
import io

import pytest

from onnxray.registry import Access, Catalog, search
from onnxray.registry.records import Window
from onnxray.registry.runs.history import whole_history
from tests.service.samples import damaged, dense, digest, tarred, with_data
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique


@pytest.fixture(scope="module")
def family(service):
    """A client that sees two models: A with versions 1, 2 and 3 (failed), then B with rc-1.5."""
    prefix = unique("family")
    a, b = f"{prefix}-encoder", f"{prefix}-decoder"
    service.upload(a, dense(), branch="main", commit="ABCDEF0123456", tag=["team=search", "gpu=yes"])
    service.upload(a, dense(8, "Tanh"), branch="feature/wider", commit="abcdef0999999", tag="team=ads")
    service.upload(a, dense()[:-40], branch="main")
    service.upload(b, dense(activation="Swirl", domain="acme"), version="rc-1.5", branch="main")
    return service.client("read", f"{prefix}-*"), a, b


def labels(client, path="/versions", **params):
    return [version["version"] for version in client.items(path, **params)]


def test_models_are_listed_newest_first(family):
    client, a, b = family
    listed = client.items("/models", limit=1)
    assert [(each["name"], each["version_count"], each["latest"]["version"]) for each in listed] == [
        (b, 1, "rc-1.5"),
        (a, 3, "3"),
    ]
    assert [each["name"] for each in client.items("/models", q="ENCOD")] == [a]
    assert client.get("/models", q="%")["total"] == 0
    assert client.get(f"/models/{a}") == listed[1]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, ["rc-1.5", "3", "2", "1"]),
        ({"branch": "", "q": ""}, ["rc-1.5", "3", "2", "1"]),
        ({"status": "failed"}, ["3"]),
        ({"status": "queued"}, []),
        ({"branch": "main", "status": "succeeded"}, ["rc-1.5", "1"]),
        ({"commit": "abcdef0"}, ["2", "1"]),
        ({"commit": "abcdef0123456"}, ["1"]),
        ({"tag": "team"}, ["2", "1"]),
        ({"tag": ["team=search", "gpu=yes"]}, ["1"]),
        ({"tag": ["team=ads", "gpu=yes"]}, []),
        ({"q": "Decod"}, ["rc-1.5"]),
        ({"q": "encoder wider"}, ["2"]),
        ({"q": "1.5"}, ["rc-1.5"]),
        ({"op_type": "MatMul"}, ["rc-1.5", "2", "1"]),
        ({"op_type": ["MatMul", "ai.onnx::Tanh"]}, ["2"]),
        ({"op_type": "MatMul", "branch": "main"}, ["rc-1.5", "1"]),
        ({"finding": "custom_operator"}, ["rc-1.5"]),
        ({"target": "ort-cpu-1.20", "verdict": "blocked"}, ["rc-1.5"]),
        ({"target": "ort-cpu-1.20", "verdict": "runs"}, ["2", "1"]),
        ({"until": "2020-01-01"}, []),
    ],
)
def test_search(family, params, expected):
    client, *_ = family
    assert labels(client, limit=1, **params) == expected
    assert client.get("/versions", limit=1, **params)["total"] == len(expected)
    assert labels(client, offset=1, **params) == expected[1:]


def test_search_reads_every_word_to_its_end(service):
    name, commit = unique(), "9fceb02d0ae598e95dc970b74767f19372d61af8"
    many, wider = " ".join(f"w{number}" for number in range(70)), dense(8)
    service.upload(name, dense(), version="nightly20250115", branch="efficientnetb7", commit=commit)
    for branch in ("efficientnetb0", "stabilization2"):
        service.upload(name, wider, version="nightly20250620", branch=branch, tag=f"note={many}")
    january, june = ["nightly20250115"], ["nightly20250620"]
    for words, expected in [
        ("EfficientNetB7", january),
        ("efficientnetb", june + january),
        ("efficientnetb70", []),
        ("nightly20250115", january),
        ("nightly202506", june),
        ("stabilization2", june),
        ("stabilization3", []),
        ("w69", june),
        (commit, january),
        (commit[:13].upper(), january),
        (commit[:-1] + "0", []),
    ]:
        assert labels(service, f"/models/{name}/versions", q=words) == expected, words


def test_search_by_time_honours_the_offset(family):
    client, a, _ = family
    moment = client.get(f"/models/{a}/versions/2")["created_at"]
    assert labels(client, f"/models/{a}/versions", since=moment) == ["3", "2"]
    assert labels(client, f"/models/{a}/versions", until=moment) == ["1"]
    assert labels(client, f"/models/{a}/versions?since={moment[:-1]}+01:00") == ["3", "2", "1"]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("target=tensorrt", "together"),
        ("target=tensort&verdict=runs", "Did you mean tensorrt?"),
        ("finding=dead_nodes", "Did you mean dead_node?"),
        ("since=yesterday", "2026-01-31"),
    ],
)
def test_a_search_that_could_never_match_is_an_error(service, query, words):
    assert words in refused(service.request("GET", f"/versions?{query}"), 422, "invalid_parameter")


def test_a_count_that_stopped_early_says_so(service, family, monkeypatch):
    monkeypatch.setattr(search, "MOST_COUNTED", 2)
    catalog = Catalog(service.registry, Access())
    page = catalog.versions(family[1], search.VersionQuery(q="encoder"), Window(1))
    assert (page.total, page.total_complete) == (2, False)


def test_paging_is_not_disturbed_by_a_new_upload(service, name):
    for _ in range(3):
        service.upload(name, dense())
    first = service.get(f"/models/{name}/versions", limit=2)
    service.upload(name, dense())
    assert labels(service, first["next"]) == ["1"]


def test_figures_over_time(family):
    client, a, _ = family
    points = client.items(f"/models/{a}/history")
    assert [(each["version"], each["parameter_count"], each["macs"]) for each in points] == [
        ("2", 64, 64),
        ("1", 32, 32),
    ]
    response = client.request("GET", f"/models/{a}/history?format=csv&limit=1")
    (row,) = csv.DictReader(io.StringIO(response.text))
    assert (row["version"], row["weight_bytes"], row["macs_complete"], row["dims"]) == (
        "2",
        "256",
        "true",
        "batch=1",
    )
    assert client.request("GET", response.links["next"]["url"]).text.splitlines()[1].startswith("1,")


def test_the_whole_history_goes_past_its_first_page(service, name):
    for _ in range(3):
        service.upload(name, dense())
    whole = whole_history(Catalog(service.registry, Access()), name, search.VersionQuery(), Window(2))
    assert ([each.version for each in whole.items], whole.next) == (["3", "2", "1"], None)


def test_csv_holds_no_formula(service, name):
    service.upload(name, dense(), branch='=HYPERLINK("x")', commit="a;@SUM(1)\n+1")
    (row,) = csv.DictReader(io.StringIO(service.request("GET", f"/models/{name}/history?format=csv").text))
    assert (row["branch"], row["commit"]) == ('\'=HYPERLINK("x")', "a;'@SUM(1)\\n+1")


def test_an_alias_moves_and_protects_its_version(service, owner):
    versions, alias = f"{owner.url}/versions", f"{owner.url}/aliases/production"
    owner.upload(dense())
    owner.upload(dense())
    assert ok(service.request("PUT", alias, data='{"version": 1}'), 200)["version"] == "1"
    assert service.get(f"{versions}/production")["aliases"] == ["production"]
    assert "production" in refused(service.request("DELETE", f"{versions}/1"), 409, "version_has_alias")
    ok(service.request("PUT", alias, json={"version": "latest"}), 200)
    assert service.get(owner.url)["aliases"] == {"production": "2"}
    assert [each["version"] for each in service.items(f"{owner.url}/aliases")] == ["2"]
    ok(service.request("DELETE", f"{versions}/1"), 204)
    ok(service.request("DELETE", alias), 204)
    refused(service.request("GET", f"{versions}/production"), 404, "version_not_found")
    refused(service.request("DELETE", alias), 404, "alias_not_found")


def test_a_ref_is_never_ambiguous(service, owner):
    def put(alias, **body):
        return service.request("PUT", f"{owner.url}/aliases/{alias}", json=body)

    owner.upload(dense())
    owner.upload(damaged())
    ok(put("stable", version="1"), 200)
    refused(put("2", version="1"), 409, "name_taken")
    refused(put("latest", version="1"), 422, "invalid_name")
    refused(put("beta", version="2"), 409, "analysis_failed")
    refused(put("beta", label="1"), 422, "unknown_parameter")
    refused(owner.send(dense(), version="stable"), 409, "name_taken")


def test_a_version_is_completed_under_its_label_and_keeps_its_details(owner):
    content, data = with_data("w.bin")
    owner.upload(content, version="1.0", commit="abcdef1", branch="main", tag="team=search")
    ok(owner.request("PUT", "/aliases/production", json={"version": "1.0"}), 200)
    whole = owner.upload(content, data, version="1.0")
    assert owner.summary(whole)["file_bytes"] == len(content) + 8 * 4 * 4
    details = [whole[key] for key in ("commit", "branch", "tags", "aliases")]
    assert details == ["abcdef1", "main", {"team": "search"}, ["production"]]
    refused(owner.send(dense(), version="1.0"), 409, "version_exists")


def test_only_the_files_that_a_model_refers_to_count(owner):
    content, data = with_data("w.bin")
    packed = tarred({"net.onnx": content, **data, "tokenizer.json": bytes(500_000)})
    version = ok(owner.request("POST", "/versions?wait=120", data=packed), 201)
    assert owner.summary(version)["file_bytes"] == len(content) + 8 * 4 * 4


def test_a_file_is_stored_once_and_goes_with_its_last_user(service, name):
    content, other = dense(), unique()
    service.upload(name, content)
    service.upload(other, content)
    ok(service.request("DELETE", f"/models/{name}/versions/1"), 204)
    assert service.request("GET", f"/models/{other}/versions/1/files/model.onnx").content == content
    assert service.get(f"/models/{name}")["latest"] is None
    ok(service.request("DELETE", f"/models/{other}"), 204)
    eventually(lambda: digest(content) not in service.stored_digests())
    assert service.get("/versions", q=other)["total"] == 0


def test_deleting_a_version_ends_its_analysis(service, name):
    with service.holding():
        ok(service.send(name, dense(note="fault:hold")), 202)
        child = service.held_child()
        ok(service.request("DELETE", f"/models/{name}"), 204)
        child.wait(60)
    refused(service.request("GET", f"/models/{name}"), 404, "model_not_found")
