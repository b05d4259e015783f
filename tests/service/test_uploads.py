import gzip
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.rig import begin_upload, read_answer
from tests.service.samples import dense, digest, tarred, with_data, zipped
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def post(service, name, **options):
    return service.request("POST", f"/models/{name}/versions", **{"params": {"wait": 60}, **options})


def assert_nothing_stored(service, name):
    refused(service.request("GET", f"/models/{name}"), 404, "model_not_found")
    eventually(lambda: not service.scratch_folders())


@pytest.mark.parametrize(
    "body",
    [
        lambda content: {"data": content},
        lambda content: {"data": content, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        lambda content: {"data": content, "headers": {"Content-Type": "multipart/form-data"}},
        lambda content: {"data": iter([content[:3], content[3:]])},
        lambda content: {"files": {"model": ("model.onnx", content)}},
        lambda content: {"data": gzip.compress(content)},
    ],
    ids=["raw", "called a form", "called multipart", "chunked", "multipart", "gzip"],
)
def test_each_form_of_a_lone_model(service, name, body):
    content = dense()
    response = post(service, name, **body(content))
    version = ok(response, 201)
    assert (version["status"], version["version"], version["sha256"]) == ("succeeded", "1", digest(content))
    assert version["summary"]["file_bytes"] == len(content)
    assert service.get(response.headers["Location"]) == version
    assert service.request("GET", version["links"]["files"] + "/model.onnx").content == content


@pytest.mark.parametrize(
    "form", ["multipart", "bare name", "backslash", "zip", "tar", "tar.gz", "zip in a form"]
)
def test_each_form_of_a_model_with_data(service, name, form):
    content, data = with_data("weights/w.bin")
    weights = data["weights/w.bin"]
    files = {"export/net.onnx": content, "export/weights/w.bin": weights}
    body = {
        "multipart": {"files": [("data", ("weights/w.bin", weights)), ("model", ("net.onnx", content))]},
        "bare name": {"files": [("model", ("net.onnx", content)), ("data", ("w.bin", weights))]},
        "backslash": {"files": [("model", ("a\\net.onnx", content)), ("data", ("weights\\w.bin", weights))]},
        "zip": {"data": zipped(files)},
        "tar": {"data": tarred(files)},
        "tar.gz": {"data": tarred(files, "w:gz")},
        "zip in a form": {"files": {"model": ("export.zip", zipped(files))}},
    }[form]
    version = ok(post(service, name, **body), 201)
    assert version["summary"]["file_bytes"] == len(content) + 8 * 4 * 4
    assert version["finding_counts"]["error"] == 0
    listed = service.items(version["links"]["files"])
    assert [file["path"] for file in listed] == [
        "net.onnx",
        "w.bin" if form == "bare name" else "weights/w.bin",
    ]
    assert service.request("GET", f"{version['links']['files']}/{listed[1]['path']}").content == weights


def test_metadata_comes_from_the_query_and_the_form(service, name):
    content = dense()
    fields = [
        ("commit", (None, "9fceb02")),
        ("tag", (None, "note=a=b é")),
        ("sha256", (None, digest(content))),
    ]
    query = {
        "version": "1.2.0+cpu",
        "branch": "main",
        "build_url": "https://ci/7",
        "tag": "team=x",
        "wait": 60,
    }
    version = ok(post(service, name, params=query, files=[("model", content), *fields]), 201)
    assert (version["version"], version["commit"], version["branch"]) == ("1.2.0+cpu", "9fceb02", "main")
    assert (version["build_url"], version["tags"]) == ("https://ci/7", {"team": "x", "note": "a=b é"})
    assert version["created_at"].endswith("Z")


def test_it_is_accepted_at_once_and_can_be_waited_for(service, name):
    with service.holding():
        pending = ok(service.send(name, dense(note="fault:hold")), 202)
        assert (pending["status"], pending["summary"]) == ("queued", None)
        service.held_child()
        assert service.get(pending["links"]["self"], wait=0.2)["status"] == "running"
        refused(service.request("GET", pending["links"]["size"]), 409, "analysis_pending")
    assert service.get(pending["links"]["self"], wait=60)["status"] == "succeeded"


def test_a_label_is_safe_to_retry_and_cannot_be_reused(service, name):
    content, other = dense(), dense()
    first = ok(service.send(name, content, version="a", wait=60), 201)
    assert ok(service.send(name, gzip.compress(content), version="a"), 200) == first
    assert "other bytes" in refused(service.send(name, other, version="a"), 409, "version_exists")
    assert digest(content) in service.stored_digests()
    eventually(lambda: digest(other) not in service.stored_digests())


def test_other_data_files_are_other_bytes(service, name):
    content, data = with_data()
    service.upload(name, content, data, version="a")
    refused(service.send(name, content, dict.fromkeys(data, bytes(128)), version="a"), 409, "version_exists")


def test_a_failed_version_gives_up_its_label(service, name):
    cut = dense()[:-40]
    failed = service.upload(name, cut, version="a")
    assert (failed["status"], failed["error"]["code"], failed["summary"]) == ("failed", "truncated", None)
    refused(service.request("GET", failed["links"]["nodes"]), 409, "analysis_failed")
    assert service.upload(name, dense(), version="a")["status"] == "succeeded"
    assert service.get(f"/models/{name}")["version_count"] == 1
    eventually(lambda: digest(cut) not in service.stored_digests())


def test_without_a_label_the_same_bytes_and_commit_are_the_latest_again(service, name):
    content = dense()
    sent = [(content, "a"), (content, "a"), (content, "b"), (dense(), "b"), (content, "b")]
    assert [service.upload(name, each, commit=commit)["version"] for each, commit in sent] == list("11234")


def test_numbers_follow_the_highest_and_are_not_reused(service, name):
    service.upload(name, dense(), version="7")
    assert service.upload(name, dense())["version"] == "8"
    ok(service.request("DELETE", f"/models/{name}/versions/8"), 204)
    ok(service.request("PUT", f"/models/{name}/aliases/9", json={"version": "7"}), 200)
    assert service.upload(name, dense())["version"] == "10"


def test_sizes_carry_over_to_the_next_version(service, name):
    given = [{}, {"dim": "batch=3"}, {}, {"shape": "x=5x8"}, {}]
    summaries = [service.upload(name, dense(), **sizes)["summary"] for sizes in given]
    assert [summary["macs"] for summary in summaries] == [32 * rows for rows in (1, 3, 3, 5, 5)]
    assert ["batch" in summary["assumed_dims"] for summary in summaries] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "empty_file", "empty"),
        (LFS_POINTER, "git_lfs_pointer", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "not_onnx", "web page"),
        (b"GGUF" + bytes(30_000_000), "not_onnx", "GGUF"),  # Refused while most of it is still on its way.
        (zipped({"net/data.pkl": b"x", "net/version": b"3"}), "not_onnx", "PyTorch"),
        (gzip.compress(LFS_POINTER), "git_lfs_pointer", "git lfs pull"),
        (zipped({"m.onnx": dense(), "../w": b""}), "invalid_path", "outside"),
    ],
    ids=["empty", "lfs", "page", "large gguf", "checkpoint", "packed lfs", "escaping member"],
)
def test_what_is_no_model_is_refused_and_leaves_nothing(service, name, content, code, words):
    assert words in refused(service.send(name, content), 422, code)
    assert_nothing_stored(service, name)
    assert service.upload(name, dense())["version"] == "1"


