"""The kind of int8 follows the model and the target, and a node gives up as little as it can."""

import numpy as np
import onnx
import pytest

from onnxray.analysis import analyze
from onnxray.fixing import OptionsError
from onnxray.fixing.precision.harm import likely_loss, share_out
from onnxray.fixing.verify.reference import AnswerPair
from onnxray.report.input_sizes import InputSizes
from onnxray.running import open_model
from onnxray.running.inputs.trials import Trial
from tests.fixing.models import cosine, operators, parsed, reasons, run


@pytest.fixture
def normal():
    generator = np.random.default_rng(5)
    return lambda *shape: generator.normal(size=shape).astype(np.float32)


@pytest.fixture
def images(tmp_path, normal):
    for number in range(8):
        (tmp_path / "images").mkdir(exist_ok=True)
        np.savez(tmp_path / "images" / f"{number}.npz", x=normal(1, 16, 8, 8))
    return tmp_path / "images"


@pytest.fixture
def network(normal):
    graph = """(float[1,16,8,8] x) => (float[1,16] y) <int64[2] flat = {1, -1}> {
        [conv] a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  f = Reshape(r, flat)
        [head] y = Gemm<transB=1>(f, v, b) }"""
    return parsed(graph, w=normal(16, 16, 3, 3), b=normal(16), v=normal(16, 1024))


@pytest.fixture
def decoder(normal):
    """48 is no multiple of the block size."""
    graph = """(int64[1,n] ids, float[1,m,48] past_key) => (float[1,k,100] y, float[1,k,48] present_key) {
        e = Gather(table, ids)  present_key = Concat<axis=1>(past_key, e)  h = MatMul(present_key, w)
        tied = Transpose(table)  y = MatMul(h, tied) }"""
    return parsed(graph, table=normal(100, 48), w=normal(48, 48))


def kept(result):
    return [name for change in result.fix.changes if change.code == "kept_in_float" for name in change.names]


@pytest.mark.parametrize(
    ("asked", "has_samples", "mode", "quantizers"),
    [
        (None, True, "static", {"QuantizeLinear", "DynamicQuantizeLinear"}),
        (None, False, "dynamic", {"DynamicQuantizeLinear"}),
        ("static", True, "static", {"QuantizeLinear"}),
        ("dynamic", True, "dynamic", {"DynamicQuantizeLinear"}),
        ("weights", True, "weights", set()),
    ],
)
def test_each_mode_writes_its_form(fix, network, images, normal, asked, has_samples, mode, quantizers):
    result = fix(network, int8=True, int8_mode=asked, samples=images if has_samples else None)
    assert result.fix.int8_mode == mode, reasons(result)
    assert {each for each in operators(result.path) if each.endswith("QuantizeLinear")} == quantizers
    assert result.fix.after.file_bytes < 0.35 * result.fix.before.file_bytes
    assert cosine(network, result, {"x": normal(1, 16, 8, 8)}) > 0.99


