"""One table of policies, judged by `check`, and by the service as a model and as a bundle's part."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from tests.cli.test_check import MODELS
from tests.compare.reports import model_of
from tests.support.decoders import POSITIONS, decoder, decoder_macs
from tests.support.stack import ok, unique

FILES = {name: model_of(text).SerializeToString() for name, text in MODELS.items()}
FILES |= {"decoder": decoder(), "wider decoder": decoder(projections=2)}


class Row(NamedTuple):
    policy: str
    head: str
    base: str | None
    statuses: dict[str, str]
    samples: str | None = None  # The name under which three rows of x = [1, 1], y = [4, 6] are given.


# The base model costs 4 MACs a row and the deeper one 8. The scaled one's outputs are 50% larger.
TABLE = {
    "growth": Row(
        "limits: {macs: {max_increase: 99%}}", "deeper", "base", {"limits.macs.max_increase": "failed"}
    ),
    "no baseline": Row(
        "run: {outputs: {min_cosine: 0.9}}",
        "base",
        None,
        {"run": "passed", "run.outputs.min_cosine": "skipped"},
    ),
    "outputs": Row(
        "run: [{outputs: {max_relative_error: 51%}}, {outputs: {max_relative_error: 49%}}]",
        "scaled",
        "base",
        {
            "run": "passed",
            "run.outputs.max_relative_error": "passed",
            "run#2": "passed",
            "run#2.outputs.max_relative_error": "failed",
        },
    ),
    "a severity sees the usual run": Row(
        "forbid: [{severity: error}]", "log", "base", {"forbid.severity.error": "failed"}
    ),
    "a run's finding adds a run": Row(
        "forbid: [non_finite_output]", "log", None, {"forbid.non_finite_output": "warning"}
    ),
    "named samples": Row(
        "run: {samples: a, expected: {max_relative_error: 49%}}",
        "scaled",
        None,
        {"run[samples=a]": "passed", "run[samples=a].expected.max_relative_error": "failed"},
        samples="a",
    ),
    "missing samples": Row("run: {samples: a}", "base", None, {"run[samples=a]": "failed"}),
    "missing runner": Row("run: {runner: phone}", "base", None, {"run[runner=phone]": "failed"}),
    "missing model": Row("run: {against: absent}", "base", None, {"run[against=absent]": "failed"}),
    "the baseline at a scenario's sizes": Row(
        "scenarios: {big: {dims: {N: 10}, limits: {macs: {max: 80, max_increase: 39}}}}",
        "deeper",
        "base",
        {"scenarios.big.limits.macs.max": "passed", "scenarios.big.limits.macs.max_increase": "failed"},
    ),
    "a scenario takes its samples' sizes, and its run takes them": Row(
        "scenarios: {s: {samples: a, limits: {macs: {min: 12, max: 12}}}}\n"
        "run: {scenario: s, expected: {max_relative_error: 0}}",
        "base",
        None,
        {
            "scenarios.s.limits.macs.max": "passed",
            "scenarios.s.limits.macs.min": "passed",
            "run[scenario=s]": "passed",
            "run[scenario=s].expected.max_relative_error": "passed",
        },
        samples="a",
    ),
    "a scenario's run takes no default samples": Row(
        "scenarios: {s: {dims: {N: 2}}}\nrun: [{}, {scenario: s, expected: {max_relative_error: 0}}]",
        "base",
        None,
        {
            "scenarios.s": "passed",
            "run": "passed",
            "run[scenario=s]": "passed",
            "run[scenario=s].expected.max_relative_error": "failed",
        },
        samples="default",
    ),
    "a misspelt dim": Row(
        "scenarios: {s: {dims: {M: 2}}}\nrun: {scenario: s}",
        "base",
        None,
        {"scenarios.s": "failed", "run[scenario=s]": "failed"},
    ),
    "an automatic scenario": Row(
        f"scenarios: {{decode: {{limits: {{macs: {decoder_macs(1, POSITIONS - 1)}}}}}}}",
        "wider decoder",
        "decoder",
        {"scenarios.decode.limits.macs.max": "failed"},
    ),
    "no such automatic scenario": Row(
        "run: {scenario: decode}", "base", None, {"run[scenario=decode]": "failed"}
    ),
}


def samples_file():
    file = io.BytesIO()
    np.savez(file, x=np.float32([[1, 1]] * 3), y=np.float32([[4, 6]] * 3))
    return file.getvalue()


def statuses(verdict):
    return {result["rule"]: result["status"] for result in verdict["results"]}


@pytest.fixture(params=TABLE.values(), ids=TABLE)
def row(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def test_check(row):
    Path("policy.yaml").write_text(row.policy)
    Path("head.onnx").write_bytes(FILES[row.head])
    arguments = ["check", "head.onnx", "--policy", "policy.yaml", "--json"]
    if row.base:
        Path("base.onnx").write_bytes(FILES[row.base])
        arguments += ["--baseline", "base.onnx"]
    if row.samples:
        Path("cases.npz").write_bytes(samples_file())
        arguments += ["--samples", "cases.npz"]
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert statuses(json.loads(result.stdout)) == row.statuses


@pytest.mark.parametrize("kind", ["models", "bundles"])
def test_the_service(running_service, row, kind):
    client, name = running_service.client("write"), unique()
    model, prefix = (name, "") if kind == "models" else (f"{name}.part", "part:")
    for file in filter(None, [row.base, row.head]):
        upload = {"files": {"model": ("part.onnx", FILES[file])}, "params": {"wait": 120}}
        ok(client.request("POST", f"/{kind}/{name}/versions", **upload), 200, 201)
    if row.samples:
        ok(client.request("PUT", f"/models/{model}/samples/{row.samples}", data=samples_file()), 200, 201)
    answer = client.request(
        "POST", f"/{kind}/{name}/versions/latest/check", data=row.policy, params={"wait": 120}
    )
    assert statuses(ok(answer, 200)) == {prefix + rule: status for rule, status in row.statuses.items()}
