"""Fix a model: clean it, fix its sizes, rewrite it for a target or lower its precision, and verify the result.

Large weights stay on disk unless a step changes them. No model is loaded into a runtime in this process.
The steps are imported on first use, so that a caller can start the runtime meanwhile.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxray.fixing.errors import OptionsError
from onnxray.fixing.quick_import import import_onnx_ir
from onnxray.running.options import RunLimits

if TYPE_CHECKING:
    from onnxray.fixing.job import FixResult, fix_model

__all__ = ["DEFAULT_LIMITS", "FixResult", "OptionsError", "fix_model"]

DEFAULT_LIMITS: RunLimits = RunLimits(seconds=1800)

import_onnx_ir()


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"{__name__}.job"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
