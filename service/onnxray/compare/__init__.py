"""Two reports -> diff. Nothing here opens a model."""

from onnxray.compare.comparison import diff
from onnxray.compare.matching.models import match_nodes
from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.records import Diff

__all__ = ["Diff", "diff", "match_nodes", "pair_ports"]
