"""Of several edits of one revision of a target or a webhook, one is saved and the others are told."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.conftest import WAYS, running
from tests.support.stack import ok, refused, unique

BODIES = {
    "target": lambda text: {"title": text, "ops": ["Relu"]},
    "webhook": lambda text: {
        "url": "http://localhost/",
        "models": [text],
    },  # No model matches, so none is called.
}


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory):
    with running(request, tmp_path_factory.mktemp("edits"), webhook_hosts="localhost") as rig:
        yield rig


@pytest.mark.parametrize("noun", BODIES)
def test_only_one_of_simultaneous_edits_is_saved(rig, noun):
    path = f"/{noun}s/{unique()}"

    def race(condition, status):
        def edit(text):
            return rig.request("PUT", path, json=BODIES[noun](text), headers=condition)

        with ThreadPoolExecutor(4) as pool:
            saved, *others = sorted(
                pool.map(edit, [unique() for _ in range(4)]), key=lambda each: each.status_code
            )
        ok(saved, status)
        for other in others:
            refused(other, 412, f"{noun}_changed")
        assert rig.request("GET", path).headers["ETag"] == saved.headers["ETag"]
        return {"If-Match": saved.headers["ETag"]}

    first = race({"If-None-Match": "*"}, 201)
    assert first["If-Match"].strip('"') in rig.request("GET", f"{rig.url}{path}").text
    second = race(first, 200)
    refused(rig.request("DELETE", path, headers=first), 412, f"{noun}_changed")
    ok(rig.request("DELETE", path, headers=second), 204)
    refused(rig.request("PUT", path, json=BODIES[noun]("late"), headers=second), 412, f"{noun}_changed")
