"""The sizes to try for a model's free dimensions, the likeliest first.

Size 1 comes late: it hides faults, such as a Softmax over the wrong axis, and many models cannot run at it.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.report.dimensions import LARGEST_GUESSED_SIZE, axes_of, is_batch, usual_sizes
from onnxray.report.graph import Port
from onnxray.report.input_sizes import InputSizes
from onnxray.running.compare.outputs import pair_across_precision
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.roles import InputRole

_LINE_HEIGHT = 48  # Of a text recogniser, which may work at no other.
_MOST_SUGGESTED = 8
_MOST_VARIED_DIMS = 4


class SizeLadder:
    """Iterate to get each attempt's sizes. `learn` from a failure changes what comes next."""

    def __init__(
        self,
        flow: Dataflow,
        roles: Mapping[str, InputRole],
        dims: Mapping[str, int],
        shapes: Mapping[str, Sequence[int]],
        base_inputs: Sequence[Port] = (),
    ) -> None:
        self._flow = flow
        self._ports = flow.report.summary.inputs
        self._shapes = shapes
        self._given = dict(dims)
        self._hints: list[dict[str, int]] = []
        self._free = bind_inputs(self._ports, dims, shapes).assumed
        self._axes = self._name_axes()
        self._settle(roles)
        self._batches = [name for name in self._free if is_batch(name, self._ports)]
        self._others = [name for name in self._free if name not in self._batches]
        self._preferred = self._fixed_in(base_inputs)

    def __iter__(self) -> Iterator[InputSizes]:
        seen: list[InputSizes] = []
        for dims, rank in self._planned():
            sizes = self._bind(dims, rank)
            if sizes not in seen:
                seen.append(sizes)
                yield sizes

    def learn(self, failed: InputSizes, message: str) -> None:
        """A runtime's message often ends with the size that it got and the size that it wanted."""
        numbers = [int(text) for text in re.findall(r"(?<![\w/])\d{1,6}(?![\w/])", message)]
        numbers = [number for number in numbers if number > 1][-2:]
        if len(self._hints) >= _MOST_SUGGESTED or not self._others or len(numbers) < 2:
            return
        size = failed.dims[self._others[0]]
        got, wanted = sorted(numbers)
        # If 32 frames give 16 steps and a table has 1,500 rows, it wants 3,000 frames. An image's patches
        # grow with the square of its side, and come with a class token.
        for scaled in (size * wanted / got, size * math.sqrt(wanted - 1) / math.sqrt(got - 1)):
            if scaled.is_integer() and size < scaled <= LARGEST_GUESSED_SIZE:
                self._hints.append(self._uniform(1, int(scaled)))

    def _planned(self) -> Iterator[tuple[dict[str, int], int]]:
        """Yields sizes for the free dimensions, and the rank to give an input that declares none."""
        ladder = usual_sizes(self._ports, self._free)
        first = ladder[0]
        yield self._uniform(1, first) | self._analysed() | self._preferred, 2
        yield self._uniform(1, first) | self._preferred, 2
        for size in ladder[:5]:
            yield self._uniform(1, size), 2
        for hint in self._hints[:]:
            yield hint, 2
        yield self._uniform(2, first), 2
        suggested = self._suggested()
        for size in (*suggested, *ladder[5:], _LINE_HEIGHT, 1):
            yield self._uniform(1, size), 2
        for rank in (1, 3, 4, 0):
            yield self._uniform(1, first), rank
        for name in self._others[:_MOST_VARIED_DIMS]:
            yield self._uniform(1, first) | {name: 1}, 2  # A decoder may take one token at a time.
        for size in (*suggested, first):
            yield self._uniform(size, first), 2
        for size in suggested:
            for name in self._others[:_MOST_VARIED_DIMS]:
                yield self._uniform(1, first) | {name: size}, 2

    def _analysed(self) -> dict[str, int]:
        """Returns the sizes that the analysis assumed, if it had to look for ones that work."""
        summary = self._flow.report.summary
        assumed = {name: summary.dims[name] for name in self._free if name in summary.assumed_dims}
        return assumed if any(size != 1 for size in assumed.values()) else {}

    def _uniform(self, batch: int, size: int) -> dict[str, int]:
        return dict.fromkeys(self._batches, batch) | dict.fromkeys(self._others, size)

    def _bind(self, dims: dict[str, int], rank: int) -> InputSizes:
        binding = bind_inputs(self._ports, self._given | dims, self._shapes)
        guessed = (1, 3, 32, 32) if rank == 4 else ((), (32,), (1, 32), (1, 32, 32))[rank]
        shapes = {
            name: list(guessed) if shape is None else [size or 0 for size in shape]
            for name, shape in binding.shapes.items()
        }
        return InputSizes(binding.dims, shapes)

    def _name_axes(self) -> dict[str, list[str]]:
        """Returns for each input the name of each free axis, and "" for the others."""
        return {port.name: axes_of(port, self._free) for port in self._ports}

    def _settle(self, roles: Mapping[str, InputRole]) -> None:
        """Fixes the dimensions that the analysis worked out, or that a layer's weights demand."""
        summary = self._flow.report.summary
        implied = set(summary.implied_dims).difference(summary.assumed_dims)
        demanded = {
            name: size for name, size in summary.dims.items() if name in implied
        } | summary.pinned_dims
        for name, axes in self._axes.items():
            for axis, size in roles[name].axis_sizes.items():
                demanded.setdefault(axes[axis], size)
        self._given |= {name: size for name, size in demanded.items() if name in self._free}
        self._free = [name for name in self._free if name not in demanded]
        self._axes = self._name_axes()

    def _fixed_in(self, base_inputs: Sequence[Port]) -> dict[str, int]:
        """Returns the sizes that a base fixes, at which alone the two can be compared."""
        fixed = {}
        names = pair_across_precision(list(base_inputs), self._ports)
        for port in base_inputs:
            axes = self._axes[names[port.name]] if port.name in names else []
            for name, size in zip(axes, port.shape or (), strict=False):
                if name and isinstance(size, int):
                    fixed[name] = size
        return fixed

    def _suggested(self) -> list[int]:
        """Returns sizes that the graph's constants hold, first those where the analysis met a misfit."""
        report = self._flow.report
        misfits = [
            report.node(gap.node_id) for gap in report.structure.shapes.gaps if gap.reason == "invalid"
        ]
        sizes: list[int] = []
        for node in [*misfits, *self._flow.nodes[:2000]]:
            for value in node.inputs:
                if value.constant != "always":
                    continue
                if node.op_type in ("Reshape", "Expand", "Split") and value.value:
                    numbers = [number for number in value.value if isinstance(number, int) and number > 1]
                    sizes += [*numbers, math.prod(numbers)]
                elif node in misfits or node.op_type in ("Add", "Concat", "Where"):
                    sizes += [size for size in value.shape or () if isinstance(size, int)]
        return [size for size in dict.fromkeys(sizes) if 1 < size <= LARGEST_GUESSED_SIZE][:_MOST_SUGGESTED]
