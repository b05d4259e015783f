"""Spares a runtime the probes that would teach little: more of an operator or a type that never loads."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from onnx import ModelProto, TensorProto

from onnxray.probing.probes import operator_of

# The runtimes that refuse most probes, with the most that an operator gets in the usual types. It gets a third as
# many in the others. ncnn's converter takes a quarter of a second to start.
PROBES_PER_OPERATOR = {"ncnn": 21, "opencv": 150}

_USUAL_TYPES = {TensorProto.FLOAT, TensorProto.INT64}
_REFUSALS_OF_AN_OPERATOR = 10  # At most.
_REFUSALS_OF_A_TYPE = 15
_GRAPHS = 3  # Graphs of several nodes count as so many operators.


def likeliest_first(models: Iterable[ModelProto]) -> list[ModelProto]:
    """Returns the probes in the usual types, then the others. The seeds take turns, each with its plainest first."""
    by_seed = defaultdict(list)
    for model in models:
        by_seed[model.graph.name, _is_unusual(model)].append(model)
    ranked = []
    for (name, is_unusual), variants in by_seed.items():
        # `probes_of` starts with the seed itself, and then the seed as exporters write it.
        plain = sorted(variants[:2], key=lambda model: len(model.graph.input))
        for turn, model in enumerate([*plain, *sorted(variants[2:], key=_hash)]):
            ranked.append(((is_unusual, turn, name.startswith("test_"), _hash(model)), model))
    return [model for _, model in sorted(ranked, key=lambda pair: pair[0])]


class Thrift:
    def __init__(self, per_operator: int) -> None:
        self._per_operator = per_operator
        self._tried: Counter[tuple[str, bool]] = Counter()
        self._loading: set[str | int] = {""}  # Operators and type codes.
        self._refusals_by_type: Counter[int] = Counter()

    def skips(self, model: ModelProto) -> bool:
        operator, is_unusual = operator_of(model), _is_unusual(model)
        if operator in self._loading:
            most = self._per_operator * (1 if operator else _GRAPHS) // (3 if is_unusual else 1)
            is_spent = self._tried[operator, is_unusual] >= most
        else:
            most = min(self._per_operator // 4, _REFUSALS_OF_AN_OPERATOR)
            is_spent = self._tried[operator, False] + self._tried[operator, True] >= most
        never_loaded = types_in(model) - self._loading
        return is_spent or any(self._refusals_by_type[code] >= _REFUSALS_OF_A_TYPE for code in never_loaded)

    def note(self, model: ModelProto, *, loads: bool) -> None:
        operator = operator_of(model)
        self._tried[operator, _is_unusual(model)] += 1
        if loads:
            self._loading |= {operator, *types_in(model)}
        elif operator and operator in self._loading:  # Otherwise the operator may be the cause.
            self._refusals_by_type.update(types_in(model))


def _is_unusual(model: ModelProto) -> bool:
    return not types_in(model) <= _USUAL_TYPES


def types_in(model: ModelProto) -> set[int]:
    graph = model.graph
    ports = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return ports | {tensor.data_type for tensor in graph.initializer}


def _hash(model: ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString()).digest()
