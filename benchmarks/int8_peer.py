"""Make the inputs of the int8 benchmarks, and count kept decisions, with no code of onnxray.

    python -m benchmarks.int8_peer inputs FOLDER                 writes FOLDER/TASK/{samples,unseen}
    python -m benchmarks.int8_peer count TASK=FOLDER ...         each folder holds `base` and `head`

It runs in the environment that `runs_models.py` sets up. Speech needs espeak-ng.
"""

import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers
from scipy import signal
from skimage import data

from benchmarks.decisions_peer import DECODER, SPEECH, WORD_PIECES, Case, count
from benchmarks.runs_photos import crops

# How many cases are samples, and how many are unseen.
COUNTS = {
    "classes": (40, 88),
    "detections": (20, 44),
    "text": (20, 60),
    "neighbours": (8, 32),
    "tokens": (4, 24),
}
PHOTOS = "astronaut retina coins immunohistochemistry clock brick chelsea coffee rocket camera".split()


def sentences() -> list[str]:
    """Those of Python's language reference that are plain words, shuffled."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){5,24}\.", text)))
    random.Random(0).shuffle(found)
    return found


def cases(task: str) -> Iterator[Case]:
    lines = sentences()
    if task in ("classes", "detections"):
        photos, generator = [getattr(data, name)() for name in PHOTOS], np.random.RandomState(1)
        photos.append(data.stereo_motorcycle()[0])
        while True:
            images = [crop for photo in photos for crop in crops(photo, generator)]
            for image in generator.permutation(np.float32(images)):
                yield {"pixel_values": image[None]}
    elif task == "text":
        extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(SPEECH)
        for phrase in dict.fromkeys(" ".join(line.split()[:3]) for line in lines):
            wave = np.frombuffer(subprocess.check_output(["espeak-ng", "--stdout", phrase])[44:], np.int16)
            audio = signal.resample_poly(np.trim_zeros(wave) / 32768, 16000, 22050)
            yield dict(extractor(audio, sampling_rate=16000, return_tensors="np"))
    elif task == "tokens":
        tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
        config = transformers.AutoConfig.from_pretrained(DECODER)
        empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
        layers = range(config.num_hidden_layers)
        cache = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
        for start in range(0, len(lines), 3):
            case = dict(tokenizer(" ".join(lines[start : start + 3]), return_tensors="np"))
            yield case | cache | {"position_ids": case["attention_mask"].cumsum(1) - 1}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(WORD_PIECES)
        for start in range(0, len(lines), 8):
            case = dict(tokenizer(lines[start : start + 8], padding=True, return_tensors="np"))
            yield case | {"token_type_ids": np.zeros_like(case["input_ids"])}


def save_inputs(folder: Path) -> None:
    for task, counts in COUNTS.items():
        source = cases(task)
        for part, size in zip(("samples", "unseen"), counts, strict=True):
            (folder / task / part).mkdir(parents=True, exist_ok=True)
            for number in range(size):
                np.savez(folder / task / part / f"{number:02}.npz", **next(source))


if __name__ == "__main__":
    if sys.argv[1] == "inputs":
        save_inputs(Path(sys.argv[2]))
    else:
        pairs = (argument.split("=", 1) for argument in sys.argv[2:])
        print(json.dumps([count(task, Path(folder)) for task, folder in pairs]))
