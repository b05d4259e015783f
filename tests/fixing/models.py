"""Small models in onnx.parser syntax, and a judge that runs both files by itself, on inputs of its own."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from onnxray.modelfile.editing import all_nodes


def parsed(graph, *, opset=17, ir=8, imports="", **weights):
    """A weight is an array, or the shape of a positive float32 one."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]> g {graph}')
    generator = np.random.default_rng(0)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = generator.uniform(0.1, 1, weight).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def lacking(*operators):
    return {"extends": "ort-cpu-1.32", "remove": list(operators)}


def operators(path):
    return [node.op_type for node in all_nodes(onnx.load(path, load_external_data=False))]


def codes(result):
    return {change.code for change in result.fix.changes}


def reasons(result):
    return " ".join(obstacle.reason for obstacle in result.fix.obstacles)


def unseen_inputs(model, **dims):
    """Free sizes are 3. Integers run from -3 to 2, so that negative indices are among them."""
    generator, feed = np.random.default_rng(12345), {}
    stored = {tensor.name for tensor in model.graph.initializer}
    for port in model.graph.input:
        if port.name not in stored:
            tensor = port.type.tensor_type
            shape = [dim.dim_value or dims.get(dim.dim_param, 3) for dim in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            numbers = generator.integers(-3, 3, shape) if dtype.kind in "ib" else generator.normal(size=shape)
            feed[port.name] = np.asarray(numbers).astype(dtype)
    return feed


def run(model, feed, *, optimise=True):
    """Unoptimised, QDQ computes in float, and so cannot saturate on an x86 processor without VNNI."""
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def assert_same(model, result, feed=None, tolerance=1e-5):
    assert result.path, reasons(result)
    feed = unseen_inputs(model) if feed is None else feed
    for new, old in zip(run(result.path, feed), run(model, feed), strict=True):
        assert (new.dtype, new.shape) == (old.dtype, old.shape)
        np.testing.assert_allclose(new, old, rtol=tolerance, atol=tolerance)


def cosine(model, result, feed, **settings):
    new, old = (run(each, feed, **settings)[0].ravel().astype(np.float64) for each in (result.path, model))
    return new @ old / np.linalg.norm(new) / np.linalg.norm(old)
