"""What an analysis yields: plain typed data with a format version.

A report is complete: diffs, policies, targets and the dashboard read nothing else, so they outlive the
model's files. It is also clean: no NUL or lone surrogate in text, no NaN or infinity in a float, and no
integer beyond 64 signed bits, so every database and JSON parser takes it.
"""

from onnxray.report.document import FORMAT_VERSION, Report, decode_report, encode_report
from onnxray.report.errors import ModelError

__all__ = ["FORMAT_VERSION", "ModelError", "Report", "decode_report", "encode_report"]
