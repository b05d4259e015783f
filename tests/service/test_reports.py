import msgspec
import onnx
import pytest
from onnx.helper import make_function, make_node, make_opsetid

from onnxray.analysis import analyze
from onnxray.db.tables import report_parts
from onnxray.registry import Access, Catalog
from onnxray.registry.reports.computing import take_snapshot
from onnxray.report import Report
from tests.service.samples import chain, dense
from tests.support.builders import graph, model, value
from tests.support.cases import CASES, EXACT_FINDINGS
from tests.support.real_models import real_model
from tests.support.stack import ok, refused, unique


@pytest.fixture(scope="module")
def links(service):
    return service.upload(unique(), chain(300))["links"]


def ids(service, url, **params):
    return [item["id"] for item in service.items(url, **params)]


@pytest.mark.parametrize("case_name", CASES)
def test_an_awkward_file_gives_its_known_answers(service, name, case_name):
    case = CASES[case_name]()
    response = service.send(name, case.content, case.files, wait=60)
    version = (
        {"status": "failed", "error": response.json()} if response.status_code == 422 else ok(response, 201)
    )
    for path, expected in case.expect.items():
        if path != "findings":
            found = version
            for key in path.split("."):
                found = found[key]
            assert found == expected, path
    if version["status"] == "succeeded":
        links = version["links"]
        codes = {finding["code"] for finding in service.items(links["findings"])}
        assert codes & EXACT_FINDINGS == set(case.expect.get("findings", []))
        on_disk = len(case.content) + sum(map(len, case.files.values()))
        assert sum(service.get(links["size"])["by_category"].values()) == on_disk
        listed = len(service.items(links["nodes"], sort="name"))
        # Only the list has the nodes inside functions.
        assert listed == version["summary"]["node_count"] + (8 if case_name == "local_functions" else 0)
        assert len(service.items(links["tensors"], sort="-dtype")) == service.get(links["tensors"])["total"]


def test_minilm(service, name):
    version = service.upload(name, real_model("minilm"), dim=["batch_size=1", "sequence_length=128"])
    assert (version["summary"]["node_count"], version["summary"]["macs"]) == (637, 1_434_451_968)
    assert sum(service.get(version["links"]["size"])["by_category"].values()) == 90_387_606
    assert sum(each["count"] for each in service.get(version["links"]["structure"])["operators"]) == 637
    assert sum(node["macs"] for node in service.items(version["links"]["nodes"])) == 1_434_451_968
    light = service.request("GET", version["links"]["self"] + "/graph.onnx").content
    assert len(onnx.load_from_string(light).graph.node) == 637 and len(light) < 1_000_000


@pytest.mark.parametrize("published", ["piper-ljspeech", "kokoro-int8"])
def test_a_stored_report_is_the_one_that_the_library_gives(service, name, published):
    assert service.upload(name, real_model(published))["status"] == "succeeded"
    with service.registry.database.read() as connection:
        report = take_snapshot(connection, Catalog(service.registry, Access()).report(name, "1").id).report()
    stored = {section: getattr(report, section) for section in Report.__struct_fields__}
    assert msgspec.json.encode(stored) == msgspec.json.encode(analyze(real_model(published)))


def test_nodes_come_in_pages(service, links):
    page = service.get(links["nodes"], limit=70, offset=30)
    assert ([node["name"] for node in page["items"][:2]], page["total"]) == (
        ["/block.3/n30", "/block.3/n31"],
        300,
    )
    assert ids(service, page["next"]) == list(range(100, 300))
    assert service.get(links["nodes"], offset=300) == {
        "items": [],
        "total": 300,
        "total_complete": True,
        "next": None,
    }


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"op_type": "MatMul"}, range(0, 300, 10)),
        ({"op_type": ["MatMul", "Relu"]}, range(300)),
        ({"op_type": "Conv"}, []),
        ({"module": "block.2"}, range(20, 30)),
        ({"module": "block.2", "op_type": "Relu"}, range(21, 30)),
        ({"q": "/N29"}, [29, *range(290, 300)]),
        ({"q": '"'}, []),
        ({"domain": "ai.onnx", "graph": 0, "dead": "false"}, range(300)),
        ({"dead": "true"}, []),
        ({"sort": "-id"}, range(299, -1, -1)),
        ({"sort": "-macs"}, sorted(range(300), key=lambda index: index % 10 != 0)),
        ({"sort": "name"}, sorted(range(300), key=lambda index: f"/block.{index // 10}/n{index}")),
    ],
)
def test_nodes_are_filtered_and_sorted(service, links, params, expected):
    assert ids(service, links["nodes"], limit=90, **params) == list(expected)


