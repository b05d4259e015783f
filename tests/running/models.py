"""Small models in `onnx.parser` syntax, and ways to read a run."""

import numpy as np
from onnx import numpy_helper

from tests.support.builders import noise, parsed


def model(text, opset=17, imports="", **weights):
    """A tuple stands for float32 noise of that shape."""
    imports += ', "com.microsoft": 1' * ("com.microsoft." in text) + ', "ai.onnx.ml": 3' * (
        "ai.onnx.ml." in text
    )
    arrays = {name: noise(name, *each) if isinstance(each, tuple) else each for name, each in weights.items()}
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    return parsed(f"main {text}", *tensors, opset=opset, imports=imports)


def ints(*values):
    return np.array(values, np.int64)


def half(*shape):
    return noise("half", *shape).astype(np.float16)


def layers(count=4, width=32, prefix="", **changed):
    """A stack of MatMul and Tanh, with weights w0, w1 and so on."""
    names = ["x", *(f"{prefix}h{layer}" for layer in range(count - 1)), "y"]
    body = " ".join(
        f'["/{prefix}block.{n}/MatMul"] {prefix}m{n} = MatMul({names[n]}, w{n}) '
        f'["/{prefix}block.{n}/Tanh"] {names[n + 1]} = Tanh({prefix}m{n})'
        for n in range(count)
    )
    weights = {f"w{n}": layer_weight(n, width) for n in range(count)}
    return model(f"(float[N,{width}] x) => (float[N,{width}] y) {{ {body} }}", **weights | changed)


def layer_weight(layer, width=32):
    return noise(f"w{layer}", width, width) * np.float32(2 / width**0.5)


def alarms(run):
    return {finding.code: finding.severity for finding in run.findings if finding.severity != "info"}


def finding(run, code):
    [found] = [each for each in run.findings if each.code == code]
    assert all(name[:20] in found.message for name in found.named)
    return found