@pytest.mark.parametrize(
    ("params", "code", "words"),
    [
        ({"verison": "1"}, "unknown_parameter", "Did you mean version?"),
        ({"version": "latest"}, "invalid_name", "meaning of its own"),
        ({"version": "a/b"}, "invalid_name", "letters, digits"),
        ({"version": ["a", "b"]}, "invalid_parameter", "more than once"),
        ({"dim": "batch"}, "invalid_parameter", "NAME=VALUE"),
        ({"tag": "team"}, "invalid_parameter", "KEY=VALUE"),
        ({"branch": "a\0b"}, "invalid_parameter", "NUL"),
        ({"build_url": "javascript:alert(1)"}, "invalid_parameter", "http"),
        ({"wait": "nan"}, "invalid_parameter", "wait"),
        ({"sha256": ""}, "invalid_parameter", "64 hexadecimal"),
        ({"sha256": "0" * 64}, "checksum_mismatch", "Nothing was stored"),
    ],
)
def test_a_bad_parameter_is_named(service, name, params, code, words):
    assert words in refused(service.send(name, dense(), **params), 422, code)
    assert_nothing_stored(service, name)


@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ([("file", ("m.onnx", dense()))], "invalid_body"),
        ([("data", ("w.bin", b"x"))], "invalid_body"),
        ([("model", dense()), ("model", dense())], "invalid_body"),
        ([("model", dense()), ("data", ("../w.bin", b"x"))], "invalid_path"),
        ([("model", dense()), ("data", ("w.bin", b"x")), ("data", ("./w.bin", b"y"))], "invalid_path"),
        ([("model", dense()), ("comit", (None, "x"))], "unknown_parameter"),
    ],
)
def test_a_bad_form_is_refused(service, name, parts, code):
    refused(post(service, name, files=parts), 422, code)
    assert_nothing_stored(service, name)