def test_one_node(service, links):
    node = service.get(links["nodes"] + "/290")
    assert (node["op_type"], node["macs"], node["weight_bytes"]) == ("MatMul", 16, 64)
    assert [(each["name"], each["shape"]) for each in node["inputs"]] == [("t290", [1, 4]), ("w290", [4, 4])]
    refused(service.request("GET", links["nodes"] + "/300"), 404, "node_not_found")


def test_nodes_in_functions_are_listed_filtered_and_sorted_with_the_others(service, name):
    body = [make_node("Neg", ["a"], ["b"], "inner")]
    function = make_function("local", "F", ["a"], ["b"], body, [make_opsetid("", 17)])
    calls = [
        make_node("F", ["x"], ["t"], "/a/F", domain="local"),
        make_node("Relu", ["t"], ["y"], "/b /Relu"),
    ]
    main = graph(calls, [value("x", [1])], [value("y", [1])])
    content = model(main, {"": 17, "local": 1}, functions=[function]).SerializeToString()
    nodes = service.upload(name, content)["links"]["nodes"]
    assert service.get(nodes + "/2")["op_type"] == "Neg"
    for _ in ("as stored today", "as earlier releases stored it"):
        assert ids(service, nodes) == [0, 1, 2]
        assert ids(service, nodes, sort="op_type") == [0, 2, 1]
        assert ids(service, nodes, op_type="Neg") == ids(service, nodes, q="inner") == [2]
        assert ids(service, nodes, module="a ") == ids(service, nodes, module=" /a/ ") == [0, 2]
        assert ids(service, nodes, module="b ") == [1]
        with service.registry.database.write() as connection:
            connection.execute(report_parts.delete().where(report_parts.c.name.startswith("all_nodes.")))


def test_tensors(service, links):
    found = service.items(links["tensors"], q="w29", dtype="float32", encoding="raw", sort="-bytes")
    assert [(each["name"], each["bytes"], each["users"]) for each in found] == [("w290", 64, [290])]
    assert service.get(f"{links['tensors']}/{found[0]['id']}") == found[0]
    assert service.get(links["tensors"], kind="initializer")["total"] == 30
    refused(service.request("GET", links["tensors"] + "/30"), 404, "tensor_not_found")


def test_the_oldest_runtime_that_loads_it(service, links):
    assert service.get(links["compatibility"], limit=1)["oldest_ort_version"] == "1.16"


def test_compatibility_names_the_node_that_blocks(service, name):
    links = service.upload(name, dense(activation="Swirl", domain="acme"))["links"]
    listed = {entry["target"]: entry for entry in service.items(links["compatibility"])}
    assert listed["ort-cpu-1.20"]["verdict"] == "blocked" and "issues" not in listed["ort-cpu-1.20"]
    assert service.get(links["compatibility"] + "/ort-cpu-1.20")["issues"][0]["node"] == "/act/Swirl"
    assert "tensorrt" in refused(
        service.request("GET", links["compatibility"] + "/tensort"), 404, "target_not_found"
    )
    assert [each["code"] for each in service.items(links["findings"], severity="warning")] == [
        "custom_operator"
    ]


def test_the_old_report_stays_until_the_new_one_is_stored(service, name):
    with service.holding():
        links = ok(service.send(name, dense(note="fault:hold")), 202)["links"]
    assert service.get(links["self"], wait=60)["summary"]["macs"] == 32
    with service.holding():
        ok(service.request("POST", links["self"] + "/reanalyze", params={"dim": "batch=2"}), 202)
        first = service.held_child()
        assert service.get(links["self"])["summary"]["macs"] == service.items(links["nodes"])[0]["macs"] == 32
        ok(service.request("POST", links["self"] + "/reanalyze", params={"dim": "batch=4"}), 202)
    assert service.get(links["self"], wait=60)["summary"]["macs"] == 128
    first.wait(60)
    assert service.items(links["nodes"])[0]["macs"] == 128
    assert service.upload(name, dense())["summary"]["dims"]["batch"] == 4


def test_errors_have_one_shape(service, links):
    refused(service.request("GET", "/models?q=" + "x" * 9000), 400, "bad_request")
    refused(service.request("GET", "/nothing"), 404, "not_found")
    refused(service.request("GET", "/models/a%00b"), 404, "not_found")
    assert "none" in refused(service.request("GET", links["size"] + "?x=1"), 422, "unknown_parameter")
    assert "limit" in refused(
        service.request("GET", links["nodes"] + "?limit=1001"), 422, "invalid_parameter"
    )
    refused(service.request("GET", links["files"] + "/..%2Fsecret"), 404, "file_not_found")
    wrong_method = service.request("PUT", "/models/a/versions")
    assert "-X POST" in refused(wrong_method, 405, "method_not_allowed")
    assert wrong_method.headers["Allow"] == "GET, HEAD, OPTIONS, POST"
    assert wrong_method.json()["request_id"] == wrong_method.headers["X-Request-Id"]
