"""Fix ONNX's node tests that the real tract refuses, and ask it again.

A test counts if it has one node, ONNX Runtime runs it, and its operator has a rewrite or an ONNX function body.
The tests feed axes and sizes as inputs, where no rewrite can read them, so each is also tried with those stored,
as an export has them.
"""

import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx

from benchmarks.fixing import ask_peer
from benchmarks.harness import Row, environment, scratch
from onnxray.fixing import fix_model
from onnxray.fixing.targeting.bodies import first_opset_with_body
from onnxray.report.fixes import FixOptions
from onnxray.running import RuntimeProcess, open_model
from onnxray.targets import load_target
from onnxray.targets.rewrites import REWRITES
from tests.fixing.models import run
from tests.support.node_cases import as_array, node_cases

_SETTINGS = ("axes", "scales", "shape", "size", "split")


def rows() -> Iterator[Row]:
    target = load_target("tract")
    python = environment(f"tract-{target.version}", f"tract=={target.version}", "numpy")
    with scratch() as folder, RuntimeProcess() as process:
        as_given, with_stored = _covered_tests(folder)
        models = list(dict.fromkeys(as_given + with_stored))
        loads = ask_peer(python, "tract", *models, quiet=True)
        refused = [model for model, is_loaded in zip(models, loads, strict=True) if not is_loaded]
        written = []
        for model in refused:
            samples = model.with_name("inputs.npz")
            result = fix_model(
                open_model(model, folder),
                FixOptions(),
                model.parent,
                name="fixed.onnx",
                target=target,
                samples=samples if samples.exists() else None,
                process=process,
            )
            if result.path:
                written.append(result.path)
            else:
                print(f"{model.parent.name}: {result.fix.obstacles[0].reason}", file=sys.stderr)
        loads = ask_peer(python, "tract", *written, quiet=True)
        for path, is_loaded in zip(written, loads, strict=True):
            if not is_loaded:
                print(f"{path.parent.name}: written, and still refused", file=sys.stderr)
    loading = {path.parent for path, is_loaded in zip(written, loads, strict=True) if is_loaded}
    for how, tests in (
        ("with axes and sizes stored", with_stored),
        ("with axes and sizes as inputs", as_given),
    ):
        own = {model.parent for model in tests if model in refused}
        yield Row(
            f"Covered node tests that tract {target.version} refuses, {how}",
            f"{len(own & loading)} load afterwards",
            f"{len(own)} refused, {len(own & {path.parent for path in written})} written",
            f"{len(own & loading) / len(own):.0%}",
            "at least half",
            2 * len(own & loading) >= len(own),
        )


def _covered_tests(folder: Path) -> tuple[list[Path], list[Path]]:
    operators = {case.model.graph.node[0].op_type for case in node_cases() if len(case.model.graph.node) == 1}
    covered = {
        name
        for name in operators
        if any(each.replacement or each.opset for each in REWRITES.get(name, ()))
        or first_opset_with_body(name)
    }
    as_given, with_stored = [], []
    for case in node_cases():
        graph = case.model.graph
        if len(graph.node) != 1 or graph.node[0].op_type not in covered:
            continue
        feed = {
            port.name: as_array(item) for port, item in zip(graph.input, case.data_sets[0][0], strict=False)
        }
        try:
            run(case.model, feed)
        except Exception:
            continue
        as_given.append(_save(folder / case.name, case.model, feed))
        model = deepcopy(case.model)
        for port in list(model.graph.input):
            if port.name in _SETTINGS:
                model.graph.input.remove(port)
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(port.name), port.name))
        is_same = model == case.model
        with_stored.append(as_given[-1] if is_same else _save(folder / f"{case.name}-stored", model, feed))
    return as_given, with_stored


def _save(folder: Path, model: onnx.ModelProto, feed: dict[str, np.ndarray | None]) -> Path:
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    if feed and all(array is not None and array.dtype.kind in "biuf" for array in feed.values()):
        np.savez(folder / "inputs.npz", **feed)
    return folder / "model.onnx"
