"""Further probes, which try to refute a learnt failure or change two things at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from onnx import ModelProto, TensorProto

from onnxray.probing import edits
from onnxray.probing.learning import FEW, condition_count, form_of
from onnxray.probing.probes import OTHER_FLOATS, is_valid, operator_of, opsets_of_revisions, spread
from onnxray.probing.runtime import CachedLoader, Observation, UndecidedError, observe
from onnxray.report.compatibility import OperatorUse
from onnxray.targets.judging.rules import known_failure
from onnxray.targets.spec import Entry, Target, within

# Tries to refute each learnt failure, since its probes may share something else that was the real cause.
#
# Most types, opsets and attribute values are tried either only with stored inputs or only without.


_MOST_RETRIED = 4  # Of the probes behind one failure.


def retry_refusals(
    refused: Iterable[tuple[ModelProto, Observation]], target: Target, loader: CachedLoader
) -> list[Observation]:
    """Tries probes behind each failure again: with no input stored if all had one, and the other way round."""
    by_failure = defaultdict(list)
    for model, observation in refused:
        if observation.last and (refusal := known_failure(observation.last, target)):
            by_failure[observation.last.operator, repr(refusal.failure)].append(model)
    observations = []
    for models in by_failure.values():
        storing = [model for model in models if model.graph.initializer]
        if len(storing) == len(models) or len(models) <= _MOST_RETRIED:
            observations += _tried(map(edits.without_constants, spread(storing, _MOST_RETRIED)), loader)
        if not storing:
            with_more_inputs = [model for model in models if len(model.graph.input) > 1]
            stored = _tried(map(edits.with_ones_stored, spread(with_more_inputs, _MOST_RETRIED)), loader)
            # The made-up values may be why such a model is refused, so only a success counts.
            observations += [each for each in stored if not each.outcome.is_failure]
    return observations


def _tried(models: Iterable[ModelProto], loader: CachedLoader) -> list[Observation]:
    observations = []
    for model in models:
        with suppress(UndecidedError):
            observations.append(observe(model, loader))
    return observations


# Probes with two things changed at once, for the operators whose failures one change at a time leaves in doubt.
#
# A failure with several conditions may fit its probes by chance, and one with few probes gives only `unknown`.


_FLOATS = (TensorProto.FLOAT, *OTHER_FLOATS)
_MOST_VARIED = 12  # Of an operator's probes that loaded, and as many of those that were refused.


def pairwise_probes(tried: Iterable[tuple[ModelProto, Observation]], target: Target) -> list[ModelProto]:
    """Returns new, valid probes: some of the one-node probes that were tried, each with one more change."""
    tried = list(tried)
    uncertain = {
        operator for operator, entries in target.failures.items() if any(map(_is_uncertain, entries))
    }
    uncertain |= _seldom_refused([observation for _, observation in tried], target)
    known = set()
    groups = defaultdict(list)
    for model, observation in tried:
        known.add(model.SerializeToString())
        # ONNX has no schema to tell which other forms of a runtime's own operator are valid.
        if observation.last and observation.last.operator in uncertain and not model.graph.node[0].domain:
            groups[observation.last.operator, observation.outcome.is_failure].append(model)
    highest_opset = target.opset_range and target.opset_range[1]
    changed = {}
    for models in groups.values():
        for model in spread(models, _MOST_VARIED):
            for each in _changes(model, highest_opset):
                each.ir_version = min(each.ir_version, target.max_ir_version or each.ir_version)
                changed[each.SerializeToString()] = each
    return [model for content, model in changed.items() if content not in known and is_valid(model)]


def _seldom_refused(observations: Iterable[Observation], target: Target) -> set[str]:
    """Returns the operators with a failure that few probes show. Even a type's may hold at only some opsets."""
    forms: dict[tuple[str, str], set[str]] = defaultdict(set)
    for observation in observations:
        use = observation.last
        if use and (refusal := known_failure(use, target)) and refusal.failure:
            forms[use.operator, _name_of(use, refusal.failure)].add(form_of(use))
    return {operator for (operator, _), seen in forms.items() if len(seen) <= FEW}


