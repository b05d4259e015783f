"""Choose sizes at which a model works, when it fails with its dynamic dimensions taken as 1.

The usual sizes are tried first, the same for every dimension but the batch. If none works, the node that fails has
two sizes that must agree, and a dimension is moved until they do.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from onnxray.analysis.tracing.probing import FailingNode, OutOfBudgetError, Prober
from onnxray.analysis.tracing.trace import Trace
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.report.dimensions import LARGEST_GUESSED_SIZE, is_batch, usual_sizes

_MOST_SUSPECTS = 8
_MOST_MOVES = 6
_SMALL_SIZE = 3

Dims = dict[str, int]
# How far apart the failing node's two sizes are at a size of the dimension. None if an earlier node fails.
Difference = Callable[[int], int | None]
Solver = Callable[[Difference, int], int | None]


def find_working_sizes(tracer: Tracer, trace: Trace) -> Dims | None:
    """Return sizes for the assumed dimensions. None if those of the trace are not at fault, or none are found."""
    failure = trace.graphs[0].failure
    if not (failure and failure.gap and failure.gap.by_assumption):
        return None
    search = _Search(tracer)
    for attempt in (search.among_usual_sizes, search.by_moving_dimensions, search.among_small_sizes):
        with suppress(OutOfBudgetError):
            if sizes := attempt(Prober(tracer, trace)):
                return {name: sizes[name] for name in tracer.binding.assumed}
    return None


class _Search:
    def __init__(self, tracer: Tracer) -> None:
        binding, inputs = tracer.binding, tracer.model.inputs
        self._own = binding.independent_dims
        self._batches = [name for name in binding.assumed if is_batch(name, inputs)]
        self._others = [name for name in binding.assumed if name not in self._batches]
        self._usual = usual_sizes(inputs, self._others)
        self._demanded: Dims = {}  # Sizes that a node asks for outright, as a Conv does its channels.

    def among_usual_sizes(self, prober: Prober) -> Dims | None:
        start = self._uniform(self._usual[0])
        for sizes in self._moves(prober, start, _linear_root, _singly(self._others)):
            if prober.first_failure(sizes) is None:
                return sizes
            self._demanded = {name: size for name, size in sizes.items() if size != start[name]}
        return _first_working(prober, [self._uniform(size) for size in self._usual if size > _SMALL_SIZE])

    def by_moving_dimensions(self, prober: Prober) -> Dims | None:
        sides = [name for name in self._others if name not in self._demanded]
        # Where the sides of an image count together, as its patches do, it stays square.
        together = [sides] if self._all_matter(prober, sides) else []
        groups = together + _singly(sides + self._batches)
        return _first_working(prober, self._moves(prober, self._uniform(self._usual[0]), _root, groups))

    def among_small_sizes(self, prober: Prober) -> Dims | None:
        """These come last, since an axis that strides have shrunk to 1 fits anything by broadcasting."""
        first = self._usual[0]
        candidates = [self._uniform(first) | dict.fromkeys(self._batches, size) for size in (2, first)]
        candidates += [self._uniform(size) for size in self._usual if size <= _SMALL_SIZE]
        return _first_working(prober, candidates)

    def _uniform(self, size: int) -> Dims:
        return self._own | dict.fromkeys(self._others, size) | self._demanded

    def _all_matter(self, prober: Prober, names: list[str]) -> bool:
        sizes = self._uniform(self._usual[0])
        failure = prober.first_failure(sizes)
        differences = [_difference(prober, failure, sizes, [name]) for name in names[:_MOST_SUSPECTS]]
        size = self._usual[0]
        return len(names) > 1 and all(each(size) != each(2 * size) for each in differences)

    def _moves(self, prober: Prober, sizes: Dims, solve: Solver, groups: list[list[str]]) -> Iterator[Dims]:
        """Yield these sizes, and then each that mends one more node by moving one group of dimensions."""
        for _ in range(_MOST_MOVES):
            yield sizes
            failure = prober.first_failure(sizes)
            for group in groups:
                if size := solve(_difference(prober, failure, sizes, group), sizes[group[0]]):
                    sizes = sizes | dict.fromkeys(group, size)
                    groups = [other for other in groups if other != group]
                    break
            else:
                return


def _first_working(prober: Prober, candidates: Iterable[Dims]) -> Dims | None:
    return next((sizes for sizes in candidates if prober.first_failure(sizes) is None), None)


def _singly(names: list[str]) -> list[list[str]]:
    return [[name] for name in names[:_MOST_SUSPECTS]]


def _difference(prober: Prober, failure: FailingNode | None, sizes: Dims, names: list[str]) -> Difference:
    broken = [index for index, each in enumerate(failure.agreements if failure else ()) if each.is_broken]

    def at(size: int) -> int | None:
        if failure is None or not broken:
            return None
        return prober.agreement(sizes | dict.fromkeys(names, size), failure.node_id, broken[0]).difference

    return at


def _linear_root(difference: Difference, size: int) -> int | None:
    """Return the size at which the difference is 0, if it moves by 1 with each step of the size."""
    here, beside = difference(size), difference(size + 1)
    if here is None or beside is None or abs(beside - here) != 1:
        return None
    root = size - here * (beside - here)
    # Behind a stride, one step may happen to move it by 1, and then the next does not.
    return root if root >= 1 and difference(size + 2) == 2 * beside - here else None


def _root(difference: Difference, size: int) -> int | None:
    """Return a round size at which the difference is 0, if it only rises or only falls with the size."""
    here, doubled = difference(size), difference(2 * size)
    if here is None or doubled is None or here == doubled:
        return None
    direction = 1 if doubled > here else -1
    low, high = (0, size) if here * direction > 0 else (size, LARGEST_GUESSED_SIZE)
    while high - low > 1:
        middle = _roundest(low, min(high, 4 * low + 1) if high == LARGEST_GUESSED_SIZE else high)
        found = difference(middle)
        if found == 0:
            return middle
        is_too_small = middle < size if found is None else found * direction < 0
        low, high = (middle, high) if is_too_small else (low, middle)
    return None


def _roundest(low: int, high: int) -> int:
    """Return the number strictly between the two that the highest power of 2 divides."""
    step = 1 << high.bit_length()
    while (low // step + 1) * step >= high:
        step //= 2
    return (low // step + 1) * step
