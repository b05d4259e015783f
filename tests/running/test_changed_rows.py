"""Which rows a run keeps to show, how they are named, and their pictures."""

import zlib

import numpy as np
import onnx
import pytest

from onnxray.report.input_sizes import InputSizes
from onnxray.running.compare.changed_samples import describe_changes
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.pictures import find_image, image_picture
from onnxray.running.inputs.trials import Trial
from tests.running.models import ints, model
from tests.running.test_answers import BASE_BOXES, HEAD_BOXES, in_layout, scores_for

COLOURS = np.float32([[200, 40, 8], [0, 248, 96]])


@pytest.fixture
def described(stored):
    def describe(heads, bases, feed, metadata=None):
        proto = model("(float[1] x) => (float[1] y) { y = Identity(x) }")
        onnx.helper.set_model_props(proto, metadata or {})
        opened = stored(proto)
        comparer = OutputComparer(opened)
        for number, (head, base) in enumerate(zip(heads, bases, strict=True)):
            comparer.add(Trial(feed, InputSizes(), f"case{number}", is_sample=True), head, base)
        return describe_changes(opened.report, against=comparer.changed_rows).against

    return describe


def pixels_of(picture):
    rows = zlib.decompress(picture.png[picture.png.index(b"IDAT") + 4 : -16])
    differences = np.frombuffer(rows, np.uint8).reshape(picture.height, -1)[:, 1:]
    return differences.cumsum(0, dtype=np.uint8).reshape(picture.height, picture.width, -1)


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(
    "normalised",
    [
        lambda image: image.astype(np.uint8),
        lambda image: image / 255,
        lambda image: image / 127.5 - 1,
        lambda image: (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    ],
)
def test_a_picture_has_the_images_own_colours_and_shape(normalised, channels_first):
    image = normalised(np.tile(COLOURS.repeat(256, 0), (128, 1, 1)))
    batch = (image.transpose(2, 0, 1) if channels_first else image)[None]
    pixels = pixels_of(image_picture(find_image({"image": batch}, 0)))
    assert pixels.shape == (64, 256, 3)
    assert (pixels[:, :128] == COLOURS[0]).all() and (pixels[:, 128:] == COLOURS[1]).all()


def test_only_the_six_rows_with_most_changes_are_kept(described):
    wrong = [1, 5, 0, 2, 7, 1, 3, 4, 6]
    heads = [{"logits": scores_for([[1] * count + [0] * (8 - count)], 3)} for count in wrong]
    bases = [{"logits": scores_for([[0] * 8], 3)}] * len(wrong)
    samples = described(heads, bases, {"input_ids": ints([9] * 8)})
    assert [(each.name, each.changed) for each in samples] == [
        (f"case{wrong.index(n)}", n) for n in range(7, 1, -1)
    ]


@pytest.mark.parametrize("layout", ["v8", "detr", "final"])
def test_boxes_in_pixels_and_in_shares_land_on_the_same_place(described, layout):
    image = {"image": np.zeros((1, 3, 640, 640), np.float32)}
    [sample] = described([in_layout(layout, HEAD_BOXES)], [in_layout(layout, BASE_BOXES)], image)
    assert [box.is_matched for box in sample.before.boxes] == [False, False, True]
    kept = sample.after.boxes[-1]
    assert np.array([kept.left, kept.top, kept.right, kept.bottom]) * 640 == pytest.approx(
        [79, 75, 129, 125], abs=0.1
    )


@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ({"names": "{0: 'cat', 1: 'dog'}"}, "dog"),
        ({"id2label": '["cat", "dog"]'}, "dog"),
        ({"character": "a\nb"}, "a"),  # The blank comes before them.
        ({"names": "{0: 'cat', 1"}, "1"),
        ({"names": "7"}, "1"),
    ],
)
def test_classes_are_named_by_the_models_metadata(described, metadata, name):
    head, base = ([{"logits": scores_for([each], 3)}] for each in (1, 0))
    assert described(head, base, {}, metadata)[0].after.best[0].label == name
