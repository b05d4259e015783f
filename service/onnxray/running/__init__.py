"""Run a model: whether it loads and runs, what it answers, how fast, and how that differs from another.

This process plans and judges. The runtime runs in a fresh process, since a model is untrusted input to
native code. That process imports parts of this package and must stay light, so the names below are imported
on first use. A process that forks should import `run_model` itself beforehand.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxray.running.inputs.given import check_values
    from onnxray.running.job import open_model, run_model
    from onnxray.running.options import Model, RunLimits, RunResult
    from onnxray.running.runtimes import RUNTIMES
    from onnxray.running.session.client import RuntimeProcess

__all__ = [
    "RUNTIMES",
    "Model",
    "RunLimits",
    "RunResult",
    "RuntimeProcess",
    "check_values",
    "open_model",
    "run_model",
]

_MODULES = {
    "RUNTIMES": "runtimes",
    "Model": "options",
    "RunLimits": "options",
    "RunResult": "options",
    "RuntimeProcess": "session.client",
    "check_values": "inputs.given",
    "open_model": "job",
    "run_model": "job",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
