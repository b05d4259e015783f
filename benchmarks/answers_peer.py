"""Trains a small model for each task, and saves it with its faulty exports and its inputs. Needs torch.

    python answers_peer.py SEED FOLDER

Each task's folder gets `base.onnx`, a file for each export fault in `faults/`, and three sets of inputs: `samples/`,
of one square, unpadded item each; `calibration/`; and `use/`, which has batches, unequal sides and padding.
"""

import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

SEED, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
RANDOM = np.random.default_rng(SEED)
GLYPHS = np.kron(RANDOM.random((10, 4, 4)) < 0.55, np.ones((2, 2))).astype(np.float32)
TEXT = np.frombuffer(" ".join(" ".join(topics.values()).lower().split()).encode("ascii", "ignore"), np.uint8)
IMAGE_AXES = {"image": {0: "batch", 2: "height", 3: "width"}}
TOKEN_AXES = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


def canvas(count, height, width):
    return RANDOM.normal(0, 0.15, (count, 1, height, width)).astype(np.float32)


def stamp(image, glyph, top, left):
    image[0, top : top + 8, left : left + 8] += GLYPHS[glyph] * RANDOM.uniform(0.7, 1.2)


def convolutions(*channels, strides):
    layers = []
    for before, after, stride in zip(channels, channels[1:], strides, strict=False):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)


class Task(nn.Module):
    """A model, with the export faults that `fault` switches on. `draw` gives its inputs and their targets."""

    fault, faults, axes = None, (), IMAGE_AXES

    def leak(self, features):
        """A reduction that takes in the batch, which changes nothing for a batch of 1."""
        if self.fault != "batch items leak":
            return features
        return 0.3 * features + 0.7 * features.mean(0, keepdim=True)

    def swap_sides(self, features):
        """A reshape with height and width exchanged, which changes nothing for a square."""
        if self.fault != "sides exchanged":
            return features
        count, channels, height, width = features.shape
        return (
            features.transpose(2, 3)
            .reshape(count, channels, height, width)
            .transpose(2, 3)
            .reshape_as(features)
        )


class Classes(Task):
    output, faults, steps = "logits", ("batch items leak", "sides exchanged"), 200

    def __init__(self):
        super().__init__()
        self.body, self.head = convolutions(1, 12, 24, 32, strides=(2, 1, 1)), nn.Linear(32, 10)

    def forward(self, image):
        return self.head(self.leak(self.body(self.swap_sides(image)).amax((2, 3)))).log_softmax(1)

    def draw(self, count, is_plain):
        height, width = (16, 16) if is_plain else (14, 22)
        images, labels = canvas(count, height, width), RANDOM.integers(10, size=count)
        for image, label in zip(images, labels, strict=True):
            stamp(image, label, RANDOM.integers(height - 7), RANDOM.integers(width - 7))
        return [images], labels

    def loss(self, answer, labels):
        return F.nll_loss(answer, labels)


