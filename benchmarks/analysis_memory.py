"""The peak memory of an analysis, on gigabytes of weights. It needs 10 GB of disk."""

import sys

from benchmarks.harness import Row, onnx_tool_command, peak_rss, scratch
from benchmarks.synthetic import heavy_model
from onnxray.text.units import format_bytes

_MOST_MEMORY = 100e6


def rows() -> list[Row]:
    found = []
    for gigabytes, external in ((1.5, False), (10, True)):
        with scratch() as folder:
            path = heavy_model(folder / "model.onnx", gigabytes, external=external)
            ours = peak_rss([sys.executable, "-m", "onnxray.cli", "analyze", path])
            # At twice the file, the larger one would not fit in an ordinary machine.
            theirs = "" if external else f"onnx-tool {format_bytes(peak_rss(onnx_tool_command(path)))}"
        what = f"Peak memory, {gigabytes} GB {'of external data' if external else 'inline'}"
        found.append(Row(what, format_bytes(ours), theirs, "", "100 MB", ours <= _MOST_MEMORY))
    return found
