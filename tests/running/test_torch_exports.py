"""A recording of a PyTorch module names the module that its export gets wrong."""

import copy
import inspect
import io
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed: `make torch` adds it.")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from onnxray.torch import check_export, record  # noqa: E402

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        y += x
        return self.act(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.unused = nn.Conv2d(8, 8, 1)
        self.blocks = nn.Sequential(Block(), Block())
        self.pool = nn.AvgPool2d(3, 2, 1)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, image, gain=None, offset=None):
        x = self.stem(image) * gain + offset
        self.unused(x)
        x = self.pool(self.blocks(x))
        x = functional.interpolate(x, scale_factor=2.0, mode="bilinear")
        return {"masks": self.head(self.drop(x)), "more": (x.mean((2, 3)), x.argmax(1))}


def seeded(kind, *arguments, **options):
    torch.manual_seed(0)
    return kind(*arguments, **options).eval()


NET = seeded(Net)
IMAGE = torch.randn(2, 3, 12, 12)
KEYWORDS = {"gain": torch.rand(8, 1, 1) + 1, "offset": torch.randn(8, 1, 1)}


def export(module, args, kwargs=None, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, args, kwargs=kwargs, verbose=False, **options).model_proto
        file = io.BytesIO()
        torch.onnx.export(module, args, file, kwargs=kwargs, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def without_names(proto):
    names = {"": ""}
    graph = proto.graph
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        named.name = names.setdefault(named.name, f"v{len(names)}")
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        node.ClearField("metadata_props")
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"v{len(names)}") for name in side]
    return proto


def edited(proto, op_type, index, **attributes):
    """Returns a copy in which one node has these attributes, and that node's name."""
    proto = copy.deepcopy(proto)
    node = [node for node in proto.graph.node if node.op_type == op_type][index]
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(kept + [onnx.helper.make_attribute(*pair) for pair in attributes.items()])
    return proto, node.name


def line_of(kind, text):
    lines, first = inspect.getsourcelines(kind.forward)
    return f"test_torch_exports.py:{first + next(index for index, line in enumerate(lines) if text in line)}"


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def exported(request):
    return without_names(export(NET, (IMAGE,), KEYWORDS, dynamo=request.param == "dynamo"))


@pytest.fixture
def expected_of(result_of, tmp_path):
    def compare(module, proto, args, kwargs=None):
        record(module, args, kwargs).save(tmp_path / "recording.npz")
        run = result_of(proto, samples=tmp_path / "recording.npz").run
        assert run.outcome == "ran", run.error
        return run.expected

    return compare


def test_a_sound_export_gets_no_blame_whatever_the_order_of_the_keywords(exported, expected_of):
    expected = expected_of(NET, exported, (IMAGE,), dict(reversed(KEYWORDS.items())))
    assert len(expected.outputs) == 3 and expected.relative_error < 1e-5 and expected.suspects == []


@pytest.mark.parametrize(
    ("op_type", "index", "attributes", "module", "change", "line"),
    [
        (
            "Conv",
            2,
            {"pads": [0, 0, 2, 2]},
            "blocks.1.conv",
            "pads [0, 0, 2, 2] → [1, 1, 1, 1]",
            (Block, "conv"),
        ),
        ("LeakyRelu", 1, {"alpha": 0.2}, "blocks.0.act", "alpha 0.2 → 0.1", (Block, "return")),
        ("AveragePool", 0, {"count_include_pad": 0}, "pool", "count_include_pad 0 → 1", (Net, "pool")),
        ("Resize", 0, {"mode": "cubic"}, "", "mode cubic → linear", (Net, "interpolate")),
    ],
    ids=["fused", "in place and called twice", "at the border", "in no submodule"],
)
def test_a_wrong_attribute_is_named_with_its_module_and_line(
    exported, expected_of, op_type, index, attributes, module, change, line
):
    proto, node = edited(exported, op_type, index, **attributes)
    first = expected_of(NET, proto, (IMAGE,), KEYWORDS).suspects[0]
    assert (first.module, first.node, first.change) == (module, node, change)
    assert first.line.endswith(line_of(*line)) and first.node_id in first.node_ids


def test_a_lost_activation_is_not_blamed_on_a_later_one(expected_of):
    torch.manual_seed(0)
    layers = [nn.Linear(12, 12, bias=False), nn.Softmax(-1), nn.Linear(12, 12, bias=False), nn.Softmax(-1)]
    net = nn.Sequential(*layers).eval()
    lost = copy.deepcopy(net)
    lost[1] = nn.Identity()
    [only] = expected_of(net, export(lost, (IMAGE,)), (IMAGE,)).suspects
    assert (only.module, only.node, only.change) == (
        "1",
        "/2/MatMul",
        "the export has MatMul in place of softmax",
    )


def test_other_weights_are_named(exported, expected_of):
    trained_on = copy.deepcopy(NET)
    trained_on.head.weight.data[0, 0] += 0.1
    [only] = expected_of(trained_on, exported, (IMAGE,), KEYWORDS).suspects
    assert only.module == "head" and "weights" in only.change


def test_a_module_in_training_mode_is_named_and_left_as_it_was(exported, expected_of):
    training = copy.deepcopy(NET).train()
    first = expected_of(training, exported, (IMAGE,), KEYWORDS).suspects[0]
    assert first.module == "blocks.0.norm" and "PyTorch ran it in training mode" in first.change
    assert all(torch.equal(value, NET.state_dict()[name]) for name, value in training.state_dict().items())
    assert training.training and not any(each._forward_hooks for each in training.modules())


