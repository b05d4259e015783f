"""Asks a service every GET route, and compares its answers with those that a release gave."""

import csv
import hashlib
import io
import json
import re

from tests.service.releases.history import WAITING, WAITING_MACS
from tests.support.servers import eventually
from tests.support.stack import Client, ok

# Answers that differ from a release's on purpose: a pattern for the start of the difference, and the reason.
DELIBERATE_CHANGES = {
    r"/(models/speech\.|bundles/speech|(models|versions)[? ]).* verdict was None and is .(passed|failed).$": (
        "A bundle's part has the verdict that its release gave it."
    ),
    r".* replaced is gone$": "An upload no longer replaces a version's figures, so this was always null.",
    r"/models/(measured|huge-limit|null-baseline|no-text)/policy body baseline was .previous. and is .auto.$": (
        "These stored policies name no baseline, which now means `auto`."
    ),
    r".*/check body policy baseline was .previous. and is .auto.$": (
        "A policy that names no baseline means `auto`."
    ),
    r".*/check\S* body ((results|policy forbid|measurements) was \[\] |(headline )?was .*no rules)": (
        "With no policy stored, a check forbids any error."
    ),
    r"/models/split/versions/lacks-data/check body passed was True": "It has an error, and no policy.",
    r"/models/llm/versions/1/check body measurements 0 was": "A scenario's run no longer stands in for the usual one.",
    r"/bundles/speech/versions/./check\S* body was .* and is .*With generated inputs": (
        "The checks of its parts, which have no policy, have run them meanwhile."
    ),
    r"/bundles/speech/versions/3/acceptances body (total was 0 and is 1$|items was \[\] .*On the part alone)": (
        "An acceptance on a part passed its release unlisted. Schema 0012 copies it to the release."
    ),
}

_JOB_FILE = "/runners/{name}/jobs/{job}/files/{sha256}"
# A parameter takes its values from this field of the list above it, as {model} does from `name` in /models.
_FIELDS = {
    "model": "name",
    "bundle": "name",
    "name": "name",
    "ref": "version",
    "run": "id",
    "fix": "id",
    "path": "path",
}
_FIXED_VALUES = {"node_id": ["0"], "tensor_id": ["0"], "target": ["npu", "ort-cpu-1.20"]}
_VERDICT_FORMATS = ["", "format=text", "format=markdown", "format=junit", "format=comment"]
_DIFFS = [
    "base=shop@1&head=shop@production",
    "base=shop@4&head=split@1.0%2Ba",
    "base=measured@1&head=measured",
]
_BUNDLE_DIFFS = ["base=1&head=production", "base=production"]
# The queries to ask, by how the route ends. The first match applies.
_QUERIES = {
    "/models": ["", "q=shop", "limit=1&offset=1"],
    "{model}/versions": ["", "branch=main"],
    "{bundle}/versions": ["", "branch=main", "branch=words"],
    "/versions": [
        "",
        "limit=2",
        "q=sear",
        "status=failed",
        "branch=wider",
        "commit=aaaaaaa&tag=team=search&op_type=Relu",
        "finding=missing_external_data",
        "target=npu&verdict=blocked",
        "target=ort-cpu-1.20&verdict=runs",
    ],
    "/history": ["", "format=csv", "scenario=wide&wait=60"],
    "/scenarios": ["wait=60"],
    "/nodes": ["", "sort=-macs&limit=2", "target=npu"],
    "/policy": ["", "format=text"],
    "/check": _VERDICT_FORMATS,
    "/verdict": _VERDICT_FORMATS,
    "{bundle}/diff": [*_BUNDLE_DIFFS, *(f"{query}&format=markdown" for query in _BUNDLE_DIFFS)],
    "/diff": [*_DIFFS, *(f"{query}&format=markdown" for query in _DIFFS)],
    "/deliveries": ["", "status=failed"],
}


