"""Drawn probes find limits that depend on sizes and settings, which the node tests do not vary."""

from itertools import islice
from typing import get_args
from zlib import crc32

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator

from onnxray.analysis import analyze
from onnxray.probing.answers import inputs_for
from onnxray.probing.drawing import drawn_probes
from onnxray.probing.forms import FORMS
from onnxray.probing.probes import operator_of
from onnxray.probing.runtime import CachedLoader, Outcome
from onnxray.probing.seeds import all_seeds
from onnxray.probing.target import probe_target
from onnxray.report.compatibility import Trait
from onnxray.targets import Target, TargetError, parse_target
from onnxray.targets.definition.parsing import as_definition, one_per_line
from onnxray.targets.explaining.reasons import TRAITS
from onnxray.targets.judging.rules import known_failure
from tests.targets.models import judge, write

POOL = "(float[1,2,6,6] x) => (y) {{ y = MaxPool <kernel_shape = [{0}, {0}], {1}> (x) }}"
PLAIN = "(float[1,3,4] x) => (y) {}"
SLICE = """<int64[1] a = {{{}}}, int64[1] b = {{{}}}, int64[1] axis = {{2}}, int64[1] step = {{{}}}> {{
y = Slice(x, a, b, axis, step) }}"""
CASES = {
    "(float[2,3] x) => (y) { y = Relu(x) }": {"batch"},
    "(float[1,0] x) => (y) { y = Relu(x) }": {"empty_output"},
    "(float[1,3] x, float[3] z) => (y) { y = Add(x, z) }": {"mixed_ranks", "vector_among_matrices"},
    "(float[1,3,1] x, float[1,3,4] z) => (y) { y = Mul(x, z) }": {
        "first_input_repeated",
        "last_axis_repeated",
    },
    "(float[1,3] x, float[1,1] z) => (y) { y = Mul(x, z) }": {"later_input_repeated", "single_element"},
    PLAIN.format("{ y = Softmax(x) }"): {"negative_axis", "final_axis"},
    PLAIN.format("{ y = ReduceMax <axes = [0]> (x) }"): {"first_axis", "axis_of_length_1"},
    "(float[3] x) => (y) { y = ReduceMax <keepdims = 0> (x) }": {
        "scalar_output",
        "first_axis",
        "final_axis",
        "every_axis",
    },
    "(float[1,2,3,4] x) => (y) { y = Transpose <perm = [0, 2, 1, 3]> (x) }": {"second_axis", "middle_axis"},
    PLAIN.format("<int64[1] s = {-1}> { y = Reshape(x, s) }"): {
        "vector_output",
        "first_axis",
        "negative_position",
    },
    PLAIN.format("<int64[3] s = {0, 3, 4}> { y = Reshape(x, s) }"): {"unchanged_shape", "size_of_zero"},
    PLAIN.format("<int64[5] s = {1, 3, 1, 2, 2}> { y = Reshape(x, s) }"): {"output_of_rank_5"},
    PLAIN.format(SLICE.format(3, 0, -2)): {"final_axis", "negative_step", "long_step"},
    "(float[1,5] x) => (y, z) <int64[2] s = {2, 3}> { y, z = Split <axis = 1> (x, s) }": {
        "second_axis",
        "final_axis",
        "uneven_parts",
    },
    # Six pixels need two more for a window of three, and one more for a window of two.
    POOL.format(3, 'auto_pad = "SAME_UPPER"'): {"padding"},
    POOL.format(2, 'auto_pad = "SAME_UPPER"'): {"even_kernel", "padding", "uneven_padding"},
    POOL.format(2, 'auto_pad = "SAME_UPPER", strides = [2, 2]'): {"even_kernel"},
    "(float[1,2,4] x, float[2,1,1] w) => (y) { y = Conv <group = 2> (x, w) }": {"depthwise"},
    # Six pixels and two of padding hold two windows of two at a stride of 4. A third would start at the ninth.
    POOL.format(2, "strides = [4, 4], pads = [1, 1, 1, 1], ceil_mode = 1"): {
        "even_kernel",
        "padding",
        "dropped_window",
    },
    POOL.format(3, "strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1"): {"padding"},
    PLAIN.format('<float[3] s = {1, 1, 2.1}> { y = Resize(x, "", s) }'): {"final_axis", "rounded_size"},
    # Pixel 2 of 6 lies at 2.5 / 1.7 - 0.5 = 0.97 by the scale, and at 1.17 by the sizes.
    PLAIN.format('<float[3] s = {1, 1, 1.7}> { y = Resize <mode = "linear"> (x, "", s) }'): {
        *("final_axis", "fractional_scale", "rounded_size", "inexact_scale")
    },
    PLAIN.format("{ y = RandomNormalLike(x) }"): {"unread_input"},
    "(float[3] x, float[3] z) => (y, a) { a = Neg(z)  y = RandomNormalLike(x) }": set(),
    PLAIN.format("<int64[6] p = {0, 0, 0, 0, 1, 1}> { y = Pad(x, p) }"): {
        *("second_axis", "final_axis", "padded_last_axis", "trailing_padding")
    },
    PLAIN.format('<int64[6] p = {0, 0, 0, 0, 1, 0}> { y = Pad(x, p, "") }'): {
        "second_axis",
        "blank_last_input",
    },
    "(int64[3] x) => (int64[3] y) { y = Neg(x) }": {"int64_input", "int64_output"},
    PLAIN.format("{ i = Cast <to = 6> (x)  y = Cast <to = 1> (i) }"): {"truncated_input"},
    PLAIN.format("{ i = Cast <to = 9> (x)  y = Cast <to = 1> (i) }"): set(),
    PLAIN.format('<int64[3] s = {1, 3, 3}> { y = Resize(x, "", "", s) }'): {
        "final_axis",
        "shrinking",
        "fractional_scale",
    },
}


