from onnxray.library.analyze import analyze
from onnxray.library.check import check
from onnxray.library.diff import diff
from onnxray.library.fix import fix
from onnxray.library.run import run

__all__ = ["analyze", "check", "diff", "fix", "run"]
__version__: str
