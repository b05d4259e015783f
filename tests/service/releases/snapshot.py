"""At each release, keep a small database that it wrote: python -m tests.service.releases.snapshot"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from onnxray import __version__
from tests.service.samples import dense
from tests.support.stack import Stack, ok

POLICY = "limits: {macs: {max_increase: 10%}}"


def main():
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        for width, commit in [(4, "aaaaaaaa"), (8, "bbbbbbbb")]:
            stack.upload(
                "dense", dense(width), commit=commit, branch="main", tag="team=search", dim="batch=2"
            )
        for method, path, body in [
            ("PUT", "/models/dense/aliases/production", '{"version": "1"}'),
            ("PUT", "/models/dense/policy", POLICY),
            ("PUT", "/targets/npu", "ops: [MatMul]"),
            ("POST", "/models/dense/versions/2/check?record=true", POLICY),
            ("POST", "/models/dense/versions/2/acceptances", '{"reason": "Wider on purpose"}'),
        ]:
            ok(stack.request(method, path, data=body), 200, 201)
        with closing(sqlite3.connect(stack.data_dir / "onnxray.sqlite")) as database:
            Path(__file__).with_name(f"{__version__}.sql").write_text("\n".join(database.iterdump()) + "\n")


if __name__ == "__main__":
    main()
