"""Find the dimensions that are declared free and work at one size only.

A sound model costs one more trace, with every dimension doubled. Where a trace fails, the node that fails has two
sizes that must agree. If their difference is linear in one dimension and independent of the others, that dimension
has one size that fits. Sizes that must be multiples, stay under a bound or match each other do not pass this test.
"""

from contextlib import suppress
from typing import NamedTuple

from onnxray.analysis.tracing.probing import FailingNode, OutOfBudgetError, Prober
from onnxray.analysis.tracing.trace import Trace
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.report.input_sizes import LARGEST_DIM

# Tried for every dimension when the model's own sizes fail for another reason, as strided networks do at 1.
_ROOMY_SIZE = 64
# A multiple of the usual strides and patch sizes: a model that takes every nth size takes this many more.
_COMMON_PERIOD = 2**8 * 3**2 * 5 * 7
_MOST_SUSPECTS = 12


class Pin(NamedTuple):
    dim: str
    size: int
    node_id: int  # The node that fails at other sizes.
    agreement: int  # Which of that node's agreements fails.


def find_pins(tracer: Tracer, trace: Trace) -> list[Pin]:
    """Return the pinned dimensions of the model that `tracer` has traced. The model's files must be open."""
    sizes = tracer.binding.independent_dims
    if not sizes:
        return []
    search = _Search(Prober(tracer, trace))
    confirmed = []
    with suppress(OutOfBudgetError):
        for start in (sizes, dict.fromkeys(sizes, _ROOMY_SIZE)):
            if search.make_work(start) and search.make_work(_doubled(start)):
                break
        for pin in search.pins.values():
            if search.confirms(pin):
                confirmed.append(pin)
    return confirmed


class _Search:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._working: list[dict[str, int]] = []
        self.pins: dict[str, Pin] = {}

    def make_work(self, sizes: dict[str, int]) -> bool:
        """Pin dimensions until the model works with the others at these sizes. Return whether it came to."""
        while True:
            sizes = sizes | {pin.dim: pin.size for pin in self.pins.values()}
            failure = self._prober.first_failure(sizes)
            if failure is None:
                self._working.append(sizes)
                return True
            pin = self._explain(failure, sizes)
            if pin is None:
                return False
            self.pins[pin.dim] = pin

    def confirms(self, pin: Pin) -> bool:
        """Return whether the model works at the pin's size, and at none of the other sizes most likely to."""
        if {sizes[pin.dim] for sizes in self._working} != {pin.size}:
            return False
        working = self._working[-1]
        # Rounding or clamping would bend the line, and then the size has neighbours or repeats that work too.
        offset = -1 if pin.size > 1 else 2
        slope = self._difference(pin, working | {pin.dim: pin.size + 1})
        if not slope or self._difference(pin, working | {pin.dim: pin.size + offset}) != slope * offset:
            return False
        others = {1, pin.size + offset, pin.size + 1, 2 * pin.size, pin.size + _COMMON_PERIOD} - {pin.size}
        return all(self._prober.first_failure(working | {pin.dim: size}) for size in sorted(others))

    def _explain(self, failure: FailingNode, sizes: dict[str, int]) -> Pin | None:
        """Return the one dimension, and its size, that mends the failing node."""
        index = next((index for index, each in enumerate(failure.agreements) if each.is_broken), None)
        if index is None:
            return None
        difference = failure.agreements[index].difference or 0
        for dim in [dim for dim in sizes if dim not in self.pins][:_MOST_SUSPECTS]:
            moved = self._prober.agreement(sizes | {dim: sizes[dim] + 1}, failure.node_id, index).difference
            slope = 0 if moved is None else moved - difference
            if slope and difference % slope == 0:
                pin = Pin(dim, sizes[dim] - difference // slope, failure.node_id, index)
                if 1 <= pin.size <= LARGEST_DIM:
                    return pin if self._is_independent(pin, sizes) else None
        return None

    def _is_independent(self, pin: Pin, sizes: dict[str, int]) -> bool:
        """Return whether the pin's size fits its node whatever sizes the other free dimensions have."""
        fitting = sizes | {pin.dim: pin.size}
        others = {dim: size for dim, size in sizes.items() if dim != pin.dim and dim not in self.pins}
        unknown: dict[str, int | None] = {**fitting, **dict.fromkeys(others)}
        if self._prober.agreement(unknown, pin.node_id, pin.agreement).difference == 0:
            return True
        doubled = _doubled(others)
        if self._difference(pin, fitting | doubled) != 0:
            return False
        # Doubling them all would hide a ratio of two.
        return not any(self._difference(pin, fitting | {dim: size}) for dim, size in doubled.items())

    def _difference(self, pin: Pin, sizes: dict[str, int]) -> int | None:
        return self._prober.agreement(sizes, pin.node_id, pin.agreement).difference


def _doubled(sizes: dict[str, int]) -> dict[str, int]:
    return {dim: max(1, 2 * size) for dim, size in sizes.items()}