@pytest.fixture(scope="module")
def seeds():
    return all_seeds()


def of(seeds, op_type):
    return [seed for seed in seeds if operator_of(seed.model) == f"::{op_type}"]


@pytest.mark.parametrize("graph", CASES)
def test_a_nodes_traits(tmp_path, graph):
    uses = analyze(write(tmp_path, graph)).operator_uses
    assert set(uses.uses[uses.by_node[-1]].traits) == CASES[graph]


@pytest.mark.parametrize(
    "graph",
    [
        "(float x, float[3] z) => (float y) { y = PRelu(x, z) }",
        """(float[3] x) => (float[3] y) <int64[1] z = {0}> {
        y = Neg(x)  e = Slice(x, z, z)  = Concat <axis = 0> (e, x) }""",
        "(float[2,3] x) => (float[2,3] y) { y = Add(x, x)  = Add(x, x) }",
    ],
)
def test_a_malformed_node_is_still_analysed(tmp_path, graph):
    assert analyze(write(tmp_path, graph)).nodes[0].outputs[0].name == "y"


@pytest.mark.parametrize(("length", "verdict"), [("1", "blocked"), ("5", "runs"), ("t", "runs")])
def test_the_length_that_a_free_axis_is_traced_at_meets_no_failure(tmp_path, length, verdict):
    target = "{ops: [ReduceMax], failures: {ReduceMax: {unless: [{without: axis_of_length_1}]}}}"
    path = write(tmp_path, f"(float[1,{length},8] x) => (y) {{ y = ReduceMax <axes = [1]> (x) }}")
    assert judge(path, target).verdict == verdict


def test_a_report_without_traits_meets_no_failure_that_needs_one_to_be_absent(tmp_path):
    target = parse_target("{ops: [Relu], failures: {Relu: {rules: [{without: batch}]}}}", "ours")
    (use,) = analyze(write(tmp_path, "(float[1,3] x) => (y) { y = Relu(x) }")).operator_uses.uses
    assert known_failure(use, target) and not known_failure(replace(use, traits=None), target)