@pytest.mark.parametrize("layers", [("drop", "norm"), ("norm", "drop")])
def test_an_export_in_training_mode_is_named(expected_of, layers):
    kinds = {"drop": nn.Dropout(), "norm": nn.BatchNorm2d(3)}
    net = nn.Sequential(OrderedDict(first=nn.Linear(12, 12), **{name: kinds[name] for name in layers}))
    proto = export(copy.deepcopy(net), (IMAGE,), training=torch.onnx.TrainingMode.TRAINING)
    first = expected_of(net.eval(), proto, (IMAGE,)).suspects[0]
    assert first.module == layers[0] and "exported in training mode" in first.change


class Branching(nn.Module):
    def forward(self, x, unused, scale):
        x.mul_(scale)
        if x.sum() > 0:
            return x.sin()
        return x.cos()


class WithNumpy(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.sort(x.tanh().numpy()))


def test_what_tracing_froze_is_named(expected_of):
    x, unused = torch.rand(4, 8), torch.ones(3, dtype=torch.int64)
    proto = without_names(export(Branching(), (x.clone(), unused, 2.0)))
    assert expected_of(Branching(), proto, (x.clone(), unused, 3.0)).relative_error < 1e-5
    first = expected_of(Branching(), proto, (-x, unused, 2.0)).suspects[0]
    assert (first.function, first.op_type) == ("cos", "Sin") and line_of(Branching, "if") in first.change

    first = expected_of(WithNumpy(), export(WithNumpy(), (x,)), (-x,)).suspects[0]
    assert "numpy" in first.change and first.line.endswith(line_of(WithNumpy, "return"))


class Pieces(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.last = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        y = torch.zeros_like(x)
        y[:, :1] = self.left(x)[:, :1]
        y[:, 1:].add_(self.right(x)[:, 1:])
        return self.last(y)


@pytest.mark.parametrize("name", ["left", "right"])
@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_write_through_a_view_and_a_scripted_submodule_are_followed(expected_of, name, is_scripted):
    net = seeded(Pieces)
    proto = export(net, (IMAGE,))
    getattr(net, name).weight.data += 0.05
    if is_scripted:
        with warnings.catch_warnings(action="ignore"):
            setattr(net, name, torch.jit.script(getattr(net, name)))
    first = expected_of(net, proto, (IMAGE,)).suspects[0]
    assert first.module == name and first.node.startswith(f"/{name}/")


class Attention(nn.Module):
    def forward(self, x):
        query, key = x.sin().transpose(1, 2), x.cos().transpose(1, 2)
        return functional.scaled_dot_product_attention(query, key, query)


def test_a_transpose_that_the_exporter_merged_is_not_blamed(expected_of):
    proto, node = edited(export(Attention(), (IMAGE,)), "Softmax", 0, axis=2)
    first = expected_of(Attention(), proto, (IMAGE,)).suspects[0]
    assert (first.function, first.node) == ("scaled_dot_product_attention", node)


def test_a_transformer_layer_is_followed_through_its_attention(expected_of):
    layer = nn.Sequential(seeded(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True)).eval()
    x = torch.randn(2, 5, 16)
    proto = export(layer, (x,))
    first = expected_of(layer, edited(proto, "Softmax", 0, axis=2)[0], (x,)).suspects[0]
    assert (first.module, first.op_type) == ("0.self_attn", "Softmax")
    first = expected_of(layer, edited(proto, "LayerNormalization", 1, epsilon=1e-2)[0], (x,)).suspects[0]
    assert (first.module, first.change) == ("0.norm2", "epsilon 0.01 → 1e-05")


def test_check_export_records_and_runs(tmp_path):
    onnx.save(edited(export(NET, (IMAGE,), KEYWORDS), "LeakyRelu", 2, alpha=0.3)[0], tmp_path / "net.onnx")
    run = check_export(NET, tmp_path / "net.onnx", IMAGE, KEYWORDS)
    assert run.expected.suspects[0].module == "blocks.1.act"
    assert "differs_from_expected" in [finding.code for finding in run.findings]


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.fault = nn.LayerNorm(16), nn.Linear(16, 48), None

    def forward(self, x, mask):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        if self.fault == "matmul":
            query, key = key, query
        scores = torch.matmul(query, key.transpose(1, 2)) / 4
        if self.fault != "masked_fill":
            scores = scores.masked_fill(mask[:, None] == 0, -1e4)
        return x + scores.softmax(1 if self.fault == "softmax" else -1) @ value


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = MaskedAttention(), MaskedAttention()

    def forward(self, x, mask):
        return self.second(self.first(x, mask), mask)


@pytest.mark.parametrize("fault", ["matmul", "masked_fill", "softmax"])
def test_a_mask_does_not_hide_a_fault_in_the_scores(fault):
    torch.manual_seed(0)
    encoder, file = Encoder().eval(), io.BytesIO()
    args = (torch.randn(2, 6, 16), torch.tensor([[1] * 6, [1] * 4 + [0] * 2]))
    encoder.second.fault = fault
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(encoder, args, file, dynamo=False)
    encoder.second.fault = None
    first = check_export(encoder, file, args).expected.suspects[0]
    assert (first.module, first.function) == ("second", fault)