def settle(admin):
    """Waits for the analysis that was stored as queued, and removes its model, whose times always differ."""
    summary = eventually(lambda: admin.get(f"{WAITING}/versions/1", wait=5)["summary"])
    assert summary["macs"] == WAITING_MACS
    ok(admin.request("DELETE", WAITING), 200, 204)
    eventually(lambda: admin.get("/runners/kiosk")["status"] == "offline")


def record(url, secrets):
    """Returns the answers on every GET route that the service describes, by route and then by path."""
    admin = Client(url, secrets["admin"])
    described = admin.get(f"{url}/openapi.json")["paths"]
    routes = [route.removeprefix("/api/v1") for route, methods in described.items() if "get" in methods]
    # A check may start runs, and a claim brings the runner online, so they come after the routes that list those.
    routes.sort(key=lambda route: (route == _JOB_FILE, route.endswith("/check")))
    paths = {route: [_JOB_FILE] if route == _JOB_FILE else _paths(admin, route) for route in routes}
    return ask(url, secrets, paths)


def ask(url, secrets, paths):
    """Returns the answers to these paths, which are grouped by route."""
    admin = Client(url, secrets["admin"])

    def answer(path):
        if path == _JOB_FILE:
            return _answer(_file_of_a_job(admin, Client(url, secrets["kiosk"])), url)
        return _answer(admin.request("GET", path), url)

    return {route: {path: answer(path) for path in group} for route, group in paths.items()}


def differences(recorded, answers):
    """Returns a sentence for each recorded value that is gone or changed. New fields are allowed."""
    return [
        difference
        for route, group in recorded.items()
        for path, old in group.items()
        for difference in _compare(old, answers[route][path], path)
    ]


def unexplained(found):
    return [each for each in found if not any(re.match(pattern, each) for pattern in DELIBERATE_CHANGES)]


def _paths(admin, route):
    """Fills in the route's parameters with everything that the service lists."""
    paths = [""]
    for segment in route.split("/")[1:]:
        paths = [f"{path}/{value}" for path in paths for value in _values(admin, path, segment)]
    queries = next((queries for end, queries in _QUERIES.items() if route.endswith(end)), [""])
    return [f"{path}?{query}".rstrip("?") for path in paths for query in queries]


def _values(admin, parent, segment):
    if not segment.startswith("{"):
        return [segment]
    parameter = segment.strip("{}")
    if parameter in _FIXED_VALUES:
        return _FIXED_VALUES[parameter]
    return [item[_FIELDS[parameter]] for item in admin.items(parent)]


def _file_of_a_job(admin, runner):
    """Claims the run that waits for the runner, and downloads its model."""
    runtime = admin.get("/runners/kiosk")["runtime"]
    job = ok(runner.request("POST", "/runners/kiosk/jobs", json=runtime), 200)["job"]
    digest = admin.get("/models/measured/versions/1")["sha256"]
    return runner.request("GET", f"/runners/kiosk/jobs/{job['id']}/files/{digest}")


def _answer(response, url):
    media_type = response.headers["Content-Type"].partition(";")[0]
    if media_type == "application/octet-stream":
        body = hashlib.sha256(response.content).hexdigest()
    else:
        text = response.content.decode().replace(url, "http://service")
        if media_type.endswith("json"):
            body = _stable(json.loads(text), response.url)
        elif media_type == "text/csv":
            body = list(csv.DictReader(io.StringIO(text)))
        else:
            body = text
    return {"status": response.status_code, "type": media_type, "body": body}


def _stable(body, url):
    """Leaves out the request's id, and what a release knows of built-in targets, which is not stored."""
    body.pop("request_id", None)
    if url.endswith("/targets"):
        return {target["id"]: _stable(target, "") for target in body["items"]}
    if url.endswith("/compatibility") and "items" in body:
        del body["total"]
        body["items"] = {entry["target"]: entry for entry in body["items"]}
    return {"kind": body["kind"]} if body.get("built_in") else body


def _compare(old, new, where):
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from _compare(value, new[name], f"{where} {name}")
            else:
                yield f"{where} {name} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from _compare(old_item, new_item, f"{where} {index}")
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{where} was {old!r} and is {new!r}"