def test_every_trait_has_words():
    assert set(TRAITS) == set(get_args(Trait))


def test_a_target_of_ones_own_may_rule_a_trait_out(tmp_path):
    target = "ops: {MaxPool: {rules: [{without: uneven_padding}]}}"
    assert judge(write(tmp_path, POOL.format(3, 'auto_pad = "SAME_UPPER"')), target).verdict == "runs"
    (issue,) = judge(write(tmp_path, POOL.format(2, 'auto_pad = "SAME_UPPER"')), target).issues
    assert issue.reason == "MaxPool is not supported with a padding that differs between the sides."
    with pytest.raises(TargetError, match='"uneven_padding"'):
        parse_target(target.replace("uneven", "unevn"), "ours")


def test_every_form_gives_valid_probes_and_the_same_each_time(seeds):
    for op_type in FORMS:
        first, second = (
            [model for _, model in islice(drawn_probes(of(seeds, op_type), 24), 8)] for _ in "ab"
        )
        assert first == second and any(model.graph.name.startswith("drawn") for model in first), op_type


@pytest.mark.parametrize("op_type", ["Conv", "Gather", "Gemm", "Reshape", "Slice", "Split", "Where"])
def test_a_drawn_probe_declares_the_shapes_that_the_reference_computes(seeds, op_type):
    probes = [(seed, seed.model) for seed, _ in islice(drawn_probes(of(seeds, op_type), 23), 30)]
    compared = 0
    for seed, model in probes:
        inputs = inputs_for(model, seed)
        if seed.name.startswith("drawn") and inputs and all(each.size for each in inputs.values()):
            for port, found in zip(
                model.graph.output, ReferenceEvaluator(model).run(None, inputs), strict=True
            ):
                assert np.shape(found) == tuple(dim.dim_value for dim in port.type.tensor_type.shape.dim)
            compared += 1
    assert compared > 10


def probed(folder, seeds, op_type, outcome_of):
    class Engine:
        identity = "engine 1.0"

        def outcome(self, path, inputs):
            model = onnx.load(path)
            return outcome_of(model, inputs) if model.graph.node[0].op_type == op_type else Outcome()

    chosen = of(seeds, op_type)[:2]
    loader = CachedLoader(Engine(), folder / "cache", chosen)
    target = probe_target(Target("ours", "ours"), chosen, loader, lambda *_: None, blames_types=False)
    return one_per_line(as_definition(target))


def first_shape(model):
    return [dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim]


def test_one_fault_that_ends_in_refusals_and_in_wrong_answers_is_one_failure(tmp_path, seeds):
    def outcome_of(model, inputs):
        shape = first_shape(model)
        if len(shape) < 2 or shape[0] < 2:
            return Outcome(None, "right")
        return Outcome("No.") if shape[-1] % 2 else Outcome(None, "wrong")

    target = probed(tmp_path, seeds, "Sin", outcome_of)
    assert judge(write(tmp_path, "(float[1,9,9] x) => (y) { y = Sin(x) }"), target).verdict == "runs"
    result = judge(write(tmp_path, "(float[9,9] x) => (y) { y = Sin(x) }"), target)
    assert result.verdict == "blocked"
    assert result.issues[0].reason == "Sin fails or gives wrong answers with a first axis longer than 1."


def test_a_failure_that_no_rule_can_pin_down_is_unknown_with_its_share(tmp_path, seeds):
    def outcome_of(model, inputs):
        is_double = model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
        return (
            Outcome("No.") if is_double and crc32(model.SerializeToString()) % 4 else Outcome(None, "right")
        )

    target = probed(tmp_path, seeds, "Sin", outcome_of)
    assert judge(write(tmp_path, "(float[9] x) => (y) { y = Sin(x) }"), target).verdict == "runs"
    (issue,) = judge(write(tmp_path, "(double[1,3,3] x) => (y) { y = Sin(x) }"), target).issues
    assert issue.effect == "unknown" and "% of such probes did" in issue.reason
