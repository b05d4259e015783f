"""Spares a runtime the probes that would teach little: more of an operator or a type that never loads."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from onnx import ModelProto, TensorProto

from onnxray.probing.probes import OTHER_FLOATS, operator_of

# The runtimes that refuse most probes, with the most that an operator gets in the usual types. It gets a third as
# many in the others. ncnn's converter takes a quarter of a second to start.
PROBES_PER_OPERATOR = {"ncnn": 21, "opencv": 150}

_USUAL_TYPES = {TensorProto.FLOAT, TensorProto.INT64}
_REFUSALS_OF_AN_OPERATOR = 10  # At most.
_REFUSALS_OF_A_TYPE = 15
_REPEATS = 24  # An operator gets a probe in the same unusual types for each so many of its probes.
_GRAPHS = 3  # Graphs of several nodes count as so many operators.

_Kind = tuple[str, frozenset[int], bool]  # An operator, its unusual types, and whether it stores inputs.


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
        # By a seed's name and whether it stores inputs: whether it worked in the usual types, if it has those.
        # None if it was not tried in them.
        self._seed_works: dict[tuple[str, bool], bool | None] = {}
        self._tried_by_kind: Counter[_Kind] = Counter()
        self._covered: set[_Kind] = set()

    def skips(self, model: ModelProto) -> bool:
        operator, is_unusual = operator_of(model), _is_unusual(model)
        if not is_unusual:
            self._seed_works.setdefault(_form(model), None)
        if operator in self._loading:
            most = self._per_operator * (1 if operator else _GRAPHS) // (3 if is_unusual else 1)
            is_spent = self._tried[operator, is_unusual] >= most
            if operator and is_unusual:
                is_spent |= self._tried_by_kind[_kind(model)] >= self._per_operator // _REPEATS
                is_spent &= _kind(model) in self._covered or not self._isolates_the_type(model)
        else:
            most = min(self._per_operator // 4, _REFUSALS_OF_AN_OPERATOR)
            is_spent = self._tried[operator, False] + self._tried[operator, True] >= most
        never_loaded = types_in(model) - self._loading
        return is_spent or any(self._refusals_by_type[code] >= _REFUSALS_OF_A_TYPE for code in never_loaded)

    def note(self, model: ModelProto, *, loads: bool, works: bool) -> None:
        operator = operator_of(model)
        if not _is_unusual(model):
            self._seed_works[_form(model)] = works or bool(self._seed_works.get(_form(model)))
        else:
            self._tried_by_kind[_kind(model)] += 1
            if self._isolates_the_type(model):
                self._covered.add(_kind(model))
        self._tried[operator, _is_unusual(model)] += 1
        if loads:
            self._loading |= {operator, *types_in(model)}
        elif operator and operator in self._loading:  # Otherwise the operator may be the cause.
            self._refusals_by_type.update(types_in(model))

    def _isolates_the_type(self, model: ModelProto) -> bool:
        """Each type gets one such probe of each operator, with inputs stored and without, whatever that costs."""
        works = self._seed_works.get(_form(model), True)
        # Every seed comes in the other floats, so one that was tried will. Few come in the other types.
        return types_in(model).isdisjoint(OTHER_FLOATS) if works is None else works


def _form(model: ModelProto) -> tuple[str, bool]:
    return model.graph.name, bool(model.graph.initializer)


def _kind(model: ModelProto) -> _Kind:
    return operator_of(model), frozenset(types_in(model) - _USUAL_TYPES), bool(model.graph.initializer)


def _is_unusual(model: ModelProto) -> bool:
    return not types_in(model) <= _USUAL_TYPES


def types_in(model: ModelProto) -> set[int]:
    graph = model.graph
    ports = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return ports | {tensor.data_type for tensor in graph.initializer}


def _hash(model: ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString()).digest()
