"""A refusal that holds on only some machines gives `unknown`."""

import onnx
import pytest

from onnxray.probing.runtime import CachedLoader, Outcome
from onnxray.probing.seeds import Seed
from onnxray.probing.target import probe_target
from onnxray.targets import Target, TargetError, parse_target
from onnxray.targets.definition.parsing import as_definition, one_per_line
from scripts.doubts import with_cpu_doubts, with_doubts_of
from tests.targets.models import judge, write

BFLOAT16, FLOAT16 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16


class Machine:
    """Stands for a runtime on a CPU where it refuses each operator in one type."""

    def __init__(self, identity, **refused):
        self.identity, self.refused = identity, refused

    def outcome(self, path, inputs):
        graph = onnx.load(path).graph
        dtype = graph.output[0].type.tensor_type.elem_type
        return Outcome("No kernel." if self.refused.get(graph.node[0].op_type) == dtype else None)


def one_node(folder, op_type, dtype):
    return write(folder, f"({dtype}[2] x) => ({dtype}[2] y) {{ y = {op_type}(x) }}")


def test_what_two_cpus_disagree_on_is_unknown_even_after_a_new_fit(tmp_path):
    seeds = [Seed(name, onnx.load(one_node(tmp_path, name, "float")), {}) for name in ("Relu", "Tanh")]
    first = CachedLoader(Machine("first", Relu=BFLOAT16, Tanh=FLOAT16), tmp_path)
    second = CachedLoader(Machine("second", Tanh=FLOAT16), tmp_path)

    def fit(loader):
        blank = Target("ours", "ours", complete=False)
        return probe_target(blank, seeds, loader, lambda *_: None, blames_types=False)

    def verdicts(target):
        definition = one_per_line(as_definition(target))
        nodes = [("Relu", "bfloat16"), ("Tanh", "float16"), ("Relu", "float")]
        return [judge(one_node(tmp_path, *node), definition).verdict for node in nodes]

    fitted = fit(first)
    assert verdicts(fitted) == ["blocked", "blocked", "runs"]
    assert with_cpu_doubts(fitted, seeds, first) == fitted
    doubted = with_cpu_doubts(fitted, seeds, second)
    for target in (doubted, with_doubts_of(doubted, fitted), with_doubts_of(doubted, fit(second))):
        assert verdicts(target) == ["unknown", "blocked", "runs"]
    assert with_doubts_of(doubted, doubted) == doubted
    assert with_cpu_doubts(with_doubts_of(doubted, fitted), seeds, second) == doubted


def test_a_failure_with_advice_outlasts_a_fit_and_gives_its_own_words(tmp_path):
    advised = "{caveat: it overheats, advice: Use a Tanh}"
    stored = parse_target(f"{{ops: [Relu], failures: {{Relu: [{advised}, {{opsets: [7, 9]}}]}}}}", "ours")
    fitted = parse_target("{ops: [Relu], failures: {Relu: {types: [float32]}}}", "ours")
    target = with_doubts_of(stored, fitted)
    (kept, _), (learnt,) = (each.failures["ai.onnx::Relu"] for each in (stored, fitted))
    assert target.failures["ai.onnx::Relu"] == (kept, learnt)
    (issue,) = judge(one_node(tmp_path, "Relu", "float"), one_per_line(as_definition(target))).issues
    assert (issue.reason, issue.advice) == ("Relu is known to fail here: it overheats.", "Use a Tanh.")


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceSumSquare"])
def test_openvino_does_not_block_a_bfloat16_reduction_that_some_cpus_load(tmp_path, op_type):
    graph = f"(bfloat16[3,2] x, int64[1] axes) => (bfloat16[?,?] y) {{ y = {op_type}(x, axes) }}"
    result = judge(write(tmp_path, graph, opset=18), "openvino")
    assert result.verdict == "unknown"
    assert "depends on the CPU" in result.issues[0].reason


@pytest.mark.parametrize(
    "definition",
    ["ops: {Relu: {doubt: why}}", "{ops: [Relu], failures: {Relu: {certain_for: {doubt: why}}}}"],
)
def test_a_doubt_is_refused_outside_a_failure(definition):
    with pytest.raises(TargetError, match="`doubt` belongs"):
        parse_target(definition, "ours")
