"""SmolLM2-135M with `fix --int8`: its size, the next tokens that it keeps on unseen text, and its time per token."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from benchmarks.int8 import FOLDER, count_kept, quantize_and_answer
from benchmarks.runs_models import exported

_TOKENS = 32


def rows() -> Iterator[Row]:
    original = exported("smollm2") / "model.onnx"
    yield from judged(original, quantize_and_answer("onnxray", "tokens", original))


def judged(original: Path, fixed: Path) -> Iterator[Row]:
    old, new = (
        sum(file.stat().st_size for file in path.parent.glob("model.onnx*")) for path in (original, fixed)
    )
    yield Row("SmolLM2, size", f"{new / 1e6:.0f} MB", f"{old / 1e6:.0f} MB", "", "< 200 MB", new < 200e6)
    ((kept, total),) = count_kept([("tokens", "onnxray")]).values()
    yield Row(
        "Next tokens", f"{kept} of {total}", "", f"{kept / total:.1%} kept", "96%", kept >= 0.96 * total
    )
    turns = list(zip(_decode(original), _decode(fixed), strict=True))
    before, after = (statistics.median(times) for times in zip(*turns, strict=True))
    ratio = after / before
    yield Row(
        "CPU time per token", f"{after:.1f} ms", f"{before:.1f} ms", f"{ratio:.2f}", "0.6", ratio <= 0.6
    )


def _decode(model: Path) -> Iterator[float]:
    """Continues a prompt greedily on one thread, and yields the milliseconds of each token."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    feed = dict(np.load(FOLDER / "tokens" / "unseen" / "00.npz"))
    cache_names = [output.name.replace("present", "past_key_values") for output in session.get_outputs()[1:]]
    for step in range(_TOKENS + 1):
        start = time.thread_time()
        logits, *cache = session.run(None, feed)
        if step:
            yield 1000 * (time.thread_time() - start)
        length = feed["attention_mask"].shape[1]
        feed = dict(zip(cache_names, cache, strict=True))
        feed["input_ids"], feed["position_ids"] = logits[:, -1:].argmax(-1), np.array([[length]])
        feed["attention_mask"] = np.ones((1, length + 1), np.int64)
