"""What builds leave behind is cleaned, and what is in use is not."""

import io
from datetime import UTC, datetime

import numpy as np
import onnx
import pytest
import sqlalchemy as sa

from onnxray.db import tables
from onnxray_workers.sweeper import sweep
from tests.support.stack import ok

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
MODEL = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> main (float[batch,2] x) => (float[batch,2] y) { y = Log(x) }'
).SerializeToString()


@pytest.fixture(scope="module")
def rig(service_with_runs):
    return service_with_runs


def put_samples(rig, model, name, value):
    file = io.BytesIO()
    np.savez(file, x=np.full((1, 2), value, np.float32))
    return ok(rig.request("PUT", f"/models/{model}/samples/{name}", data=file.getvalue()), 200, 201)


def change(rig, statement):
    with rig.registry.database.write() as connection:
        connection.execute(statement)


def test_pushed_samples_go_with_their_last_version(rig, name):
    used, abandoned, pushed_again, in_policy = (f"push-{digit * 16}" for digit in "abcd")
    names = [used, abandoned, pushed_again, in_policy, "push-mine"]
    digests = {
        each: put_samples(rig, name, each, 101.5 + index)["sha256"] for index, each in enumerate(names)
    }
    rig.upload(name, MODEL, samples=used, run="false")
    change(rig, sa.update(tables.models).where(tables.models.c.name == name).values(policy_text=in_policy))
    old = sa.update(tables.sample_sets).values(created_at=LONG_AGO)
    change(rig, old.where(tables.sample_sets.c.sha256.in_(digests.values())))
    put_samples(rig, name, pushed_again, 103.5)

    def left():
        for _ in range(2):
            sweep(rig.registry)
        return {each["name"] for each in rig.items(f"/models/{name}/samples")}

    assert left() == set(names) - {abandoned}
    assert digests[abandoned] not in rig.stored_digests() and digests[used] in rig.stored_digests()
    ok(rig.request("DELETE", f"/models/{name}/versions/1"), 204)
    assert left() == set(names) - {abandoned, used}


def test_a_finding_that_a_later_run_lacks_is_no_longer_found(rig, name):
    rig.upload(name, MODEL, run="false")

    def is_found_after(samples, value):
        put_samples(rig, name, samples, value)
        path = f"/models/{name}/versions"
        ok(rig.request("POST", f"{path}/1/runs", json={"samples": samples}, params={"wait": 120}), 201)
        return rig.get(path, finding="non_finite_output")["total"] == 1

    assert is_found_after("first", -1)
    assert is_found_after("second", 1)  # Other samples do not replace the first run.
    assert not is_found_after("first", 1)


def test_figures_of_no_scenario_go_after_a_while(rig, name):
    rig.upload(name, MODEL, run="false")
    ok(rig.request("PUT", f"/models/{name}/policy", data="scenarios: {kept: {dims: {batch: 2}}}"), 200)
    rig.get(f"/models/{name}/versions/1/scenarios", wait=120)
    passing = "scenarios: {once: {dims: {batch: 3}}}"
    ok(rig.request("POST", f"/models/{name}/versions/1/check", data=passing), 200)
    figures = tables.scenario_figures
    versions = sa.select(tables.versions.c.id).join(tables.models).where(tables.models.c.name == name)
    own = figures.c.version_id.in_(versions)

    def batches():
        sweep(rig.registry)
        with rig.registry.database.read() as connection:
            return {
                sizes.dims["batch"] for sizes in connection.scalars(sa.select(figures.c.sizes).where(own))
            }

    assert batches() == batches() == {2, 3}
    change(rig, sa.update(figures).where(own).values(keep_until=LONG_AGO))
    assert batches() == {2}
