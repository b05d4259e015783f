"""A recording names the module to blame on the built-in runner and on a remote one."""

from tests.running.test_recordings import recorded, scaled
from tests.service.test_runners import ask_for_run, real_runner
from tests.service.test_runs import check, latest_run
from tests.support.stack import ok


def test_a_recording_names_the_module_in_runs_verdicts_and_pages(service_with_runs, name, tmp_path):
    rig = service_with_runs
    recorded().save(tmp_path / "case.npz")
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=(tmp_path / "case.npz").read_bytes()), 201)
    rig.upload(name, scaled(3).SerializeToString())
    local = latest_run(rig, name)
    [suspect] = local["expected"]["suspects"]
    assert (suspect["module"], suspect["node"], suspect["line"]) == ("body.scale", "scale", "net.py:7")
    verdict = check(rig, name, "run: {expected: {max_relative_error: 1%}}")
    assert not ok(verdict, 200)["passed"] and "body.scale" in verdict.text
    page = rig.request("GET", f"{rig.url}/models/{name}/versions/latest/runs/{local['id']}")
    assert "net.py:7" in page.text
    with real_runner(rig, tmp_path, name, rig.token("runner")):
        remote = rig.get(ask_for_run(rig, name, name), wait=120)
    assert remote["expected"]["suspects"] == [suspect]
