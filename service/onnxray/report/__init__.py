"""What an analysis yields: plain typed data with a format version.

A report is complete: diffs, policies, targets and the dashboard read nothing else, so they outlive the
model's files. It is also clean: no NUL or lone surrogate in text, no NaN or infinity in a float, and no
integer beyond 64 signed bits, so every database and JSON parser takes it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxray.report.errors import ModelError

if TYPE_CHECKING:
    from onnxray.report.document import FORMAT_VERSION, Report, decode_report, encode_report

__all__ = ["FORMAT_VERSION", "ModelError", "Report", "decode_report", "encode_report"]


def __getattr__(name: str) -> Any:
    """`push` and every runtime's process start sooner without the report's types."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.document"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
