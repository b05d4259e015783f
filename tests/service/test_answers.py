"""A task that a policy or a request names reaches the built-in runner and a remote one."""

from tests.service.test_runners import ask_for_run, real_runner
from tests.service.test_runs import WEIGHTS, X, check, latest_run, linear, npz
from tests.support.stack import ok


def test_a_named_task_gets_a_run_of_its_own(service_with_runs, name, tmp_path):
    rig = service_with_runs
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=npz(x=X, y=X @ WEIGHTS)), 201)
    rig.upload(name, linear(-1))  # Its best class is the worst one.
    assert latest_run(rig, name)["expected"]["decisions"] is None
    verdict = ok(check(rig, name, "run: {task: classes, expected: {min_kept: 50%}}"), 200)
    assert not verdict["passed"]
    assert verdict["answers"] == ["Against the expected outputs it keeps 0 of 3 best classes."]
    with real_runner(rig, tmp_path, name, rig.token("runner")):
        run = rig.get(ask_for_run(rig, name, name, task="classes"), wait=120)
    assert (run["task"], run["expected"]["decisions"]["total"]) == ("classes", 3)
