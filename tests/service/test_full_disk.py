"""The data folder's disk is really full."""

from tests.service.rig import Rig
from tests.service.samples import dense
from tests.support.disks import filled, small_disk
from tests.support.stack import ok, refused


def test_writes_get_507_and_reads_go_on(tmp_path):
    with small_disk(tmp_path / "data", 32) as disk, Rig(tmp_path, web_processes=2) as rig:
        content = dense()
        rig.upload("kept", content)
        rig.upload("kept", dense(note="second"))
        version = "/models/kept/versions/1"
        with filled(disk):
            for _ in range(10):  # So that both web processes answer.
                refused(rig.send("new", dense(note="new")), 507, "storage_full")
                alias = rig.request("PUT", "/models/kept/aliases/stable", json={"version": "1"})
                refused(alias, 507, "storage_full")
                for path in (
                    "/models",
                    version,
                    f"{version}/nodes",
                    f"{version}/check",
                    f"{rig.url}/healthz",
                ):
                    rig.get(path)
                rig.get("/diff", base="kept@1", head="kept@2")
                assert rig.request("GET", f"{rig.url}{version}").status_code == 200
                assert rig.request("GET", f"{version}/files/model.onnx").content == content
            assert rig.metric("onnxray_http_requests_total", status="507") == 20
        assert rig.upload("new", dense(note="new"))["status"] == "succeeded"
        ok(rig.request("PUT", "/models/kept/aliases/stable", json={"version": "1"}), 200)
        assert "SIGBUS" not in rig.log() and "will start again" not in rig.log()
