"""Small models in onnx.parser syntax, and a target's verdict on them."""

import numpy as np
import onnx

from onnxray.analysis import analyze
from onnxray.report import decode_report, encode_report
from onnxray.targets import builtin_targets, check_targets, parse_target


def write(folder, graph, *, opset=17, ir=8, imports="", weights=None, name="model"):
    """`weights` maps names to shapes of float32 initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]> g {graph}')
    generator = np.random.default_rng(0)
    for weight, shape in (weights or {}).items():
        values = generator.uniform(0.1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def judge(path, target):
    """`target` is a built-in id or a definition. The report goes through its stored form first."""
    report = decode_report(encode_report(analyze(path)))
    return check_targets(report, [builtin_targets().get(target) or parse_target(target, "ours")])[0]


def blamed(result):
    return [issue.op_type for issue in result.issues]
