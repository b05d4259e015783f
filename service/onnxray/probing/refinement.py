"""Further probes, which try to refute a learnt failure or change two things at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from onnx import ModelProto, TensorProto

from onnxray.probing import edits
from onnxray.probing.probes import OTHER_FLOATS, is_valid, operator_of, opsets_of_revisions, spread
from onnxray.probing.runtime import CachedLoader, Observation, UndecidedError, observe
from onnxray.targets.judging.rules import known_failure
from onnxray.targets.spec import Entry, Target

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
    uncertain = {
        operator for operator, entries in target.failures.items() if any(map(_is_uncertain, entries))
    }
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


def _is_uncertain(failure: Entry) -> bool:
    tests = [rule for rule in failure.rules if rule.must_be != "present"]
    conditions = len(tests) + len(failure.unless) + len(failure.types or ()) + bool(failure.opsets)
    rests_on_few = failure.certain_for is not None and bool(failure.certain_for.types)
    return conditions > 1 or rests_on_few


def _changes(model: ModelProto, highest_opset: int | None) -> Iterator[ModelProto]:
    graph = model.graph
    types = [port.type.tensor_type.elem_type for port in graph.input]
    types += [tensor.data_type for tensor in graph.initializer]
    if own := next((each for each in types if each in _FLOATS), None):
        yield from (edits.retyped(model, own, other) for other in _FLOATS if other != own)
    opsets = [each for each in opsets_of_revisions(operator_of(model)) if each <= (highest_opset or each)]
    yield from (edits.restamped(model, opset) for opset in {*opsets[:1], *opsets[-1:]})
    yield edits.without_constants(model)
