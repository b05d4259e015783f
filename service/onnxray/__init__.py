"""onnxray analyses, runs, compares, gates and fixes ONNX models: see `analyze`, `run`, `diff`, `check` and `fix`."""

# The one-file client packs this file too, so it keeps to Python 3.9. Each call is imported on first use, and
# __init__.pyi tells type checkers of them.
from importlib import import_module

__version__ = "0.2.0"
__all__ = ["analyze", "check", "diff", "fix", "run"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module(f"onnxray.library.{name}"), name)
    if name == "torch":
        return import_module("onnxray.torch")
    raise AttributeError(f"module 'onnxray' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
