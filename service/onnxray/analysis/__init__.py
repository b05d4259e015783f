"""The engine: from a model file to a report. It reads each weight once and never holds them in memory."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxray.analysis.decoders import suggested_scenarios
from onnxray.analysis.engine import Analysis, run_analysis, warm_up
from onnxray.analysis.limits import Limits
from onnxray.analysis.scenarios import analyze_scenarios
from onnxray.modelfile.archives import is_archive, unpack
from onnxray.modelfile.locations import files_beside, local_data_files
from onnxray.modelfile.skeleton import read_skeleton, skeleton_of
from onnxray.modelfile.sniff import HEAD_BYTES
from onnxray.report import Report
from onnxray.report.base import Json
from onnxray.report.input_sizes import InputSizes

__all__ = [
    "Analysis",
    "Limits",
    "analyze",
    "analyze_files",
    "analyze_scenarios",
    "local_data_files",
    "model_files",
    "suggested_scenarios",
    "warm_up",
]

_DEFAULT_LIMITS = Limits()


def analyze(
    path: Path | str,
    dims: Mapping[str, int] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Json] | None = None,
    limits: Limits = _DEFAULT_LIMITS,
) -> Report:
    """Analyse a model on disk with the data files in its folder, or a zip, tar or gzip archive of them.

    `dims` gives sizes to named input dimensions and `shapes` to whole inputs. The rest are worked out
    where the graph implies them, and else taken as 1. `values` gives a small input a scalar or a short list.
    Raises ModelError for a file that is no model, and OSError for one that cannot be read.
    """
    path = Path(path)
    listed_shapes = {name: list(shape) for name, shape in (shapes or {}).items()}
    sizes = InputSizes(dict(dims or {}), listed_shapes, dict(values or {}))
    with path.open("rb", buffering=0) as file:
        head = file.read(HEAD_BYTES)
        skeleton = None if is_archive(head) else skeleton_of(file, head, limits.max_nodes)
    if skeleton is not None:
        data = files_beside(path, skeleton.locations)
        return run_analysis(path, skeleton, data, sizes, limits).report
    with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
        return analyze_files(*model_files(path, Path(folder)), sizes, limits=limits).report


def analyze_files(
    model: Path,
    data: Mapping[str, Path],
    sizes: InputSizes | None = None,
    *,
    limits: Limits = _DEFAULT_LIMITS,
) -> Analysis:
    """Analyse an upload. `data` maps each data file's name to where it is; no other file is opened."""
    return run_analysis(model, read_skeleton(model, limits.max_nodes), data, sizes or InputSizes(), limits)


def model_files(path: Path, folder: Path) -> tuple[Path, Mapping[str, Path]]:
    """Returns the model file and its data files by name. An archive is first unpacked into `folder`."""
    with path.open("rb") as file:
        if not is_archive(file.read(HEAD_BYTES)):
            return path, local_data_files(path)
    folder.mkdir(parents=True, exist_ok=True)
    unpacked = unpack(path, folder)
    return unpacked.model.path, unpacked.data_paths
