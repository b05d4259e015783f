"""Import onnx-ir without SymPy, which takes half a second and serves only its arithmetic on named sizes."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_ONLY_CALLED = ("Max", "Min", "Mod", "floor", "sqrt")  # onnx-ir puts these in a table as it is imported.


class _LateSympy(ModuleType):
    """Imports the real one when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_CALLED and sys.modules.get("sympy") is self:
            return lambda *arguments, **options: self.real(name)(*arguments, **options)
        return self.real(name)

    def real(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module("sympy"), name)

    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


def import_onnx_ir() -> None:
    stand_in = _LateSympy("sympy")
    sys.modules.setdefault("sympy", stand_in)
    try:
        import_module("onnx_ir")
    finally:
        stand_in.withdraw()