@pytest.mark.parametrize("framing", ["length", "chunked", "multipart"])
def test_an_upload_that_is_cut_off_stores_nothing(service, name, framing):
    content = dense()  # Whole, so that only the framing shows that more was due.
    part = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + content
    sent, header = {
        "length": (content, f"Content-Length: {len(content) + 1}"),
        "chunked": (b"%x\r\n%s\r\n" % (len(content), content), "Transfer-Encoding: chunked"),
        "multipart": (part, f"Content-Length: {len(part)}\r\nContent-Type: multipart/form-data; boundary=b"),
    }[framing]
    connection = begin_upload(service, name, sent, header)
    connection.shutdown(socket.SHUT_WR)
    answer = read_answer(connection)
    assert answer.startswith("HTTP/1.1 422") and '"code":"truncated"' in answer
    assert_nothing_stored(service, name)


def test_a_data_location_cannot_reach_another_upload(service, name):
    content, data = with_data("w.bin")
    service.upload(name, content, data)
    stored = digest(data["w.bin"])
    for location in (f"../{stored[:2]}/{stored}", str(service.data_dir / "files" / stored[:2] / stored)):
        version = service.upload(name, with_data(location)[0])
        assert "missing_external_data" in {
            finding["code"] for finding in service.items(version["links"]["findings"])
        }
        assert service.items(version["links"]["tensors"])[0]["hash"] is None


def test_twenty_uploads_at_once_get_twenty_versions(service, name):
    with ThreadPoolExecutor(20) as pool:
        versions = list(pool.map(lambda _: service.upload(name, dense()), range(20)))
    assert sorted(int(version["version"]) for version in versions) == list(range(1, 21))
    assert {version["status"] for version in versions} == {"succeeded"}
    assert service.get(f"/models/{name}/versions")["total"] == 20


@pytest.mark.parametrize(("contents", "others"), [([dense()] * 10, 200), ([dense() for _ in range(10)], 409)])
def test_racing_uploads_of_one_label_get_one_version(service, name, contents, others):
    with ThreadPoolExecutor(10) as pool:
        statuses = list(
            pool.map(lambda each: service.send(name, each, version="a", wait=60).status_code, contents)
        )
    assert sorted(statuses) == sorted([201] + [others] * 9)
    assert len(service.items(f"/models/{name}/versions")) == 1


def test_a_delete_that_races_an_upload_of_the_same_bytes_loses_no_file(service):
    content, old = dense(), unique()
    service.upload(old, content)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(25):
            new = unique()
            uploading = pool.submit(service.send, new, content)
            deleting = pool.submit(service.request, "DELETE", f"/models/{old}")
            ok(deleting.result(), 204)
            files = ok(uploading.result(), 202)["links"]["files"]
            assert service.request("GET", f"{files}/model.onnx").content == content
            old = new
    assert service.get(f"/models/{old}/versions/1", wait=60)["status"] == "succeeded"
