"""Nodes that no input can make work: each fails in ONNX Runtime, and its mended twin runs."""

import numpy as np
import pytest

from tests.analysis.outcomes import runs_at
from tests.support.builders import parsed, tensor, weight
from tests.support.checked import codes, places


def graph(body, *stored, **integers):
    constants = [tensor(name, values, "int64") for name, values in integers.items()]
    return parsed(f"g (float[2, 4, 3] x) => (int64 count) {{ {body} count = Size(y) }}", *stored, *constants)


def gather(indices, op_type="Gather"):
    return graph(f"[it] y = {op_type}<axis = 1>(x, at)", at=indices)


def quantize(axis):
    return graph(f"[it] y = QuantizeLinear<axis = {axis}>(x, scales)", tensor("scales", [1, 2, 3], "float32"))


def lstm(batch, width=3):
    stored = [weight("w", 1, 8, width), weight("r", 1, 8, 2), weight("state", 1, batch, 2)]
    return graph('[it] y = LSTM<hidden_size = 2>(x, w, r, "", "", state, state)', *stored)


def branches(first, second):
    body = """total = ReduceSum<keepdims = 0>(x) flag = Cast<to = 9>(total)
        [it] y = If<then_branch = a () => (float[?] p) { p = Reshape(x, first) },
                    else_branch = b () => (float[?] q) { q = Reshape(x, second) }>(flag)"""
    return graph(body, first=[first], second=[second])


BROKEN_AND_MENDED = {
    "index too high": (gather([0, 4]), gather([0, 3])),
    "index too low": (gather(-5), gather(-4)),
    "one of many indices": (gather(np.arange(500) % 5), gather(np.arange(500) % 4)),
    "element index": (gather([[[4]]], "GatherElements"), gather([[[3]]], "GatherElements")),
    "scales for another axis": (quantize(1), quantize(-1)),
    "scales for no axis": (quantize(3), quantize(2)),
    "scalar bounds": (graph("[it] y = Slice(x, a, b)", a=0, b=1), graph("y = Slice(x, a, b)", a=[0], b=[1])),
    "integer Mod on floats": (graph("[it] y = Mod(x, x)"), graph("y = Mod<fmod = 1>(x, x)")),
    "state for another batch": (lstm(1), lstm(4)),
    "weights for another width": (lstm(4, width=5), lstm(4)),
    "neither branch": (branches(20, 21), branches(24, 21)),
}


@pytest.mark.parametrize("name", BROKEN_AND_MENDED)
def test_a_node_that_fails_on_every_input_is_an_error(report_of, name):
    broken, mended = BROKEN_AND_MENDED[name]
    assert (runs_at(broken), runs_at(mended)) == (False, True)
    assert places(report_of(broken), "shape_error") == ["it"]
    assert "shape_error" not in codes(report_of(mended))


def test_an_index_beyond_an_assumed_size_is_no_error(report_of):
    proto = parsed("g (float[n] x) => (float y) { y = Gather(x, at) }", tensor("at", 20_000, "int64"))
    assert runs_at(proto, {"n": 20_001})
    assert codes(report_of(proto)) == {"assumed_dims_unfit"}
