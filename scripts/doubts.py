"""Failures that one machine's probes cannot settle. They give `unknown`, and outlast a new fit."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace
from onnx import ModelProto, TensorProto

from onnxray.probing.probes import operator_of, probes_of
from onnxray.probing.runtime import CachedLoader, observe
from onnxray.probing.seeds import Seed
from onnxray.report.compatibility import OperatorUse
from onnxray.targets.judging.rules import failure_miss
from onnxray.targets.spec import Entry, Target, operator_key

DEPENDS_ON_THE_CPU = "it depends on the CPU, as one refused such a node and another loaded it"
# A runtime computes in these where the CPU has instructions for them, and else in float32.
_HALF_FLOATS = {"bfloat16": TensorProto.BFLOAT16, "float16": TensorProto.FLOAT16}


def with_cpu_doubts(target: Target, seeds: Iterable[Seed], loader: CachedLoader) -> Target:
    """Returns the target with a doubt on each failure on a 16-bit float that matches a probe which loads here.

    No failure matches a probe that loaded in the fit, so `loader` then disagrees with the machine of the fit.
    """
    failures = dict(target.failures)
    for model in _half_float_probes(target, seeds):
        observation = observe(model, loader)
        use = observation.last
        if observation.refusal is None and use is not None and use.operator in failures:
            doubted = [_given_load(each, use, target) for each in failures[use.operator]]
            # A new fit learns a failure again beside the doubt that it kept.
            failures[use.operator] = tuple(
                each for at, each in enumerate(doubted) if each not in doubted[:at]
            )
    return replace(target, failures=failures)


def with_doubts_of(stored: Target, fitted: Target) -> Target:
    """Returns the fitted target with the stored one's failures that no fit on one machine can find again.

    Those are the doubts, and the ones with advice, which were seen in whole models. They take precedence.
    """
    failures = dict(fitted.failures)
    for operator, entries in stored.failures.items():
        advised = [entry for entry in entries if entry.advice]
        doubts = [entry for entry in entries if entry.doubt and not entry.advice]
        if advised or doubts:
            learnt = [entry for entry in failures.get(operator, ()) if not entry.doubt and not entry.advice]
            failures[operator] = (*advised, *learnt, *doubts)
    return replace(fitted, failures=dict(sorted(failures.items())))


def _given_load(failure: Entry, loaded: OperatorUse, target: Target) -> Entry:
    if _names_a_half_float(failure) and not failure.doubt and failure_miss(loaded, failure, target):
        return replace(failure, certain_for=None, doubt=DEPENDS_ON_THE_CPU)
    return failure


def _names_a_half_float(failure: Entry) -> bool:
    allowed = failure.types.values() if isinstance(failure.types, dict) else [failure.types or frozenset()]
    return any(dtypes & _HALF_FLOATS.keys() for dtypes in allowed)


def _half_float_probes(target: Target, seeds: Iterable[Seed]) -> Iterator[ModelProto]:
    """Yields the one-node probes with a 16-bit float, of the operators that have a failure on one."""
    suspects = {key for key, entries in target.failures.items() if any(map(_names_a_half_float, entries))}
    chosen = [seed for seed in seeds if operator_key(operator_of(seed.model).removeprefix("::")) in suspects]
    for model in {each.SerializeToString(): each for each in probes_of(chosen)}.values():
        graph = model.graph
        types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
        types |= {tensor.data_type for tensor in graph.initializer}
        if types.intersection(_HALF_FLOATS.values()):
            yield model
