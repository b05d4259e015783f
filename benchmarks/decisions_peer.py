"""Make real inputs, and count kept decisions with transformers and torch: decisions_peer.py inputs|count TASK FOLDER

It runs in the environment that `runs_models.py` sets up, and shares no code with onnxray. Speech needs espeak-ng.
"""

import builtins
import codecs
import contextlib
import io
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from scipy import optimize, signal
from transformers.loss.loss_for_object_detection import box_iou

SPEECH, DECODER = "facebook/wav2vec2-base-960h", "HuggingFaceTB/SmolLM2-135M-Instruct"
# It has MiniLM's vocabulary.
WORD_PIECES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

Case = dict[str, np.ndarray]


def zen_of_python() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13").splitlines()[2:]


def inputs(task: str, folder: Path) -> Iterator[Case]:
    if task in ("classes", "detections"):
        for photo in np.load(folder / "photos.npy")[:: 2 if task == "detections" else 1]:
            yield {"pixel_values": photo[None], "pixel_mask": np.ones((1, 64, 64), np.int64)}
    elif task == "text":
        extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(SPEECH)
        for line in zen_of_python()[:12]:
            wave = np.frombuffer(subprocess.check_output(["espeak-ng", "--stdout", line])[44:], np.int16)
            audio = signal.resample_poly(wave / 32768, 16000, 22050)
            yield dict(extractor(audio, sampling_rate=16000, return_tensors="np"))
    elif task == "tokens":
        tokenizer, config = (
            each.from_pretrained(DECODER) for each in (transformers.AutoTokenizer, transformers.AutoConfig)
        )
        empty = np.zeros((2, config.num_key_value_heads, 0, config.head_dim), np.float32)
        layers = range(config.num_hidden_layers)
        cache = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
        lines = zen_of_python()
        for pair in zip(lines[:9], lines[9:], strict=False):
            case = dict(tokenizer(list(pair), padding=True, return_tensors="np"))
            yield case | cache | {"position_ids": (case["attention_mask"].cumsum(1) - 1).clip(0)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(WORD_PIECES)
        described = (each.__doc__ for name, each in vars(builtins).items() if name.endswith("Error"))
        lines = sorted({*zen_of_python(), *described})
        for start in range(0, len(lines), 8):
            case = dict(tokenizer(lines[start : start + 8], padding=True, return_tensors="np"))
            yield case | {"token_type_ids": np.zeros_like(case["input_ids"])}


def decisions(task: str, folder: Path) -> list:
    paths = sorted(folder.iterdir())
    cases = [
        SimpleNamespace(**{key: torch.tensor(each) for key, each in np.load(path).items()}) for path in paths
    ]
    if task == "classes":
        return [case.logits.softmax(-1).topk(1).indices.item() for case in cases]
    if task == "detections":
        processor = transformers.DetrImageProcessor()
        return [processor.post_process_object_detection(case, threshold=0.25)[0] for case in cases]
    if task == "text":
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(SPEECH)
        return [tokenizer.batch_decode(case.logits.argmax(-1))[0] for case in cases]
    if task == "tokens":
        return torch.cat([case.logits.argmax(-1)[case.attention_mask.bool()] for case in cases]).tolist()
    # The mean pooling of the model's card.
    masks = [case.attention_mask.unsqueeze(-1) for case in cases]
    means = [
        (case.last_hidden_state * mask).sum(1) / mask.sum(1) for case, mask in zip(cases, masks, strict=True)
    ]
    vectors = torch.nn.functional.normalize(torch.cat(means))
    return (vectors @ vectors.T).fill_diagonal_(-1).argmax(1).tolist()


def count(task: str, folder: Path) -> list[int]:
    pairs = list(zip(decisions(task, folder / "base"), decisions(task, folder / "head"), strict=True))
    if task != "detections":
        return [sum(base == head for base, head in pairs), len(pairs)]
    kept = boxes = 0
    for base, head in pairs:
        is_match = (box_iou(base["boxes"], head["boxes"])[0] >= 0.5) & (
            base["labels"][:, None] == head["labels"]
        )
        kept += int(is_match[optimize.linear_sum_assignment(is_match, maximize=True)].sum())
        boxes += len(base["labels"]) + len(head["labels"])
    return [kept, boxes - kept]


if __name__ == "__main__":
    step, task, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if step == "count":
        print(count(task, folder))
    else:
        (folder / "inputs").mkdir()
        for number, case in enumerate(inputs(task, folder)):
            np.savez(folder / "inputs" / f"{number:02}.npz", **case)
