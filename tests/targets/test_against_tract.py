"""Forms that exporters write and tract refuses, each beside its near misses, set against real loads."""

import pytest

from onnxray.probing.runtime import RuntimeLoader
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RuntimeProcess
from tests.targets.models import judge, write


def zeros(attribute, value_info):
    nodes = f"z = ConstantOfShape{attribute}(s) y = Add(x, z)"
    return f"(float[2] x) => (float[2] y) <int64[1] s = {{2}}{value_info}> {{ {nodes} }}"


def flattened(shape, before="Relu(x)"):
    return f"(float[{shape}] x) => (float[?,?] y) {{ h = {before}  y = Flatten(h) }}"


# The graph, and words of the reason or advice if tract refuses it.
CASES = {
    "default zeros in value_info": (zeros("", ", float[2] z"), "value_info"),
    "default zeros": (zeros("", ""), None),
    "given zeros in value_info": (zeros("<value = float[1] {0}>", ", float[2] z"), None),
    "two free axes": (flattened("n,t,4"), "more than 1 free dimension"),
    "one free axis": (flattened("n,3,4"), None),
    "two free axes of which one is pooled": (flattened("n,3,t", "ReduceMax <axes = [2]> (x)"), None),
    "no free axis": (flattened("2,3,4"), None),
}


@pytest.fixture(scope="module")
def tract():
    with RuntimeProcess("tract") as process:
        try:
            yield RuntimeLoader(process)
        except RuntimeFailure as failure:
            pytest.skip(failure.message)


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_is_that_of_a_real_load(tmp_path, tract, case):
    graph, words = CASES[case]
    path = write(tmp_path, graph)
    assert (tract.refusal(path) is None) == (words is None)
    result = judge(path, "tract")
    assert result.verdict == ("blocked" if words else "runs")
    assert (words or "") in " ".join(f"{issue.reason} {issue.advice}" for issue in result.issues)
