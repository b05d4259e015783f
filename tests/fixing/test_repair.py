"""Repairing an attribute from final outputs alone. The expected outputs come from the sound model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

from onnxray.cli.local.fix import command
from onnxray.fixing import OptionsError
from onnxray.running import open_model, run_model
from onnxray.running.repair import search
from onnxray.samples import SamplesError
from tests.running.models import ints, model
from tests.support.builders import noise, parsed

SHAPE = (2, 4, 7, 10)
LINEAR, NEAREST = 'mode = "linear"', 'mode = "nearest"'
CORNERS = 'coordinate_transformation_mode = "align_corners"'
POOL = "kernel_shape = [3, 3], strides = [2, 2]"
WEIGHTS = {
    "before": (4, 4, 1, 1),
    "after": (4, 4, 1, 1),
    "w": (4, 4, 3, 3),
    "row": (10,),
    "channel": (4,),
    "variance": np.full(4, 0.01, np.float32),
    "scales": np.array([1, 1, 1.7, 2.3], np.float32),
    "last": ints(-1),
    "second": ints(2),
    "left": ints(0, 0, 0, 2, 0, 0, 0, 0),
    "right": ints(0, 0, 0, 0, 0, 0, 0, 2),
    **{
        name: np.float32(value)
        for name, value in {"zero": 0, "one": 1, "six": 6, "e3": 1e-3, "e5": 1e-5}.items()
    },
    **{name: np.int64(value) for name, value in {"two": 2, "three": 3}.items()},
}
# The opset, the nodes from `a` to `b`, what is right in them, what is wrong, and the change.
FAMILIES = {
    "resize mode": (17, 'b = Resize<@>(a, "", scales)', NEAREST, LINEAR, "mode linear → nearest"),
    "resize corners": (
        17,
        f'b = Resize<{LINEAR}@>(a, "", scales)',
        f", {CORNERS}",
        "",
        "coordinate_transformation_mode half_pixel → align_corners",
    ),
    "old resize": (10, "b = Resize<@>(a, scales)", LINEAR, NEAREST, "mode nearest → linear"),
    "conv pads": (17, "b = Conv<pads = [@]>(a, w)", "1,1,1,1", "0,0,2,2", "pads [0, 0, 2, 2] → [1, 1, 1, 1]"),
    "ceil_mode": (17, f"b = MaxPool<{POOL}, ceil_mode = @>(a)", "1", "0", "ceil_mode 0 → 1"),
    "count_include_pad": (
        17,
        f"b = AveragePool<{POOL}, pads = [1, 1, 1, 1], count_include_pad = @>(a)",
        "1",
        "0",
        "count_include_pad 0 → 1",
    ),
    "pad mode": (17, 'b = Pad<mode = "@">(a, left)', "reflect", "edge", "mode edge → reflect"),
    "pads as an input": (
        17,
        "b = Pad(a, @)",
        "left",
        "right",
        "pads [0, 0, 0, 0, 0, 0, 0, 2] → [0, 0, 0, 2, 0, 0, 0, 0]",
    ),
    "softmax": (17, "b = Softmax<axis = @>(a)", "1", "-1", "axis -1 → 1"),
    "axes": (17, "m = ReduceMean<axes = [@]>(a) b = Sub(a, m)", "-1", "2", "axes [2] → [-1]"),
    "axes as an input": (18, "m = ReduceMean(a, @) b = Sub(a, m)", "last", "second", "axes [2] → [-1]"),
    "axis as an input": (17, "b = CumSum(a, @)", "two", "three", "axis 3 → 2"),
    "layer norm": (
        17,
        "s = Softmax(a) b = LayerNormalization<epsilon = @>(s, row)",
        "1e-5",
        "1e-3",
        "epsilon 0.001 → 1e-05",
    ),
    "batch norm": (
        17,
        "b = BatchNormalization<epsilon = @>(a, channel, channel, channel, variance)",
        "1e-3",
        "1e-5",
        "epsilon 1e-05 → 0.001",
    ),
    "written-out epsilon": (
        11,
        "s = Mul(a, a) e = Add(s, @) r = Sqrt(e) b = Div(a, r)",
        "e5",
        "e3",
        "epsilon 0.001 → 1e-05",
    ),
    "leaky": (17, "b = LeakyRelu<alpha = @>(a)", "0.2", "0.01", "alpha 0.01 → 0.2"),
    "hard sigmoid": (17, "b = HardSigmoid<alpha = @>(a)", "0.16666667", "0.2", "alpha 0.2 → 0.166667"),
    "gelu": (20, 'g = Gelu<approximate = "@">(a) b = Tanh(g)', "none", "tanh", "approximate tanh → none"),
    "clip": (10, "s = Mul(a, six) b = Clip<min = 0.0, max = @>(s)", "6.0", "1.0", "max 1 → 6"),
    "clip as an input": (17, "s = Mul(a, six) b = Clip(s, zero, @)", "six", "one", "max 1 → 6"),
    "depth to space": (
        17,
        'c = Concat<axis = 1>(a, x, x, a) b = DepthToSpace<blocksize = 2, mode = "@">(c)',
        "CRD",
        "DCR",
        "mode DCR → CRD",
    ),
    "triangle": (17, "b = Trilu<upper = @>(a)", "0", "1", "upper 1 → 0"),
}


def network(body, opset=17, inputs=""):
    nodes = f"a = Conv(x, before) {body} y = Conv(b, after)"
    return model(f"(float[n,4,h,w] x{inputs}) => (float[?,?,?,?] y) {{ {nodes} }}", opset, **WEIGHTS)


def answer(source, feed):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(source).run(None, feed)[0]


@pytest.fixture
def samples_of(tmp_path):
    def write(sound, *feeds):
        folder = tmp_path / f"samples-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for number, feed in enumerate(feeds or [{"x": noise("x", *SHAPE)}]):
            np.savez(folder / f"case{number}.npz", **feed, y=answer(sound, feed))
        return folder

    return write


@pytest.fixture
def run(tmp_path, fixing_process):
    def run(proto, samples, **options):
        onnx.save(proto, tmp_path / "run.onnx")
        opened = open_model(tmp_path / "run.onnx", tmp_path)
        return run_model(opened, samples=samples, process=fixing_process, **options).run

    return run


def repairs(result):
    assert result.path, result.fix.obstacles
    return [change for change in result.fix.changes if change.code == "repaired"]


def refusal(result):
    assert result.path is None and result.fix.outcome == "not_fixed"
    return result.fix.obstacles[0].reason


def assert_alike_on_other_inputs(result, sound, **more):
    feed = {"x": 2 * noise("unseen", 3, 4, 12, 10), **more}
    np.testing.assert_allclose(answer(result.path, feed), answer(sound, feed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_named_and_repaired(fix, run, samples_of, family):
    opset, body, right, wrong, change = FAMILIES[family]
    sound, faulty = (network(body.replace("@", each), opset) for each in (right, wrong))
    samples = samples_of(sound, {"x": noise("x", *SHAPE)}, {"x": noise("other", 1, 4, 8, 10)})
    op_type = body[: body.index("@")].rpartition(" = ")[2] if "<" not in body else None
    suspect = run(faulty, samples).expected.suspects[0]
    assert suspect.change == change and (op_type is None or op_type.startswith(suspect.op_type))
    result = fix(faulty, samples=samples, repair=True)
    [repaired] = repairs(result)
    assert repaired.names == [suspect.node] and repaired.message.endswith(f": {change}.")
    assert_alike_on_other_inputs(result, sound)


def leaky_pair(first, second):
    return network(f"l = LeakyRelu<alpha = {first}>(a) c = Conv(l, w) b = LeakyRelu<alpha = {second}>(c)")


def test_a_mistake_that_was_repeated_is_repaired_everywhere(fix, samples_of):
    result = fix(leaky_pair(0.01, 0.01), samples=samples_of(leaky_pair(0.2, 0.2)), repair=True)
    assert [change.names for change in repairs(result)] == [["l", "b"]]
    assert_alike_on_other_inputs(result, leaky_pair(0.2, 0.2))


def test_two_unlike_mistakes_are_both_repaired(fix, samples_of):
    result = fix(leaky_pair(0.01, 0.01), samples=samples_of(leaky_pair(0.1, 0.3)), repair=True)
    assert len(repairs(result)) == 2
    assert_alike_on_other_inputs(result, leaky_pair(0.1, 0.3))


def test_a_shared_constant_changes_for_one_node_only(fix, samples_of):
    body = "m = ReduceMean(a, last) c = Sub(a, m) k = ReduceMax(c, {}) b = Mul(c, k)"
    sound = network(body.format("second"), 18)
    result = fix(network(body.format("last"), 18), samples=samples_of(sound), repair=True)
    assert_alike_on_other_inputs(result, sound)


def test_a_node_in_a_function_is_repaired(fix, samples_of):
    def calling(axes):
        return parsed(
            f"""main (float[n,4,h,w] x) => (float[n,4,h,w] y) {{ y = ours.centre(x) }}
            <domain: "ours", opset_import: ["": 18]> centre (p) => (q) {{
                axes = Constant<value_ints = [{axes}]>() m = ReduceMean(p, axes) q = Sub(p, m) }}""",
            opset=18,
            imports=', "ours": 1',
        )

    assert_alike_on_other_inputs(fix(calling(2), samples=samples_of(calling(1)), repair=True), calling(1))


def test_a_declared_shape_follows_the_repair(fix, samples_of):
    def pooling(ceil_mode, width):
        node = f"y = MaxPool<{POOL}, ceil_mode = {ceil_mode}>(x)"
        return model(f"(float[2,4,7,10] x) => (float[2,4,3,{width}] y) {{ {node} }}")

    result = fix(pooling(0, 4), samples=samples_of(pooling(1, 5)), repair=True)
    assert repairs(result)
    onnx.checker.check_model(result.path, full_check=True)


def test_a_branch_that_no_sample_takes_is_not_guessed_at(fix, samples_of):
    def branching(alpha):
        branch = "{0} () => (float[?,?,?,?] {0}) {{ {0} = LeakyRelu<alpha = {1}>(a) }}"
        branches = f"then_branch = {branch.format('t', alpha)}, else_branch = {branch.format('e', alpha)}"
        return network(f"b = If<{branches}>(flag)", inputs=", bool flag")

    taken, other = ({"x": noise("x", *SHAPE), "flag": np.array(flag)} for flag in (True, False))
    assert "Two changes both fit" in refusal(
        fix(branching(0.01), None, samples_of(branching(0.2), taken), repair=True)
    )
    result = fix(branching(0.01), samples=samples_of(branching(0.2), taken, other), repair=True)
    assert_alike_on_other_inputs(result, branching(0.2), flag=np.array(False))


def test_two_changes_that_fit_are_both_named_and_neither_is_made(fix, run, samples_of):
    sound, faulty = (network(f"b = Clip(a, zero, {high})") for high in ("six", "e3"))
    samples = samples_of(sound, {"x": noise("x", *SHAPE) / 2})  # Nothing reaches 6.
    reason = refusal(fix(faulty, samples=samples, repair=True))
    assert "max 0.001 → 6" in reason and "max 0.001 → unset" in reason
    assert run(faulty, samples).expected.suspects[0].node == "b"


def test_a_bound_that_no_sample_reaches_is_not_guessed(fix, samples_of):
    sound, faulty = (
        model(f"(float[n] x) => (float[n] y) {{ y = Clip<min = {low}, max = 1.0>(x) }}", 10)
        for low in (-2.0, 0.0)
    )
    samples = samples_of(sound, {"x": np.linspace(-0.9, 3, 40, dtype=np.float32)})
    assert "Two changes both fit" in refusal(fix(faulty, samples=samples, repair=True))


@pytest.mark.parametrize("options", [{"float16": True}, {"dims": {"n": 2}}])
def test_the_rest_of_a_fix_works_on_the_repaired_model(fix, samples_of, options):
    result = fix(leaky_pair(0.01, 0.01), samples=samples_of(leaky_pair(0.2, 0.01)), repair=True, **options)
    assert repairs(result) and result.fix.expected.relative_error < 0.01


@pytest.mark.parametrize(("rows", "is_enough"), [(8, False), (80, True)])
def test_labels_serve_if_there_are_enough(fix, samples_of, rows, is_enough):
    sound, faulty = (
        model(f"(float[n,8] x) => (int64[?] y) {{ y = ArgMax<axis = {axis}, keepdims = 0>(x) }}")
        for axis in (1, 0)
    )
    result = fix(faulty, samples=samples_of(sound, {"x": noise("x", rows, 8)}), repair=True)
    assert repairs(result) if is_enough else "by chance" in refusal(result)


def test_pads_that_agree_only_at_even_sizes_need_an_odd_one(fix, samples_of):
    sound, faulty = (
        network(f"b = Conv<strides = [2, 2], {pads}>(a, w)")
        for pads in ('auto_pad = "SAME_UPPER"', "pads = [1,1,1,1]")
    )
    even, odd = {"x": noise("x", 1, 4, 8, 8)}, {"x": noise("x", 1, 4, 7, 7)}
    assert "Two changes both fit" in refusal(fix(faulty, samples=samples_of(sound, even), repair=True))
    assert_alike_on_other_inputs(fix(faulty, samples=samples_of(sound, even, odd), repair=True), sound)


@pytest.mark.parametrize("x", [np.zeros(SHAPE, np.float32), -np.ones(SHAPE, np.float32)])
def test_a_uniform_sample_proves_nothing(fix, run, samples_of, x):
    sound, faulty = (network(f"s = Add(a, row) b = LeakyRelu<alpha = {alpha}>(s)") for alpha in (0.2, 0.01))
    samples = samples_of(sound, {"x": x})
    assert "by chance" in refusal(fix(faulty, samples=samples, repair=True))
    assert run(faulty, samples).expected.suspects == []


def test_one_number_proves_nothing(fix, samples_of):
    sound, faulty = (
        model(f"(float[n] x) => (float[1] y) {{ l = LeakyRelu<alpha = {alpha}>(x) y = ReduceSum(l) }}")
        for alpha in (0.2, 0.01)
    )
    assert "by chance" in refusal(fix(faulty, samples=samples_of(sound, {"x": noise("x", 40)}), repair=True))


def test_a_change_that_only_helps_is_not_made(fix, run, samples_of):
    samples = samples_of(leaky_pair(0.21, 0.01))
    assert "no usual value" in refusal(fix(leaky_pair(0.01, 0.01), samples=samples, repair=True))
    assert run(leaky_pair(0.01, 0.01), samples).expected.suspects == []


def test_one_sample_that_disagrees_prevents_it(fix, samples_of):
    samples = samples_of(leaky_pair(0.2, 0.01))
    feed = {"x": noise("other", *SHAPE)}
    np.savez(samples / "last.npz", **feed, y=answer(leaky_pair(0.3, 0.01), feed))
    assert "no usual value" in refusal(fix(leaky_pair(0.01, 0.01), samples=samples, repair=True))


def test_a_sound_model_is_not_searched(fix, run, samples_of, monkeypatch):
    sound = leaky_pair(0.2, 0.2)
    result = fix(sound, samples=samples_of(sound), repair=True)
    assert repairs(result) == [] and "nothing was repaired" in result.fix.notes[0]
    monkeypatch.setattr(search, "rerunning", None)
    ran = run(sound, samples_of(sound))
    assert ran.expected.suspects == [] and "cut_short" not in [each.code for each in ran.findings]


def test_a_search_that_runs_out_of_time_says_so_and_leaves_no_gap(run, samples_of, monkeypatch):
    monkeypatch.setattr(search, "_RUN_SECONDS", 0)
    ran = run(leaky_pair(0.01, 0.01), samples_of(leaky_pair(0.2, 0.2)))
    assert ran.gaps == [] and any("There was time for 0 of" in each.message for each in ran.findings)


def test_it_needs_expected_outputs(fix, tmp_path):
    with pytest.raises(OptionsError, match="needs samples"):
        fix(leaky_pair(0.2, 0.2), repair=True)
    np.savez(tmp_path / "inputs.npz", x=noise("x", *SHAPE))
    with pytest.raises(SamplesError, match="expected outputs"):
        fix(leaky_pair(0.2, 0.2), samples=tmp_path / "inputs.npz", repair=True)


@pytest.mark.parametrize("external", [False, True])
def test_the_command_repairs_a_model_with_large_weights(tmp_path, samples_of, external):
    def deep(axis):
        nodes = f"a = MatMul(x, u) s = Softmax<axis = {axis}>(a) c = MatMul(s, v) y = Add(c, x)"
        return model(f"(float[n,40] x) => (float[n,40] y) {{ {nodes} }}", u=(40, 40), v=(40, 40))

    samples = samples_of(deep(1), {"x": noise("x", 3, 40)})
    onnx.save(deep(0), tmp_path / "wrong.onnx", save_as_external_data=external)
    arguments = [tmp_path / "wrong.onnx", "-o", tmp_path / "right.onnx", "--repair", "--samples", samples]
    done = CliRunner().invoke(command, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    assert "axis 0 → -1" in done.output and "gives the expected outputs" in done.output
    feed = {"x": noise("unseen", 5, 40)}
    np.testing.assert_allclose(answer(tmp_path / "right.onnx", feed), answer(deep(1), feed), atol=1e-5)


def test_a_repair_is_not_called_verified_on_no_expected_outputs(fix, samples_of):
    samples = samples_of(network("b = LeakyRelu<alpha = 0.2>(a)"))
    np.savez(samples / "inputs-only.npz", x=noise("x", 1, *SHAPE[1:]))
    result = fix(network("b = LeakyRelu<alpha = 0.01>(a)"), samples=samples, repair=True, dims={"n": 1})
    assert result.path is None
    assert "cannot be verified" in result.fix.obstacles[0].reason