def test_samples_do_not_make_products_static(fix, normal, tmp_path):
    np.savez(tmp_path / "rows.npz", x=normal(8, 64))
    model = parsed("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    result = fix(model, int8=True, samples=tmp_path / "rows.npz")
    assert result.fix.int8_mode == "dynamic" and not any("calibrated" in note for note in result.fix.notes)


@pytest.mark.parametrize("options", [{"int8_mode": "weights"}, {"int8": True, "int8_mode": "static"}])
def test_a_mode_needs_int8_and_static_needs_samples(fix, network, options):
    with pytest.raises(OptionsError, match=r"needs (int8|samples)"):
        fix(network, **options)


@pytest.mark.parametrize(
    ("target", "product"),
    [(None, "MatMulNBits"), ("ort-cuda", "MatMulNBits"), ("ort-cpu-1.20", "MatMulInteger")],
)
def test_a_decoder_gets_blocks_where_the_target_has_them(fix, decoder, normal, target, product):
    result = fix(decoder, target, int8=True)
    assert operators(result.path).count(product) == 2, reasons(result)
    assert cosine(decoder, result, {"ids": np.int64([[3, 99]]), "past_key": normal(1, 4, 48)}) > 0.999


@pytest.mark.parametrize(("cache", "mode"), [("past_key", "weights"), ("past_values", "dynamic")])
def test_a_decoder_is_known_by_its_cache_and_not_by_integer_inputs(fix, normal, cache, mode):
    """The first takes embeddings, as a vision-language model's does. The second forecasts a series."""
    other = "float[1,n,64] inputs_embeds" if cache == "past_key" else "int64[1,1] category"
    new = "Identity(inputs_embeds)" if cache == "past_key" else "Gather(w, category)"
    graph = f"""({other}, float[1,m,64] {cache}) => (float[1,k,64] y, float[1,k,64] present_key) {{
        e = {new}  present_key = Concat<axis=1>({cache}, e)  y = MatMul(present_key, v) }}"""
    result = fix(parsed(graph, w=normal(64, 64), v=normal(64, 64)), int8=True)
    assert result.path and result.fix.int8_mode == mode, reasons(result)


@pytest.mark.parametrize("has_samples", [True, False])
def test_tensorrt_gets_symmetric_int8(fix, network, images, normal, has_samples):
    result = fix(network, "tensorrt", int8=True, samples=images if has_samples else None)
    assert result.path, reasons(result)
    graph = onnx.load(result.path).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for node in graph.node:
        if node.op_type.endswith("uantizeLinear"):
            assert stored[node.input[2]].dtype == np.int8 and not stored[node.input[2]].any()
    assert result.fix.after.file_bytes < 0.35 * result.fix.before.file_bytes
    assert ("QuantizeLinear" in operators(result.path)) == has_samples
    assert cosine(network, result, {"x": normal(1, 16, 8, 8)}) > 0.99


def test_nnapi_takes_every_quantized_node(fix, network, images):
    result = fix(network, "ort-nnapi", int8=True, samples=images)
    assert (result.fix.after.verdict, kept(result)) == ("runs", []), reasons(result)
    graph = onnx.load(result.path).graph
    producers = {node.output[0]: node for node in graph.node}
    scale = producers[next(node for node in graph.node if node.op_type == "Gemm").input[1]].input[1]
    assert [list(each.dims) for each in graph.initializer if each.name == scale] == [[]]


def test_a_mode_that_the_target_lacks_is_refused(fix, network):
    result = fix(network, "tensorrt", int8=True, int8_mode="dynamic")
    assert result.path is None and "takes none of the nodes in dynamic int8" in reasons(result)


def test_a_static_convolution_does_not_saturate(fix, tmp_path):
    """Every product is as large as it can be. Optimised, the node computes in integers."""
    model = parsed(
        "(float[n,64,4,4] x) => (float[n,16,4,4] y) { y = Conv(x, w) }", w=np.ones((16, 64, 1, 1), np.float32)
    )
    np.savez(tmp_path / "ones.npz", x=np.ones((4, 64, 4, 4), np.float32))
    result = fix(model, int8=True, samples=tmp_path / "ones.npz")
    assert "QuantizeLinear" in operators(result.path) and not kept(result)
    np.testing.assert_allclose(run(result.path, {"x": np.ones((1, 64, 4, 4), np.float32)})[0], 64, rtol=1e-5)
    assert "may_saturate" not in {each.code for each in analyze(result.path).findings}


def test_halving_finds_two_culprits_among_many_in_few_measurements():
    harms, calls = {17: 100.0, 402: 30.0}, []

    def measure(group):
        calls.append(group)
        return sum(harms.get(member, 0.001) for member in group)

    found = share_out([list(range(512))], measure, lambda: len(calls) < 40)
    assert sorted(found, key=found.get)[-2:] == [402, 17]


def test_the_likely_loss_is_that_of_many_inputs(tmp_path):
    """Margins are even from 0 to 1, and the error is 0.02 either way. So 1% of many decisions would flip."""
    path = tmp_path / "model.onnx"
    onnx.save(parsed("(float[n,2] x) => (float[n,2] logits) { logits = Identity(x) }"), path)
    old = np.float32([[margin, 0] for margin in np.linspace(0.025, 0.975, 20)])
    new = old + np.float32([0.02, 0])
    assert (new.argmax(1) == old.argmax(1)).all()
    trial = Trial({"x": old}, InputSizes(), is_sample=True)
    answers = [AnswerPair(trial, {"logits": new}, {"logits": old})]
    assert likely_loss(open_model(path, tmp_path), answers) == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("options", [{"int8": True, "min_cosine": 0.9999}, {"float16": True}])
def test_a_search_runs_weights_that_lie_within_a_branch(fix, normal, options):
    graph = """(float[4,64] x, bool flag) => (float[4,512] y) { h = MatMul(x, w)
        y = If(flag) <then_branch = t () => (float[4,512] a) { a = MatMul(h, inner) },
                      else_branch = e () => (float[4,512] b) { b = Concat<axis=1>(h, h, h, h, h, h, h, h) }> }"""
    model = parsed(graph, w=normal(64, 64))
    branch = next(each.g for each in model.graph.node[1].attribute if each.name == "then_branch")
    branch.initializer.append(onnx.numpy_helper.from_array(normal(64, 512), "inner"))
    result = fix(model, **options)
    assert result.path, reasons(result)
    assert result.fix.after.file_bytes < 0.6 * result.fix.before.file_bytes
    assert cosine(model, result, {"x": normal(4, 64), "flag": np.array(True)}) > 0.9998


def test_a_wide_node_that_hurts_gives_up_its_arithmetic_and_keeps_small_weights(fix, normal):
    """One input is a hundred times the others, and no weight reads it."""
    gain, weights = np.float32([100] + [1] * 63), normal(64, 512)
    weights[0] = 0
    graph = (
        "(float[n,64] x) => (float[n,512] y) { a = MatMul(x, w)  b = Mul(a, gain)  [loud] y = MatMul(b, v) }"
    )
    model = parsed(graph, w=normal(64, 64), gain=gain, v=weights)
    result = fix(model, int8=True, min_cosine=0.999)
    assert kept(result) == ["loud"], reasons(result)
    assert result.fix.after.file_bytes < 0.3 * result.fix.before.file_bytes
    assert cosine(model, result, {"x": normal(4, 64)}) > 0.999


@pytest.mark.parametrize(("size", "dtype"), [(1, "float16"), (1e6, "float32")])
def test_weights_that_int8_harms_go_to_float16_if_they_fit(fix, normal, size, dtype):
    """A row that meets only zeros is a thousand times the others, which int8 then rounds away."""
    gain, weights = np.float32([0] + [1] * 63), size * normal(64, 64)
    weights[0] = 1000 * size
    graph = (
        "(float[n,64] x) => (float[n,512] y) { a = Mul(x, gain)  [loud] b = MatMul(a, w)  y = MatMul(b, v) }"
    )
    model = parsed(graph, w=weights, gain=gain, v=normal(64, 512))
    result = fix(model, int8=True)
    assert kept(result) == ["loud"], reasons(result)
    stored = map(onnx.numpy_helper.to_array, onnx.load(result.path).graph.initializer)
    assert [each.dtype for each in stored if each.shape == (64, 64)] == [dtype]
    assert cosine(model, result, {"x": normal(4, 64)}) > 0.999


def test_a_tied_table_is_stored_once_and_each_block_spans_its_own_range(fix, normal):
    """Every block lies between 0 and its own size, so a value is off by at most half of a 255th of that."""
    graph = """(int64[b,n] ids, float[b,m,64] past_key)
        => (float[b,n,64] e, float[b,k,100] y, float[b,k,64] present_key) {
        e = Gather(table, ids)  present_key = Concat<axis=1>(past_key, e)
        tied = Transpose(table)  y = MatMul(present_key, tied) }"""
    sizes = np.repeat(np.float32([1, 2, -4, 0]), 16)
    table = sizes * (normal(100, 64) % 1)
    result = fix(parsed(graph, table=table), int8=True)
    assert result.path, reasons(result)
    assert sum(np.prod(each.dims) == table.size for each in onnx.load(result.path).graph.initializer) == 1
    ids = np.arange(-50, 50).reshape(2, 50)
    rows, *_ = run(result.path, {"ids": ids, "past_key": normal(2, 1, 64)})
    assert (np.abs(rows - table[ids]) <= np.abs(sizes) / 509).all()


@pytest.mark.parametrize(("tokens", "spared"), [(100, []), (500, ["values"]), (900, ["values", "last"])])
def test_a_decoder_spares_its_values_and_then_its_last_products_within_a_share(fix, normal, tokens, spared):
    """4% of the weights are 758, 2,806 and 4,854, and each of the three small products has 2,048."""
    graph = """(int64[1,n] ids, float[1,32,m] past_key) => (float[1,32,k] present_key, float[1,n,t] y) {
        e = Gather(table, ids)  [values] v = MatMul(e, w)  turned = Transpose<perm=[0,2,1]>(v)
        present_key = Concat<axis=2>(past_key, turned)
        a = MatMul(e, down)  [last] b = MatMul(a, up)  y = MatMul(b, head) }"""
    small = {"w": normal(64, 32), "down": normal(64, 32), "up": normal(32, 64)}
    model = parsed(graph, table=normal(tokens, 64), head=normal(64, tokens), **small)
    result = fix(model, int8=True)
    assert result.path and kept(result) == spared, reasons(result)
