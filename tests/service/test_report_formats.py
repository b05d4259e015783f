"""Stored reports that this release cannot read in full."""

import msgspec
import pytest

from onnxray.db import tables
from onnxray.report import decode_report, document
from onnxray.web.app import create_app
from tests.service.samples import dense
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("formats"), auth="open") as stack:
        for model in ("lacking", "newer"):
            stack.upload(model, dense(4))
        yield stack


@pytest.fixture
def client(stack):
    return create_app(stack.registry).test_client()


def test_the_routes_refuse_a_report_of_a_newer_format(stack, client):
    with stack.registry.database.write() as connection:
        connection.execute(tables.versions.update().where(tables.versions.c.id == 2).values(format_version=2))
    version = "models/newer/versions/1"
    for path in (version, f"{version}/nodes", f"{version}/findings", "diff?base=lacking@1&head=newer@1"):
        refusal = client.get(f"/api/v1/{path}")
        assert (refusal.status_code, refusal.json["code"]) == (409, "report_unreadable")
        assert "newer release" in refusal.json["detail"]


def test_a_report_file_of_a_newer_format_is_refused(stack, tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense(4))
    stored = stack.run("analyze", str(tmp_path / "model.onnx"), "--json").stdout.encode()
    assert decode_report(stored).summary.macs == 8 * 4
    with pytest.raises(ValueError, match="newer release"):
        decode_report(msgspec.json.encode(msgspec.json.decode(stored) | {"format_version": 2}))


def test_a_section_that_an_old_report_lacks(stack, client, monkeypatch):
    with stack.registry.database.write() as connection:
        parts = tables.report_parts
        connection.execute(parts.delete().where(parts.c.name == "findings", parts.c.version_id == 1))
    findings = "/api/v1/models/lacking/versions/1/findings"
    refusal = client.get(findings)
    assert (refusal.status_code, refusal.json["code"]) == (409, "report_unreadable")
    assert "Reanalyze" in refusal.json["detail"]

    with_default = msgspec.structs.replace(document.SECTIONS["findings"], default_factory=list)
    monkeypatch.setitem(document.SECTIONS, "findings", with_default)
    assert client.get(findings).json["items"] == []
