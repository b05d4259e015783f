"""Parts, decisions and labels. The models mostly pass on what they are given, so a test chooses their answers."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.report.input_sizes import InputSizes
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.inputs.trials import Trial
from tests.running.models import alarms, finding, ints, model
from tests.support.builders import noise

TYPES = {"float32": "float", "int64": "int64"}
IMAGE = {"image": np.zeros((1, 3, 8, 8), np.float32)}


def ports(arrays):
    return ", ".join(f"{TYPES[each.dtype.name]}{list(each.shape)} {name}" for name, each in arrays.items())


@pytest.fixture
def compare(stored):
    """Compares lists of outputs as those of a model whose graph tells nothing, unless `proto` is given."""

    def compared(heads, bases, feed=IMAGE, proto=None, task=None, labels=None, is_sample=True):
        if proto is None:
            body = " ".join(f"{name} = Identity({name}_in)" for name in bases[0])
            inputs = ports({f"{name}_in": each for name, each in bases[0].items()})
            proto = model(f"({inputs}) => ({ports(bases[0])}) {{ {body} }}")
        opened = stored(proto)
        comparer = OutputComparer(replace(opened, task=task))
        for number, (head, base) in enumerate(zip(heads, bases, strict=True)):
            trial = Trial(feed, InputSizes(), f"case{number}", is_sample=is_sample, labels=labels)
            comparer.add(trial, head, base)
        return comparer.result()

    return compared


def named(name, *arrays):
    return [{name: np.asarray(each, np.float32)} for each in arrays]


def counts(comparison):
    found = comparison.decisions
    return found and (found.task, found.kept, found.total)


def scores_for(classes, count):
    return np.eye(count, dtype=np.float32)[np.array(classes)] * 5 - 1


def detector(ending, order="0,1,2"):
    shape = "1,7,64" if order == "0,1,2" else "1,64,7"
    text = f"""(float[1,3,8,8] image) => (float[{shape}] y) {{
        box = Conv<pads=[1,1,1,1]>(image, wb) unit = Sigmoid(box) boxes = Mul(unit, pixels)
        logits = Conv<pads=[1,1,1,1]>(image, wc) scores = Sigmoid(logits)
        joined = Concat<axis=1>(boxes, scores) rows = Reshape(joined, flat)
        laid = Transpose<perm=[{order}]>(rows) {ending} }}"""
    weights = {"wb": noise("wb", 4, 3, 3, 3) / 5, "wc": noise("wc", 3, 3, 3, 3) / 2, "flat": ints(1, -1, 64)}
    return model(text, **weights, pixels=np.float32(640), step=np.float32(2.6), zero=np.uint8(0))


@pytest.mark.parametrize(("order", "scores"), [("0,1,2", "[:, 4:7]"), ("0,2,1", "[:, :, 4:7]")])
def test_scores_that_share_a_scale_with_boxes_are_dead(run_of, order, scores):
    blind = detector("q = QuantizeLinear(laid, step, zero) y = DequantizeLinear(q, step, zero)", order)
    samples = [{"image": noise(f"image{number}", 1, 3, 8, 8)} for number in range(3)]
    run = run_of(blind, against=detector("y = Identity(laid)", order), samples=samples)
    boxes, lost = run.against.outputs[0].parts
    assert boxes.cosine > 0.9999 and not boxes.dead
    assert (lost.slice, lost.cosine, lost.relative_error, lost.dead) == (scores, 0, 1, True)
    assert (run.against.cosine, run.against.relative_error) == (0, 1)
    assert alarms(run)["dead_output"] == "error" and scores in finding(run, "dead_output").message
    assert (run.against.decisions.task, run.against.decisions.share) == ("detections", 0)


def test_channels_of_unlike_size_are_parts_without_a_concat(compare):
    base = noise("base", 40, 6) * np.float32([500, 300, 1, 1, 1, 1])
    head = base * np.float32([1, 1, 1.5, 1.5, 1.5, 1.5])
    comparison = compare(named("y", head), named("y", base))
    assert [part.slice for part in comparison.outputs[0].parts] == ["[:, 0:2]", "[:, 2:6]"]
    assert comparison.relative_error == pytest.approx(0.5)


def test_a_part_that_is_nearly_zero_counts_only_if_the_head_raises_it(compare):
    base = np.abs(noise("base", 40, 6)) * np.float32([500, 300, 1e-4, 1e-4, 1e-4, 1e-4])
    zeroed = compare(named("y", base * [1, 1, 0, 0, 0, 0]), named("y", base))
    assert zeroed.relative_error < 1e-5 and not zeroed.outputs[0].dead
    assert zeroed.outputs[0].parts[1].relative_error is None
    assert compare(named("y", base + np.float32([0, 0, 0.9, 0, 0, 0])), named("y", base)).relative_error > 1


def test_probabilities_and_a_cache_are_one_part(compare):
    sure = np.tile(np.float32([0.999, 0.0005, 0.0005]), (40, 1))
    assert compare(named("y", sure.round()), named("y", sure)).outputs[0].parts == []
    cache = model(
        "(float[1,2,3,4] past, float[1,2,1,4] x) => (float[1,2,4,4] y) { y = Concat<axis=2>(past, x) }"
    )
    base = noise("cache", 1, 2, 4, 4)
    assert compare(named("y", base + 0.1), named("y", base), proto=cache).outputs[0].parts == []


def test_the_parts_of_rows_that_were_joined_from_several_scales(compare):
    text = """(float[1,8,2] a, float[1,8,3] b) => (float[1,16,5] y) {
        c = Neg(a) d = Neg(b) fine = Concat<axis=2>(c, d) coarse = Concat<axis=-1>(c, d)
        y = Concat<axis=1>(fine, coarse) }"""
    base = named("y", noise("rows", 1, 16, 5))
    parts = compare(base, base, proto=model(text)).outputs[0].parts
    assert [part.slice for part in parts] == ["[:, :, 0:2]", "[:, :, 2:5]"]


def test_an_output_is_dead_only_where_the_base_varies(compare):
    varying = [noise(f"base{number}", 1, 8) for number in range(4)]
    frozen, zeros = [varying[0]] * 4, [np.zeros((1, 8))] * 4

    def is_dead(heads, bases):
        return compare(named("y", *heads), named("y", *bases)).outputs[0].dead

    assert is_dead(frozen, varying) and is_dead(zeros, varying) and is_dead(zeros[:1], varying[:1])
    assert not is_dead(frozen, frozen) and not is_dead(zeros, zeros) and not is_dead(varying, frozen)
    assert not is_dead(zeros, [each * 1e-8 for each in varying])


def test_one_flipped_label_is_no_dead_output(compare):
    def is_dead(labels, **options):
        bases = [{"label": ints(each)} for each in labels]
        return compare([{"label": ints(0)}] * len(bases), bases, **options).outputs[0].dead

    assert is_dead([0, 1, 2] * 4)
    assert not is_dead([0, 0, 1, 0] + [0] * 8) and not is_dead([0, 1, 2] * 4, is_sample=False)


def test_classes_are_judged_on_samples_only(compare):
    head, base = named("logits", scores_for([0, 1, 2, 2], 3)), named("logits", scores_for([0, 1, 2, 0], 3))
    assert counts(compare(head, base)) == ("classes", 3, 4)
    assert compare(head, base).decisions.changed_samples == ["case0"]
    assert counts(compare(head, base, is_sample=False)) is None
    assert counts(compare(head, base, task="none")) is None


@pytest.mark.parametrize("shape", [(4, 3), (1, 3, 8, 8), (1, 20, 6), (1, 64, 7, 7), (4, 128), (1, 16000)])
def test_a_shape_alone_tells_no_task(compare, shape):
    outputs = named("output", noise("output", *shape))
    assert compare(outputs * 3, outputs * 3).decisions is None


def test_a_task_can_be_named(compare):
    head, base = named("y", scores_for([0, 1], 3)), named("y", scores_for([0, 2], 3))
    assert counts(compare(head, base, task="classes")) == ("classes", 1, 2)


def test_masks_leave_out_the_background_that_both_agree_on(compare):
    base, head = np.zeros((2, 1, 8, 8), int)
    base[0, :2, :4], head[0, :2, 1:5] = 1, 1
    head, base = (named("logits", scores_for(each, 3).transpose(0, 3, 1, 2)) for each in (head, base))
    assert counts(compare(head, base)) == ("masks", 6, 10)


@pytest.mark.parametrize("classes", [2, 3, 4, 21])
def test_masks_are_recognised_by_sure_logits_whatever_their_name(compare, classes):
    pixels = np.zeros((1, 8, 8), int)
    pixels[0, :2] = 1
    outputs = named("out", scores_for(pixels, classes).transpose(0, 3, 1, 2))
    assert counts(compare(outputs, outputs)) == ("masks", 16, 16)


def test_a_red_picture_and_a_steady_flow_are_no_masks(compare):
    red = named("out", np.ones((1, 3, 8, 8)) * np.reshape([200, 40, 10], (3, 1, 1)))
    flow = named("out", np.ones((1, 2, 8, 8)) * np.reshape([5, -3], (2, 1, 1)))
    assert compare(red, red).decisions is None
    assert compare(flow, flow, feed=IMAGE | {"next": IMAGE["image"]}).decisions is None


def test_the_worst_sample_is_that_of_the_worst_part(compare):
    base = noise("base", 40, 6) * np.float32([500, 300, 1, 1, 1, 1])
    heads = [base * [1.05, 1.05, 1, 1, 1, 1], base * [1, 1, 2, 2, 2, 2], base]
    assert compare(named("y", *heads), named("y", base, base, base)).worst_inputs.sample == "case1"


@pytest.mark.parametrize("blank", [0, 11])
def test_text_is_compared_after_decoding(compare, blank):
    base = [[blank, 3, 3, blank, 4, blank], [5, blank, 5, blank, blank, blank]]
    head = [
        [3, blank, blank, 4, 4, blank],
        [5, 5, 5, blank, blank, blank],
    ]  # The same line, and "5" for "55".
    feed = {"audio": np.zeros((2, 100), np.float32)}
    assert counts(compare(*(named("logits", scores_for(each, 12)) for each in (head, base)), feed)) == (
        "text",
        1,
        2,
    )


def test_tokens_leave_out_padding(compare):
    feed = {"input_ids": ints([1, 2, 3]), "attention_mask": ints([1, 1, 1, 1, 0])}
    head, base = (named("logits", scores_for([each], 1200)) for each in ([7, 8, 1], [7, 9, 2]))
    assert counts(compare(head, base, feed)) == ("tokens", 1, 2)


def test_neighbours_are_sought_across_cases(compare):
    def at(*degrees):
        angles = np.radians(degrees)
        return named("embedding", *np.pad(np.c_[np.cos(angles), np.sin(angles)], [(0, 0), (0, 14)])[:, None])

    assert counts(compare(at(0, 35, 50, 60), at(0, 10, 50, 60))) == ("neighbours", 3, 4)
    assert counts(compare(at(30, 40, 80, 90), at(0, 10, 50, 60))) == ("neighbours", 4, 4)
    assert counts(compare(at(0, 90), at(0, 10))) is None


# Centre, size and class. The head moves one box a little, gives one another class, loses one and adds one.
BASE_BOXES = [(100, 100, 50, 50, 0), (300, 100, 50, 50, 1), (100, 300, 50, 50, 1)]
HEAD_BOXES = [(104, 100, 50, 50, 0), (300, 100, 50, 50, 0), (500, 500, 50, 50, 1)]


def in_layout(layout, found):
    rows = np.float32(found)
    boxes, scores = np.tile(np.float32([320, 320, 20, 20]), (1, 32, 1)), np.full((1, 32, 2), 0.01, np.float32)
    boxes[0, :3], scores[0, range(3), rows[:, 4].astype(int)] = rows[:, :4], 0.9
    if layout in ("v5", "v8"):
        boxes[0, 3], scores[0, 3] = boxes[0, 0] + 1, scores[0, 0] - 0.005  # For suppression to remove.
    corners = np.c_[rows[:, :2] - 25, rows[:, :2] + 25]
    objectness = scores.max(-1, keepdims=True)
    return {
        "v8": {"output0": np.concatenate([boxes, scores], -1).transpose(0, 2, 1)},
        "v5": {"output0": np.concatenate([boxes, objectness, scores / objectness], -1)},
        "detr": {
            "logits": np.log(np.concatenate([scores, 1 - objectness], -1)) + 5,
            "pred_boxes": boxes / 640,
        },
        "sigmoid": {"logits": np.log(scores / (1 - scores)), "pred_boxes": boxes / 640},
        "final": {"boxes": corners, "labels": rows[:, 4].astype(np.int64), "scores": objectness[0, :3, 0]},
    }[layout]


@pytest.mark.parametrize("layout", ["v8", "v5", "detr", "sigmoid", "final"])
def test_detections_in_each_layout(compare, layout):
    comparison = compare([in_layout(layout, HEAD_BOXES)], [in_layout(layout, BASE_BOXES)])
    assert counts(comparison) == ("detections", 1, 5)
    assert comparison.decisions.in_words == "keeps 1 of 3 detections and adds 2"


def test_detections_are_matched_though_their_number_differs(compare):
    base = in_layout("final", BASE_BOXES)
    fewer, none = ({name: each[:count] for name, each in base.items()} for count in (2, 0))
    assert counts(compare([none, fewer], [none, base])) == ("detections", 2, 3)
    assert compare([none], [none]).decisions.share is None


def test_boxes_in_a_crowd_are_paired_so_that_most_are_kept(compare):
    def at(*lefts):
        boxes = np.float32([[left, 0, left + 100, 100] for left in lefts])
        return [{"boxes": boxes, "labels": ints(1, 1), "scores": np.float32([0.9, 0.8])}]

    # Boxes match within 33 pixels. The closest pair, 30 and 35, would leave the other two apart.
    assert counts(compare(at(35, 0), at(30, 65))) == ("detections", 2, 2)


def test_suppression_agrees_with_the_onnx_operator(compare):
    random = np.random.default_rng(0)
    boxes = np.float32(random.uniform([100, 100, 80, 80], [200, 200, 120, 120], (1, 200, 4)))
    scores = np.float32(random.uniform(0, 1, (1, 3, 200)))
    text = """(float[1,200,4] boxes, float[1,3,200] scores) => (int64[N,3] chosen) {
        chosen = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least) }"""
    limits = {"most": ints(300), "overlap": np.float32([0.7]), "least": np.float32([0.25])}
    session = onnxruntime.InferenceSession(model(text, **limits).SerializeToString())
    [chosen] = session.run(None, {"boxes": boxes, "scores": scores * (scores == scores.max(1))})
    outputs = named("y", np.concatenate([boxes.transpose(0, 2, 1), scores], 1))
    assert counts(compare(outputs, outputs)) == ("detections", len(chosen), len(chosen))


def classifier(*bias):
    return model("(float[N,3] x) => (float[N,3] y) { y = Add(x, b) }", b=np.float32(bias))


def test_labels_give_accuracy_and_its_change(run_of):
    classes = [0] * 60 + [1] * 30 + [2] * 10
    labels = ints(*[0] * 60, *[1] * 35, *[2] * 5)
    samples = {"x": scores_for(classes, 3) + np.float32([0, 1, 0]), "labels": labels}
    run = run_of(classifier(0, 0, -9), against=classifier(0, 0, 0), samples=samples)
    assert (run.accuracy.value, run.accuracy.count) == (0.95, 100)
    assert counts(run.against) == ("classes", 90, 100)
    # Five rows were gained and five lost: 1.96 * sqrt(5.5 + 5.5) / 102 to either side.
    change = run.against.accuracy_change
    assert (change.value, change.low, change.high) == pytest.approx((0, -0.0637, 0.0637), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 1, 2], "There are 3 labels"),
        ([1, 3], "A label is 3"),
        ([0.5, 1], "not whole"),
        (["a", "b"], "are names"),
    ],
)
def test_labels_that_do_not_fit_name_the_cause(run_of, labels, cause):
    run = run_of(classifier(0, 0, 0), samples={"x": scores_for([0, 1], 3), "labels": labels}, cut_short=True)
    assert run.accuracy is None and cause in run.label_fault and not run.gaps


def test_the_commands_say_the_decisions_of_a_named_task_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(0, 0, 0), "base.onnx")
    onnx.save(classifier(0, 0, -9), "head.onnx")
    np.savez("samples.npz", x=scores_for([0, 1, 1, 2], 3))
    (tmp_path / "policy.yaml").write_text("run: {task: classes, outputs: {min_kept: 80%}}")
    ran = CliRunner().invoke(cli, "run head.onnx --against base.onnx --samples samples.npz --task classes")
    checked = CliRunner().invoke(
        cli, "check head.onnx --baseline base.onnx --samples samples.npz --policy policy.yaml"
    )
    assert (ran.exit_code, checked.exit_code) == (0, 1)
    for result, later in ((ran, "cosine"), (checked, "run.outputs.min_kept")):
        assert result.output.index("it keeps 3 of 4 best classes.") < result.output.index(later)


def test_check_can_be_told_the_task(tmp_path):
    for name, step in (("head", "Neg"), ("base", "Identity")):
        onnx.save(model(f"(float[n,3] x) => (float[n,3] y) {{ y = {step}(x) }}"), tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", noise("x", 5, 3))
    files = [tmp_path / "head.onnx", "--baseline", tmp_path / "base.onnx", "--samples", tmp_path / "x.npy"]
    result = CliRunner().invoke(cli, ["check", *map(str, files), "--task", "classes"])
    assert "keeps 0 of 5 best classes" in result.output
