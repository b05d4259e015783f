import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
import yaml
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.registry.errors import Refusal
from tests.service.conftest import WAYS, running
from tests.service.samples import chain, dense
from tests.support.servers import ROOT
from tests.support.stack import ok

SPEC = yaml.safe_load((ROOT / "openapi.yaml").read_text())


def test_the_committed_description_is_the_generated_one():
    generated = CliRunner().invoke(cli, ["openapi"], catch_exceptions=False).stdout
    assert yaml.safe_load(generated) == SPEC, "Run `onnxray openapi > openapi.yaml`."


def examples(part):
    if isinstance(part, dict):
        if "example" in part and "schema" in part:
            yield part["schema"], part["example"]
        part = list(part.values())
    if isinstance(part, list):
        for child in part:
            yield from examples(child)


def test_every_example_fits_its_schema():
    found = list(examples(SPEC))
    assert len(found) > 50
    for schema, example in found:
        jsonschema_rs.validate(schema | {"components": SPEC["components"]}, example)


def test_the_manual_names_every_error_code():
    manual = (ROOT / "docs/api.md").read_text()
    sources = [*(ROOT / "service/onnxray").glob("[rwm]*/**/*.py"), *(ROOT / "workers").rglob("*.py")]
    raised = (
        rf'(?:{"|".join(kind.__name__ for kind in Refusal.__subclasses__())}|Failure|ModelError)\(\s*"(\w+)"'
    )
    codes = {
        code
        for path in sources
        if "dashboard" not in path.parts
        for code in re.findall(raised, path.read_text())
    } - {"invalid_pattern", "token_exists", "token_not_found"}  # Only the command line reaches these.
    assert len(codes) > 30 and {code for code in codes if f"`{code}`" not in manual} == set()


@pytest.fixture(params=WAYS)
def expendable(request, tmp_path):
    with running(request, tmp_path, auth="tokens") as rig:
        yield rig


@pytest.mark.long
def test_schemathesis_finds_no_server_error_and_no_mismatch(expendable, tmp_path):
    """SCHEMATHESIS_EXAMPLES=200 makes it a long run."""
    expendable.upload("minilm", chain(40), branch="main")
    expendable.upload("minilm", dense(activation="Swirl", domain="acme"), tag="team=search")
    ok(expendable.request("PUT", "/models/minilm/aliases/production", json={"version": "1"}), 200)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        *(
            Path(sys.executable).with_name("schemathesis"),
            "run",
            ROOT / "openapi.yaml",
            "--url",
            expendable.url,
        ),
        *("--checks", checks, "--seed", "1", "--generation-database", "none", "--max-redirects", "0"),
        *("--max-examples", os.environ.get("SCHEMATHESIS_EXAMPLES", "8"), "--suppress-health-check", "all"),
        *("--phases", "examples,coverage,fuzzing", "--request-timeout", "120"),
        *("--header", f"Authorization: {expendable.headers['Authorization']}"),
    ]
    # Deleting comes last, so that the other operations meet real versions.
    for selection in ("--exclude-method", "--include-method"):
        run = subprocess.run(
            [*command, selection, "DELETE"], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert run.returncode == 0, run.stdout[-8000:]
    assert '"level": "error"' not in expendable.log()
