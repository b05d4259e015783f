"""The finding `may_saturate`."""

import numpy as np
import pytest

from onnxray.analysis import analyze
from tests.fixing.models import parsed

PRODUCT = "(uint8[1,64] x) => (int32[1,64] y) { [it] y = MatMulInteger(x, w) }"
SETTINGS = "<float s = {0.1}, uint8 z = {0}>"
QDQ = f"""(float[1,4,8,8] x) => (float[1,4,6,6] y) {SETTINGS} {{
    q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, s)  [it] y = Conv<group=%d>(a, b) }}"""  # noqa: E501
WEIGHTS_ONLY = (
    "(float[1,64] x) => (float[1,64] y) <float s = {0.1}> { b = DequantizeLinear(w, s)  y = MatMul(x, b) }"
)


@pytest.mark.parametrize(
    ("graph", "weight", "saturates"),
    [
        (PRODUCT, np.full((64, 64), 65, np.int8), True),  # 2 * 255 * 65 is 33,150.
        (PRODUCT, np.full((64, 64), -65, np.int8), True),
        (PRODUCT, np.full((64, 64), -64, np.int8), False),
        (PRODUCT, np.full((64, 64), 255, np.uint8), False),
        (QDQ % 1, np.full((4, 4, 3, 3), 127, np.int8), True),
        (QDQ % 4, np.full((4, 1, 3, 3), 127, np.int8), False),
        (WEIGHTS_ONLY, np.full((64, 64), 127, np.int8), False),
    ],
)
def test_only_wide_signed_weights_in_an_integer_product_may_saturate(tmp_path, graph, weight, saturates):
    path = tmp_path / "model.onnx"
    path.write_bytes(parsed(graph, w=weight).SerializeToString())
    found = [each for each in analyze(path).findings if each.code == "may_saturate"]
    assert [place.name for each in found for place in each.places] == ["it"] * saturates
