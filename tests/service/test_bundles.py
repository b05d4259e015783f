"""Bundles over HTTP: what an upload stores, who may see it, and how it goes away."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bundles.parts import decoder, encoder, pair, reading
from tests.service.samples import tarred, zipped
from tests.support.builders import delimited
from tests.support.stack import ok, refused, unique


def send(client, bundle, files, **params):
    return client.request("POST", f"/bundles/{bundle}/versions", params=params, data=zipped(files))


def release(client, bundle, files, **params):
    return ok(send(client, bundle, files, wait=120, **params), 200, 201)


def by_part(answer, read):
    return {part["part"]: read(part) for part in answer["parts"]}


def test_a_folder_becomes_versions_and_a_shared_file_counts_once(service, name):
    weights = bytes(range(64)) * 2
    files = {
        "a.onnx": reading("shared.bin"),
        "b.onnx": reading("shared.bin", "z"),
        "shared.bin": weights,
        "int8/a.onnx": reading("data/w.bin"),
        "int8/data/w.bin": weights,
    }
    packed = tarred(
        {f"out/{path}": content for path, content in {**files, "vocab.json": b"{}"}.items()}, "w:gz"
    )
    path = f"/bundles/{name}/versions"
    first = ok(service.request("POST", path, params={"version": "1.0", "wait": 120}, data=packed), 201)
    assert (first["bundle"], first["version"], first["status"]) == (name, "1.0", "succeeded")
    assert first["file_bytes"] == sum(map(len, files.values()))
    sizes = {"a": "a.onnx", "b": "b.onnx", "int8.a": "int8/a.onnx"}
    assert by_part(first, lambda part: part["summary"]["file_bytes"]) == {
        part: len(files[path]) + 128 for part, path in sizes.items()
    }
    stored = service.items(f"/models/{name}.int8.a/versions/1.0/files")
    assert [file["path"] for file in stored] == ["a.onnx", "data/w.bin"]

    form = [("model" if each.endswith(".onnx") else "data", (each, files[each])) for each in files]
    assert ok(service.request("POST", path, params={"version": "1.0"}, files=form), 200) == first
    assert service.get(f"{path}/latest") == first == service.items(path)[0]
    assert [bundle["latest"] for bundle in service.items("/bundles", q=name)] == ["1.0"]
    refused(send(service, name, pair(), version="1.0"), 409, "version_exists")


def packed_in(folder, files):
    return {folder + path: content for path, content in files.items()}


@pytest.mark.parametrize("other", ["README.md", "docs/notes.txt", "w.bin", ".cache/old.onnx"])
def test_a_file_beside_the_folder_renames_no_part(service, name, other):
    files = packed_in("out/", {"a.onnx": reading("w.bin"), "w.bin": bytes(128), "int8/a.onnx": encoder()})
    with_other = release(service, name, files | {other: b"beside"})
    assert [part["part"] for part in with_other["parts"]] == ["a", "int8.a"]
    assert ok(send(service, name, files), 200) == with_other


@pytest.mark.parametrize("other", ["old.onnx", "tests/tiny.onnx"])
def test_a_model_beside_the_folder_is_refused_since_it_would_rename_every_part(service, name, other):
    files = packed_in("out/", {"a.onnx": encoder(), "int8/a.onnx": encoder(5)})
    release(service, name, files)
    assert other in refused(send(service, name, files | {other: encoder(6)}), 422, "invalid_path")
    moved = release(service, name, files | {"out/b.onnx": encoder(6)})
    assert [part["part"] for part in moved["parts"]] == ["a", "b", "int8.a"]


def test_parts_keep_their_names_when_those_left_share_a_folder(service, name):
    release(service, name, packed_in("out/", {"a.onnx": encoder(), "int8/a.onnx": encoder(5)}))
    (part,) = release(service, name, {"out/int8/a.onnx": encoder(5)})["parts"]
    assert (part["part"], part["path"]) == ("int8.a", "int8/a.onnx")


def test_a_push_that_breaks_off_leaves_nothing_and_can_be_repeated(service, name):
    path, whole = f"/bundles/{name}/versions", tarred(pair())
    refused(service.request("POST", path, data=whole[:1700]), 422, "truncated")
    assert "encoder.onnx" in refused(send(service, name, pair(encoder=encoder()[:-30])), 422, "truncated")
    refused(send(service, name, pair(), sha256="0" * 64), 422, "checksum_mismatch")
    # The decoder has been stored when the encoder turns out to have this label already.
    service.upload(f"{name}.encoder", encoder(6), version="1")
    refused(send(service, name, pair(), version="1"), 409, "version_exists")
    refused(service.request("GET", f"/bundles/{name}"), 404, "bundle_not_found")
    refused(service.request("GET", f"/models/{name}.decoder"), 404, "model_not_found")

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: send(service, name, pair(), commit="abc"), range(3)))
    assert sorted(answer.status_code == 200 for answer in answers) == [False, True, True]
    assert [each["version"] for each in service.items(path)] == ["2"]


def test_a_release_with_a_failed_part_is_no_baseline_and_gives_up_its_label(service, name):
    release(service, name, pair())
    damaged = decoder() + delimited(8, b"\xff")  # An opset import that is no message.
    assert release(service, name, pair(decoder=damaged))["status"] == "failed"
    path = f"/bundles/{name}/versions"
    assert f"{name}.decoder@2" in refused(service.request("GET", f"{path}/2/check"), 409, "analysis_failed")
    release(service, name, pair(11))
    assert service.get(f"{path}/3/check")["baseline"] == "1"
    assert release(service, name, pair(12), version="2")["status"] == "succeeded"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (encoder(), "invalid_body"),
        (zipped({"README.md": b"Models"}), "not_onnx"),
        (zipped({"a b.onnx": encoder(), "a-b.onnx": encoder()}), "invalid_path"),
        (zipped({"../a.onnx": encoder()}), "invalid_path"),
    ],
    ids=["one model", "no model", "a collision", "outside"],
)
def test_what_is_no_bundle_is_refused(service, name, body, code):
    refused(service.request("POST", f"/bundles/{name}/versions", data=body), 422, code)


def test_two_bundles_cannot_share_the_model_of_a_part(service, name):
    release(service, name, {"b.c.onnx": encoder()})
    refused(send(service, f"{name}.b", {"c.onnx": encoder()}), 409, "name_taken")


def test_a_size_goes_to_the_parts_that_have_it_and_carries_over(service, name):
    def macs(answer):
        return by_part(answer, lambda part: (part["summary"]["macs"], part["finding_counts"]["warning"]))

    sized = release(service, name, pair(), dim="tokens=5", shape="audio=3x8")
    assert (macs(sized), sized["findings"]) == ({"decoder": (5 * 40, 0), "encoder": (3 * 32, 0)}, [])
    assert macs(release(service, name, pair(11))) == {"decoder": (5 * 44, 0), "encoder": (3 * 32, 0)}
    again = release(service, name, pair(11), dim="batch=2")
    assert (again["version"], macs(again)) == ("3", {"decoder": (44, 0), "encoder": (2 * 32, 0)})

    (finding,) = release(service, name, pair(12), dim="tokns=5")["findings"]
    assert (
        finding["code"] == "unknown_dim" and "'tokns'" in finding["message"] and "tokens" in finding["advice"]
    )
    verdict = ok(
        service.request("POST", f"/bundles/{name}/versions/4/check", data="limits: {macs: 100}"), 200
    )
    assert not verdict["passed"] and verdict["findings"] == [finding]


def test_parts_go_with_their_release_and_never_alone(service, name):
    own = decoder(seed=unique())
    release(service, name, pair(decoder=own))
    release(service, name, pair())
    for path in (f"/models/{name}.decoder/versions/1", f"/models/{name}.decoder"):
        assert f"bundle {name}@" in refused(service.request("DELETE", path), 409, "part_of_bundle")
    for owner in (f"/bundles/{name}", f"/models/{name}.decoder"):
        ok(service.request("PUT", f"{owner}/aliases/production", json={"version": 1}), 200)
        assert service.get(f"{owner}/versions/production")["aliases"] == ["production"]
        refused(service.request("DELETE", f"/bundles/{name}/versions/1"), 409, "version_has_alias")
        ok(service.request("DELETE", f"{owner}/aliases/production"), 204)
    refused(service.request("PUT", f"/bundles/{name}/aliases/2", json={"version": 1}), 409, "name_taken")

    ok(service.request("DELETE", f"/bundles/{name}/versions/1"), 204)
    assert [each["version"] for each in service.items(f"/models/{name}.decoder/versions")] == ["2"]
    assert hashlib.sha256(own).hexdigest() not in service.stored_digests()
    ok(service.request("DELETE", f"/bundles/{name}"), 204)
    assert service.items("/models", q=name) == service.items("/bundles", q=name) == []


def test_a_token_needs_a_pattern_that_covers_every_part(service, name):
    release(service.client("write", f"{name}.*"), name, pair())
    assert [each["name"] for each in service.client("read", f"{name}*").items("/bundles")] == [name]
    for pattern in (name, f"{name}.decoder,{name}.???????", "other*"):
        outsider = service.client("admin", pattern)
        assert f"{name}.*" in refused(send(outsider, name, pair()), 403, "model_not_allowed")
        refused(outsider.request("PUT", f"/bundles/{name}/policy", data="fit: off"), 403, "model_not_allowed")
        assert outsider.items("/bundles") == []
        for method, path in [("GET", "/versions/1"), ("GET", "/diff?base=1"), ("DELETE", "")]:
            refused(outsider.request(method, f"/bundles/{name}{path}"), 404, "bundle_not_found")
    recording = f"/bundles/{name}/versions/1/check?record=true"
    refused(service.client("read").request("POST", recording, data="fit: off"), 403, "insufficient_scope")
