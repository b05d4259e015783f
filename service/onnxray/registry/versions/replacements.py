"""What an upload is told when it gives an existing version other sizes."""

from onnxray.registry.records import ReplacedFigures, Version
from onnxray.report.input_sizes import InputSizes
from onnxray.report.structure import Summary
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_bytes, format_count

_LISTED_SIZES = 8


def replaced_figures(version: Version, old: InputSizes, new: InputSizes) -> ReplacedFigures:
    """Describes the sizes and figures of the version, as it stood before the upload."""
    # While an analysis is pending, and after one has failed, the summary is of sizes that are older still.
    summary = None if version.pending or version.error else version.summary
    return describe_replacement(version.subject, summary, old, new)


def describe_replacement(
    subject: str, summary: Summary | None, old: InputSizes, new: InputSizes
) -> ReplacedFigures:
    figures = ""
    if summary is not None:
        memory = format_bytes(summary.working_memory_bytes or summary.peak_activation_bytes)
        figures = f" (MACs {format_count(summary.macs)}, memory {memory})"
    message = (
        f"{subject} has these files already. Its figures at {_described(old)}{figures} are replaced "
        f"by those at {_described(new)}. To keep both, name each as a scenario under `scenarios` in the policy."
    )
    return ReplacedFigures(clean_text(message), old.dims, old.shapes, old.values, summary)


def _described(sizes: InputSizes) -> str:
    return sizes.describe(_LISTED_SIZES) or "assumed sizes"