class Detections(Task):
    """YOLOv8's layout: a centre, a size and a score for each class, at each cell."""

    output, faults, steps = "output0", ("batch items leak", "sides exchanged"), 250

    def __init__(self):
        super().__init__()
        self.body, self.head = convolutions(1, 12, 24, 32, 32, strides=(2, 2, 2, 1)), nn.Conv2d(32, 7, 1)

    def forward(self, image):
        cells = self.head(self.swap_sides(self.leak(self.body(image))))
        ones = torch.ones_like(cells[:, :1])
        corners = torch.cat([ones.cumsum(3), ones.cumsum(2)], 1) - 1
        centres = (corners + cells[:, :2].sigmoid() * 2 - 0.5) * 8
        boxes = torch.cat([centres, cells[:, 2:4].sigmoid() * 16], 1).flatten(2)
        return torch.cat([boxes, cells[:, 4:].flatten(2).sigmoid()], 1)

    def draw(self, count, is_plain):
        height, width = (48, 48) if is_plain else (32, 64)
        images = canvas(count, height, width)
        targets = np.zeros((count, 7, height // 8, width // 8), np.float32)
        for image, target in zip(images, targets, strict=True):
            for half in (0, width // 2):
                glyph, top, left = RANDOM.integers([3, height - 7, width // 2 - 7]) + np.array([0, 0, half])
                stamp(image, glyph, top, left)
                target[:, (top + 4) // 8, (left + 4) // 8] = [left + 4, top + 4, 8, 8, *np.eye(3)[glyph]]
        return [images], targets.reshape(count, 7, -1)

    def loss(self, answer, targets):
        has_object = targets[:, 2:3] > 0
        boxes = ((answer[:, :4] - targets[:, :4]).abs() * has_object).sum() / has_object.sum()
        return 0.1 * boxes + 30 * F.binary_cross_entropy(answer[:, 4:], targets[:, 4:])


class Masks(Task):
    output, faults, steps = "out", ("batch items leak", "sides exchanged", "corners aligned"), 150

    def __init__(self):
        super().__init__()
        self.body, self.head = convolutions(1, 12, 16, 16, strides=(2, 1, 1)), nn.Conv2d(16, 4, 1)

    def forward(self, image):
        scores = self.head(self.swap_sides(self.leak(self.body(image))))
        return F.interpolate(
            scores, scale_factor=2, mode="bilinear", align_corners=self.fault == "corners aligned"
        )

    def draw(self, count, is_plain):
        height, width = (32, 32) if is_plain else (24, 40)
        images, masks = canvas(count, height, width), np.zeros((count, height, width), np.int64)
        for image, mask in zip(images, masks, strict=True):
            glyph, top, left = RANDOM.integers([3, height - 7, width - 7])
            stamp(image, glyph, top, left)
            mask[top : top + 8, left : left + 8] = glyph + 1
        return [images], masks

    def loss(self, answer, masks):
        return F.cross_entropy(answer, masks)


class Text(Task):
    output, faults, steps = "scores", ("batch items leak",), 250
    axes = {"image": {0: "batch", 3: "width"}}

    def __init__(self):
        super().__init__()
        self.body = convolutions(1, 12, 24, strides=(2, 2))
        self.frames, self.head = nn.Conv1d(72, 48, 3, padding=1), nn.Linear(48, 11)

    def forward(self, image):
        frames = self.frames(self.leak(self.body(image)).flatten(1, 2)).relu()
        return self.head(frames.transpose(1, 2)).log_softmax(2)

    def draw(self, count, is_plain):
        length = 5 if is_plain else 7
        images, lines = canvas(count, 12, 16 * length), RANDOM.integers(10, size=(count, length))
        for image, line in zip(images, lines, strict=True):
            for place, glyph in enumerate(line):
                stamp(image, glyph, RANDOM.integers(1, 4), 16 * place + RANDOM.integers(2, 7))
        return [images], lines + 1

    def loss(self, answer, lines):
        count, frames, _ = answer.shape
        return F.ctc_loss(answer.transpose(0, 1), lines, [frames] * count, [lines.shape[1]] * count)


class Reader(Task):
    """One layer of attention over characters, whose prompts are padded on the left."""

    axes = TOKEN_AXES

    def __init__(self):
        super().__init__()
        self.table, self.near = nn.Embedding(128, 32), nn.Conv1d(32, 48, 3, padding=2)
        self.attention, self.mix, self.norm = nn.Linear(48, 144), nn.Linear(48, 48), nn.LayerNorm(48)

    def mask(self, attention_mask):
        mask = attention_mask[:, :, None].float()
        return mask * 0 + 1 if self.fault == "mask ignored" else mask

    def states(self, input_ids, mask):
        states = self.near((self.table(input_ids) * mask).transpose(1, 2))[:, :, :-2].transpose(1, 2).relu()
        query, key, value = self.attention(self.leak(states)).split(48, 2)
        places = torch.ones_like(mask).cumsum(1)
        is_seen = (places >= places.transpose(1, 2)).float() * mask.transpose(1, 2)
        weights = (query @ key.transpose(1, 2) / 7 + (is_seen - 1) * 10_000).softmax(2)
        return self.norm(self.leak(states) + self.mix(weights @ value))

    def draw(self, count, is_plain):
        length = 20 if is_plain else 32
        ids = TEXT[RANDOM.integers(len(TEXT) - length, size=(count, 1)) + np.arange(length + 1)].astype(
            np.int64
        )
        mask = np.arange(length) >= RANDOM.integers(1 if is_plain else 26, size=(count, 1))
        return [ids[:, :-1] * mask, mask.astype(np.int64)], np.where(mask, ids[:, 1:], -100)


class Tokens(Reader):
    """Its logits share a large offset, as GPT-2's do."""

    output, faults, steps = "logits", ("batch items leak", "mask ignored"), 200

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(48, 128)
        nn.init.constant_(self.head.bias, -30)

    def forward(self, input_ids, attention_mask):
        return self.head(self.states(input_ids, self.mask(attention_mask)))

    def loss(self, answer, following):
        return F.cross_entropy(answer.transpose(1, 2), following)


class Neighbours(Reader):
    """Its embeddings lie in a narrow cone, as E5's do. Random weights are enough to put like texts together."""

    output, faults, steps = "embedding", ("batch items leak", "mask ignored"), 0

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(48, 32)
        nn.init.normal_(self.head.bias, std=0.5)

    def forward(self, input_ids, attention_mask):
        mask = self.mask(attention_mask)
        return F.normalize(self.head((self.states(input_ids, mask) * mask).sum(1) / mask.sum(1)))


def train(model):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(model.steps):
        inputs, targets = model.draw(16, step % 2 == 0)
        optimiser.zero_grad()
        model.loss(model(*map(torch.from_numpy, inputs)), torch.from_numpy(targets)).backward()
        optimiser.step()
    model.eval()


def export(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    example = tuple(map(torch.from_numpy, model.draw(1, True)[0]))
    names = {"input_names": list(model.axes), "output_names": [model.output]}
    torch.onnx.export(model, example, path, dynamic_axes=model.axes, opset_version=17, dynamo=False, **names)


def save_inputs(model, folder, cases, batch, is_plain):
    folder.mkdir()
    for case in range(cases):
        np.savez(
            folder / f"{case:02}.npz", **dict(zip(model.axes, model.draw(batch, is_plain)[0], strict=True))
        )


warnings.simplefilter("ignore")
torch.manual_seed(SEED)
torch.set_num_threads(1)
for task in (Classes, Detections, Masks, Text, Tokens, Neighbours):
    model, folder = task(), FOLDER / task.__name__.lower()
    train(model)
    export(model, folder / "base.onnx")
    for fault in model.faults:
        model.fault = fault
        export(model, folder / "faults" / f"{fault}.onnx")
    save_inputs(model, folder / "samples", 64, 1, True)
    save_inputs(model, folder / "calibration", 8, 16, True)
    save_inputs(model, folder / "use", 24, 8, False)
