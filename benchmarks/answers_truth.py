"""What a copy keeps of a model's answers, by plain ONNX Runtime and each task's usual post-processing."""

from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime

Cases = list[dict[str, np.ndarray]]


def read_cases(folder: Path) -> Cases:
    return [dict(np.load(path)) for path in sorted(folder.iterdir())]


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def answers(model: Path, cases: Cases) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(model, session_options())
    return [session.run(None, case)[0] for case in cases]


def cosine(base: list[np.ndarray], head: list[np.ndarray]) -> float:
    a, b = (np.concatenate([array.ravel() for array in side]).astype(np.float64) for side in (base, head))
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30))


def share_kept(
    task: str, cases: Cases, base_answers: list[np.ndarray], head_answers: list[np.ndarray]
) -> float:
    base, head = np.concatenate(base_answers), np.concatenate(head_answers)
    match task:
        case "classes":
            kept = base.argmax(1) == head.argmax(1)
        case "detections":
            kept = [
                is_kept for pair in zip(base, head, strict=True) for is_kept in _matches(*map(_boxes, pair))
            ]
        case "masks":
            base, head = base.argmax(1), head.argmax(1)
            kept = (base == head)[(base > 0) | (head > 0)]
        case "text":
            kept = [_line(a) == _line(b) for a, b in zip(base, head, strict=True)]
        case "tokens":
            kept = (base.argmax(2) == head.argmax(2))[
                np.concatenate([case["attention_mask"] for case in cases]) > 0
            ]
        case _:
            kept = _nearest(base) == _nearest(head)
    return float(np.mean(kept))


def _line(frames: np.ndarray) -> list[int]:
    return [symbol for symbol, _ in groupby(frames.argmax(1)) if symbol]


def _nearest(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64) / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return (vectors @ vectors.T - 9 * np.eye(len(vectors))).argmax(1)


def _boxes(cells: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each box's class and corners, after suppression with YOLOv8's defaults."""
    boxes = []
    for cell in sorted(cells.T[cells[4:].max(0) > 0.25], key=lambda cell: -cell[4:].max()):
        box = (cell[4:].argmax(), np.concatenate([cell[:2] - cell[2:4] / 2, cell[:2] + cell[2:4] / 2]))
        if all(_overlap(box, other) <= 0.7 for other in boxes):
            boxes.append(box)
    return boxes


def _matches(base: list, head: list) -> list[bool]:
    """For each box of the base, whether it is kept, and then False for each new box."""
    kept = []
    for box in base:
        best = max(range(len(head)), key=lambda index: _overlap(box, head[index]), default=None)
        kept.append(best is not None and _overlap(box, head[best]) >= 0.5)
        if kept[-1]:
            del head[best]
    return kept + [False] * len(head)


def _overlap(first: tuple[int, np.ndarray], second: tuple[int, np.ndarray]) -> float:
    (first_class, a), (second_class, b) = first, second
    shared = np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None))
    return (
        (first_class == second_class)
        * shared
        / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared + 1e-9)
    )
