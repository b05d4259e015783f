"""Quantize with another tool, or run a model, with no code of onnxray.

    int8_tools.py TOOL MODEL SAMPLES OUT.onnx       TOOL is ort, ort-by-channel or nncf
    int8_tools.py run MODEL CASES OUT [COUNT]       saves each case's inputs with the model's outputs

It runs in an environment that has NNCF.
"""

import logging
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"  # Neither then sends statistics.

import numpy as np
import onnxruntime

Feed = dict[str, np.ndarray]


def feeds(folder: Path, names: list[str]) -> list[Feed]:
    return [{name: case[name] for name in names} for case in map(np.load, sorted(folder.iterdir()))]


def run(model: Path, cases: Path, out: Path, count: int | None) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs() if not output.name.startswith("present")]
    out.mkdir()
    for number, feed in enumerate(feeds(cases, [port.name for port in session.get_inputs()])[:count]):
        np.savez(out / f"{number:02}.npz", **feed, **dict(zip(names, session.run(names, feed), strict=True)))


def quantize(tool: str, path: Path, samples: Path, out: Path) -> None:
    import onnx

    logging.disable(logging.WARNING)
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    if any(node.op_type == "Conv" and node.input[1] not in stored for node in model.graph.node):
        # A quantizer needs constant weights. ONNX Runtime's own pre-processing computes them in this way.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(out)
        onnxruntime.InferenceSession(path, options)
        model = onnx.load(out)
    if model.opset_import[0].version < 13:  # Scales by channel need it.
        model = onnx.version_converter.convert_version(model, 13)
    cases = feeds(samples, [port.name for port in model.graph.input])
    is_transformer = any(node.op_type == "Softmax" for node in model.graph.node)
    if tool == "nncf":
        import nncf

        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        onnx.save(nncf.quantize(model, nncf.Dataset(cases), subset_size=len(cases), model_type=kind), out)
        return

    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(cases)

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

    # Its manual advises dynamic quantization for transformers, and these settings for processors without VNNI.
    settings = {"per_channel": True, "reduce_range": True} if tool == "ort-by-channel" else {}
    if is_transformer:
        quantization.quantize_dynamic(model, out, **settings)
    else:
        quantization.quantize_static(model, out, Reader(), **settings)


if __name__ == "__main__":
    step, paths = sys.argv[1], [Path(each) for each in sys.argv[2:5]]
    if step == "run":
        run(*paths, int(sys.argv[5]) if sys.argv[5:] else None)
    else:
        quantize(step, *paths)
