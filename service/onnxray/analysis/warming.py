"""What a process does once before it forks, so that no child does it again for each model."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from onnxray.analysis.engine import run_analysis
from onnxray.analysis.limits import Limits
from onnxray.analysis.operators.schemas import revisions
from onnxray.analysis.uses.schema_facts import revision_facts
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report.input_sizes import InputSizes
from onnxray.targets.catalog import operator_table

# Passes through most of the code: a free dimension, shape arithmetic, and nodes that some targets refuse.
_SMALL_MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n, 8, 4, 4] x) => (float[n, 128] y) <int64[1] rest = {-1}, float low = {0}, float high = {6}> {
    ["/block.0/conv/Conv"] convolved = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    ["/block.0/act/Clip"] clipped = Clip(convolved, low, high)
    ["/block.1/Erf"] curved = Erf(clipped)
    ["/block.1/Add"] summed = Add(curved, x)
    batch = Shape<end = 1>(x)
    flat_shape = Concat<axis = 0>(batch, rest)
    flat = Reshape(summed, flat_shape)
    y = Softmax(flat)
}"""


def warm_up() -> None:
    """Load now what an analysis would load on first use, so that forked processes inherit it."""
    from onnx.reference.ops import load_op

    load_op("", "Add", 13)
    for operator in operator_table():
        domain, _, op_type = operator.partition("::")
        for schema in revisions(domain, op_type):
            revision_facts(schema)
    model = onnx.parser.parse_model(_SMALL_MODEL)
    kernel = np.random.default_rng(0).standard_normal((8, 8, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        run_analysis(path, read_skeleton(path), {}, InputSizes(), Limits())