def _is_uncertain(failure: Entry) -> bool:
    return condition_count(failure) > 1 or _rests_on_few(failure)


def _rests_on_few(failure: Entry) -> bool:
    certain = failure.certain_for
    return certain is not None and bool(certain.types or certain.opsets)


def _changes(model: ModelProto, highest_opset: int | None) -> Iterator[ModelProto]:
    graph = model.graph
    types = [port.type.tensor_type.elem_type for port in graph.input]
    types += [tensor.data_type for tensor in graph.initializer]
    if own := next((each for each in types if each in _FLOATS), None):
        yield from (edits.retyped(model, own, other) for other in _FLOATS if other != own)
    opsets = [each for each in opsets_of_revisions(operator_of(model)) if each <= (highest_opset or each)]
    yield from (edits.restamped(model, opset) for opset in {*opsets[:1], *opsets[-1:]})
    yield edits.without_constants(model)


# For a runtime that cannot afford those pairs: only the probes whose outcome may change a failure.


_MOST_REFUTING = 3  # For one failure.
_FLOAT_NAMES = dict(zip(_FLOATS, ("float32", "float16", "float64", "bfloat16"), strict=True))


def deciding_probes(
    tried: Iterable[tuple[ModelProto, Observation]], target: Target, examined: set[str]
) -> list[ModelProto]:
    """Returns new, valid probes for each failure that is not yet in `examined`, and adds it there.

    They are working probes, changed so that it predicts their failure. If it rests on few probes or on an
    opset, they are also one of its own in other types and opsets.
    """
    highest_opset = target.opset_range and target.opset_range[1]
    known = set()
    refuting: dict[str, dict[str, ModelProto]] = defaultdict(dict)  # One of each seed.
    confirming: dict[str, list[ModelProto]] = {}
    for model, observation in tried:
        known.add(model.SerializeToString())
        use = observation.last
        if use is None or use.operator not in target.failures or use.operator not in target.ops:
            continue
        if not use.is_standard:  # ONNX has no schema to tell which other forms are valid.
            continue
        if not observation.outcome.is_failure:
            for name, changed in _predicted_to_fail(model, use, target):
                refuting[name].setdefault(model.graph.name, changed)
        elif (refusal := known_failure(use, target)) and refusal.failure:
            name = _name_of(use, refusal.failure)
            if name not in confirming and (refusal.failure.opsets or _rests_on_few(refusal.failure)):
                confirming[name] = list(_changes(model, highest_opset))

    def usable(models: Iterable[ModelProto]) -> list[ModelProto]:
        found = []
        for each in models:
            each.ir_version = min(each.ir_version, target.max_ir_version or each.ir_version)
            if each.SerializeToString() not in known and is_valid(each):
                found.append(each)
        return found

    chosen = []
    for name in sorted({*refuting, *confirming} - examined):
        examined.add(name)
        chosen += spread(usable(refuting[name].values()), _MOST_REFUTING) + usable(confirming.get(name, ()))
    return list({model.SerializeToString(): model for model in chosen}.values())


def _predicted_to_fail(
    model: ModelProto, use: OperatorUse, target: Target
) -> Iterator[tuple[str, ModelProto]]:
    """Yields the probe in each other float type and opset in which it matches a failure, with that one's name."""
    own = next((code for code in _FLOATS if _FLOAT_NAMES[code] in use.types.values()), TensorProto.FLOAT)
    for other in _FLOATS:
        refusal = known_failure(use.retyped(_FLOAT_NAMES[own], _FLOAT_NAMES[other]), target)
        if refusal and refusal.failure:
            yield f"{_name_of(use, refusal.failure)} {other}", edits.retyped(model, own, other)
    for opset in opsets_of_revisions(operator_of(model)):
        refusal = known_failure(replace(use, opset=opset), target)
        if refusal and refusal.failure and within(opset, target.opset_range):
            yield _name_of(use, refusal.failure), edits.restamped(model, opset)


def _name_of(use: OperatorUse, failure: Entry) -> str:
    facts = msgspec.json.encode(replace(failure, certain_for=None), order="deterministic")
    return f"{use.operator} {facts.decode()}"
