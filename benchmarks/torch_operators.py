"""Small models that no probe has: the samples with which PyTorch tests its operators, as its exporters write them."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from benchmarks.harness import HOME, ROOT, torch_python
from onnxray.probing.seeds import Seed

# The second half was for one score of a finished fit. Its misses have been read, so a new fit needs other models.
Half = Literal["practice", "scored"]


def operator_seeds(half: Half) -> Iterator[Seed]:
    """Yields distinct models in a random order. One that both halves have belongs to the first."""
    seen = set()
    for path in sorted(_exported().glob("*.npz"), key=lambda each: (_half_of(each), _hash(each.stem))):
        model = onnx.load(path.with_suffix(".onnx"))
        outline = _outline(model)
        if _half_of(path) == half and outline not in seen and model.graph.input:
            model.graph.name = path.stem
            values = {name: onnx.numpy_helper.from_array(each, name) for name, each in np.load(path).items()}
            yield Seed(path.stem, model, values)
        seen.add(outline)


def _half_of(path: Path) -> Half:
    """A sample stays in one half, whatever its type."""
    return "scored" if _hash(path.stem.rpartition("-")[0]) % 2 else "practice"


def _exported() -> Path:
    folder = HOME / "operators"
    if not (folder / "exported").exists():
        folder.mkdir(parents=True, exist_ok=True)
        script = ROOT / "benchmarks" / "export_operators.py"
        quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run([torch_python(), script, folder], check=True, stdout=subprocess.DEVNULL, env=quiet)
        (folder / "exported").touch()
    return folder


def _outline(model: onnx.ModelProto) -> str:
    """Many operators are aliases, whose exports differ only in names and weights."""
    nodes = [(node.op_type, node.attribute) for node in model.graph.node]
    return repr((nodes, [port.type for port in (*model.graph.input, *model.graph.output)]))


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
