"""Stored reports that another release wrote."""

import re

import msgspec
import pytest
import sqlalchemy as sa

from onnxray.db import tables
from onnxray.registry.reports.parts import compress, expand
from onnxray.report import decode_report, document
from onnxray.web.app import create_app
from tests.service.samples import dense
from tests.support.builders import parsed
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("formats"), auth="open", run="on") as stack:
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


def test_a_verdict_of_0_2_0_offers_its_fixes_whatever_its_advice_says(stack, client):
    graph = "g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }"
    stack.upload("old", parsed(graph).SerializeToString())
    page = "/models/old/versions/1/compatibility/ort-nnapi"
    button = re.compile(r'href="([^"]*)">Fix this')
    (link,) = button.findall(client.get(page).text)
    assert "target=ort-nnapi" in link and "dim=batch" in link

    parts = tables.report_parts
    own = (parts.c.name == "compatibility") & (parts.c.version_id == 3)
    with stack.registry.database.write() as connection:
        entries = msgspec.json.decode(expand(connection.scalar(sa.select(parts.c.body).where(own))))
        for issue in (issue for entry in entries for issue in entry["issues"]):
            del issue["fix"]
            issue["advice"] = "Reworded."
        connection.execute(parts.update().where(own).values(body=compress(msgspec.json.encode(entries))))
    text = client.get(page).text
    assert "Reworded." in text and button.findall(text) == [link]
