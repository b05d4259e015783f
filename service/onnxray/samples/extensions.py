"""The extension for a file of samples, which is stored without its name."""

from onnxray.samples.arrays import MAGIC
from onnxray.samples.records import SampleSummary


def extension_of(head: bytes, summary: SampleSummary) -> str:
    """Returns the extension for valid samples whose file starts with these bytes."""
    if head.startswith(MAGIC):
        return ".npy"
    if head.startswith(b"\x1f\x8b"):
        return ".tar.gz"
    if not head.startswith(b"PK\x03\x04"):
        return ".tar"
    # An .npz is a zip of bare arrays, which make up one case with no name.
    is_one_bare_case = [case.name for case in summary.cases] == [""]
    return ".npz" if is_one_bare_case and b".npy" in head else ".zip"
