"""Probes a runtime and returns what was learnt as a target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from onnx import IR_VERSION, ModelProto, defs, parser

from onnxray.probing import edits
from onnxray.probing.delegates import (
    away_from_the_edge,
    delegate_seeds,
    is_fair,
    qdq_probes,
    thinned,
    with_delegate_limits,
)
from onnxray.probing.learning import does_nothing, failures_of, with_certainty
from onnxray.probing.probes import OLDEST_OPSET, operator_of, probes_of
from onnxray.probing.refinement import deciding_probes, pairwise_probes, retry_refusals
from onnxray.probing.runtime import CachedLoader, Observation, UndecidedError, first_failure, observe
from onnxray.probing.seeds import Seed
from onnxray.probing.thrift import Thrift, likeliest_first
from onnxray.report.compatibility import OperatorUse
from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.judging.kernels import by_own_kernel, general_refusal
from onnxray.targets.judging.rules import best_entry
from onnxray.targets.spec import Entry, Target

_SIMPLEST = "g (float[1,4,2,2] x) => (float[1,4,2,2] y) { y = Add(x, x) }"
_WITH_FUNCTION = """<ir_version: 8, opset_import: ["": {opset}, "local": 1]>
g (float[1,4,2,2] x) => (float[1,4,2,2] y) {{ y = local.Twice(x) }}
<domain: "local", opset_import: ["": {opset}]> Twice (a) => (b) {{ b = Add(a, a) }}"""
_WITH_CONSTANT = """<ir_version: 7, opset_import: ["": 13]>
g (float[1,4,2,2] x) => ({} y) {{ c = Constant <{}> ()  y = {}(x, c) }}"""
# Each attribute of Constant with its value, the same as a tensor, and an operator that reads it with its result.
_CONSTANT_FORMS = {
    "value_float": ("2.0", "float {2}", "Mul", "float[1,4,2,2]"),
    "value_floats": ("[2.0, 3.0]", "float[2] {2, 3}", "Mul", "float[1,4,2,2]"),
    "value_int": ("0", "int64 {0}", "Gather", "float[4,2,2]"),
    "value_ints": ("[1, 16]", "int64[2] {1, 16}", "Reshape", "float[1,16]"),
}
_DECIDING_ROUNDS = 2
_FEWEST_REFUSALS = 3  # Of models with a type, before the type itself is blamed.


class ProbeError(Exception):
    """The runtime cannot be probed. The text says why."""


def probe_target(
    base: Target,
    seeds: Iterable[Seed],
    loader: CachedLoader,
    on_progress: Callable[[int, int], None],
    *,
    blames_types: bool = True,
    per_operator: int | None = None,
) -> Target:
    """Returns `base` with the facts that real loads and runs showed.

    `on_progress` gets the probes done and their total, in each round.
    With `blames_types`, a type that never loads is refused for every operator. That needs seeds of them all.
    With `per_operator`, an operator gets about so many probes, and fewer if it never loads.
    """
    if base.fallback is None:
        base = _with_model_limits(base, loader)
        models = _models(_comparable(base) if per_operator else base, seeds)
    else:  # A delegate takes part of a graph, so only a lone node gives a plain answer.
        base = with_delegate_limits(base, loader)
        cpu = builtin_targets()[base.fallback or ""]
        models = list(filter(is_fair, _models(cpu, (seed for seed in seeds if operator_of(seed.model)))))
        models = thinned(models, per_operator) if per_operator else models
        models += _delegate_forms(models, loader)
        if not base.edge_quantizers:
            models = list(map(away_from_the_edge, models))
    # A delegate refuses quickly, and takes some operators only in a few of their types.
    thrift = Thrift(per_operator) if per_operator and not base.fallback else None
    tried, undecided = _try_each(models, loader, on_progress, thrift)
    observations = [observation for _, observation in tried]
    if all(each.refusal is not None for each in observations):
        raise ProbeError(f"It took none of {len(models):,} models. {undecided}".strip())
    if blames_types:
        base = _with_refused_types(base, observations)
    nodes = [(model, observation) for model, observation in tried if base.fallback or operator_of(model)]
    blaming = [observation for _, observation in nodes]
    failed_graphs = [
        (model, each)
        for model, each in tried
        if each.outcome.is_failure and not (base.fallback or operator_of(model))
    ]
    if base.qdq_units:
        groups = [observation for _, observation in _try_each(qdq_probes(tried), loader, on_progress)[0]]
        observations += groups
        blaming += groups

    target = _learnt(base, observations, blaming)
    examined: set[str] = set()
    for _ in range(_DECIDING_ROUNDS if per_operator else 1):
        if per_operator:
            further = deciding_probes(nodes, _comparable(target), examined)
        else:
            further = pairwise_probes(nodes, target)
        crossed = _try_each(further, loader, on_progress)[0]
        if more := [observation for _, observation in crossed]:
            nodes += crossed
            observations += more
            blaming += more
            target = _learnt(base, observations, blaming)
    failed_nodes = [(model, each) for model, each in nodes if each.outcome.is_failure]
    if retried := retry_refusals(failed_nodes, target, loader):
        observations += retried
        blaming += retried
        target = _learnt(base, observations, blaming)
    # Where the rules do not explain why a larger graph fails, the node to blame is looked for.
    unexplained = [model for model, observation in failed_graphs if not _is_explained(observation, target)]
    for model in unexplained:
        with suppress(UndecidedError):
            beginnings = first_failure(model, loader)
            observations += beginnings
            blaming.append(beginnings[-1])
    return _learnt(base, observations, blaming) if unexplained else target


def _try_each(
    models: Sequence[ModelProto],
    loader: CachedLoader,
    on_progress: Callable[[int, int], None],
    thrift: Thrift | None = None,
) -> tuple[list[tuple[ModelProto, Observation]], str]:
    """Returns the models that the runtime decided on, with what was seen, and why the last of the others failed."""
    tried, undecided = [], ""
    for done, model in enumerate(models if thrift is None else likeliest_first(models), 1):
        try:
            if thrift is None or not thrift.skips(model):
                observation = observe(model, loader)
                tried.append((model, observation))
                if thrift is not None:
                    thrift.note(model, loads=observation.is_taken, works=not observation.outcome.is_failure)
        except UndecidedError as error:
            undecided = str(error)
        on_progress(done, len(models))
    return tried, undecided


def _delegate_forms(probes: Sequence[ModelProto], loader: CachedLoader) -> list[ModelProto]:
    """Returns the models of the delegates' own seeds, for the operators that these probes have."""
    op_types = {model.graph.node[0].op_type for model in probes}
    seeds = [seed for seed in delegate_seeds() if seed.model.graph.node[0].op_type in op_types]
    loader.add_seeds(seeds)
    return [seed.model for seed in seeds]


def _with_model_limits(base: Target, loader: CachedLoader) -> Target:
    """Returns the target with its limits on the model as a whole: opsets, IR version and local functions."""

    def refusal_of(model: str) -> str | None:
        try:
            return loader.outcome(parser.parse_model(model)).refusal
        except UndecidedError as error:
            raise ProbeError(str(error)) from None

    def refusal(ir_version: int, opset: int) -> str | None:
        return refusal_of(f'<ir_version: {ir_version}, opset_import: ["": {opset}]>{_SIMPLEST}')

    newest = defs.onnx_opset_version()
    opsets = [opset for opset in range(OLDEST_OPSET, newest + 2) if refusal(7, opset) is None]
    if not opsets:
        raise ProbeError(f"It loads not even a model of one Add node: {refusal(7, 13)}")
    low, high = opsets[0] if opsets[0] > OLDEST_OPSET else None, opsets[-1] if opsets[-1] <= newest else None
    highest_ir = max(each for each in range(7, IR_VERSION + 2) if refusal(each, opsets[0]) is None)
    return replace(
        base,
        opset_range=(low, high) if low or high else None,
        max_ir_version=highest_ir if highest_ir <= IR_VERSION else None,
        local_functions=refusal_of(_WITH_FUNCTION.format(opset=min(opsets[-1], 17))) is None,
        refused_constant_attributes=frozenset(
            name
            for name, (value, tensor, reader, result) in _CONSTANT_FORMS.items()
            if refusal_of(_WITH_CONSTANT.format(result, f"{name} = {value}", reader)) is not None
            and refusal_of(_WITH_CONSTANT.format(result, f"value = {tensor}", reader)) is None
        ),
    )


def _comparable(target: Target) -> Target:
    """Returns the target without the opsets that ONNX Runtime cannot load, in which no answer can be judged."""
    low, high = target.opset_range or (None, None)
    _, highest = ort_cpu_targets()[-1].opset_range or (None, None)
    return replace(target, opset_range=(low, min(filter(None, (high, highest)), default=None)))


def _models(base: Target, seeds: Iterable[Seed]) -> list[ModelProto]:
    """Returns the distinct probes that the runtime's ceilings let through."""
    low, high = base.opset_range or (None, None)
    models = {}
    for model in probes_of(seeds, highest_opset=high):
        if base.max_ir_version is not None:
            model.ir_version = min(model.ir_version, base.max_ir_version)
        is_folded_away = base.folds_constants and not model.graph.input
        if (edits.opset_of(model) or low or 0) >= (low or 0) and not is_folded_away:
            models[model.SerializeToString()] = model
    return list(models.values())


def _with_refused_types(base: Target, observations: Sequence[Observation]) -> Target:
    refused_types = _never_loading(observations, _operand_types)
    if base.fallback:  # The model's inputs, outputs and constants are ONNX Runtime's concern.
        return replace(base, refused_types=refused_types)
    return replace(
        base,
        refused_types=refused_types,
        refused_constant_types=_never_loading(observations, _constant_types) - refused_types,
        refused_input_types=_never_loading(observations, lambda each: each.input_types),
        refused_output_types=_never_loading(observations, lambda each: each.output_types),
    )


def _learnt(base: Target, observations: Sequence[Observation], blaming: Sequence[Observation]) -> Target:
    """Returns the target with its operators and failures. In `blaming`, a failure is the last node's fault."""
    target = replace(base, probes=len(observations))
    if target.folds_constants:  # That a node was folded says nothing of the runtime's own layer for it.
        observations = [each._replace(uses=_unfolded_uses(each)) for each in observations]
        blaming = [each for each in blaming if each.last and each.last.folds == "never"]
        blaming = [each for each in blaming if not _leaves_no_layer(each)]
    if target.fallback:
        # A delegate never sees a node that vanishes, and may fail on a partition just for its having no input.
        observations = [
            each._replace(uses=[use for use in each.uses if use.vanishes == "never"]) for each in observations
        ]
        blaming = [each for each in blaming if each.input_types and not _is_too_old(each)]
    # If none of an operator's probes works, those that seem taken were more likely refused by ONNX Runtime itself.
    working = {use.operator for each in observations if each.refusal is None for use in each.uses}
    taken = (use for each in observations if each.is_taken for use in each.uses)
    loaded = _by_operator(use for use in taken if use.operator in working)
    refusals = [each for each in blaming if not each.is_taken and not _breaks_a_general_limit(each, target)]
    refused = _by_operator(each.last for each in refusals if each.last)
    failures: dict[str, tuple[Entry, ...]] = {}
    for operator, uses in sorted(refused.items()):
        if operator not in loaded:
            failures[operator] = (with_certainty(Entry(), [], uses),)
        elif entries := failures_of(loaded[operator], uses):
            failures[operator] = tuple(entries)
    for found in (_fatal_failures(observations, blaming), _wrong_answers(observations, blaming)):
        for operator, entries in found.items():
            failures[operator] = (*failures.get(operator, ()), *entries)
    # A listed operator that never loaded is struck off, unless too few refusals speak against it.
    struck = {operator for operator, entries in failures.items() if entries == (Entry(),)}
    kept = {operator: entries for operator, entries in base.ops.items() if operator not in struck}
    ops = kept | dict.fromkeys(loaded, (Entry(),))
    if target.fallback:  # A limit from the provider's source stays until a probe refutes it.
        for operator in kept.keys() & loaded.keys():
            if all(isinstance(best_entry(use, kept[operator], target), Entry) for use in loaded[operator]):
                ops[operator] = kept[operator]
    return replace(target, ops=dict(sorted(ops.items())), failures=dict(sorted(failures.items())))


def _leaves_no_layer(observation: Observation) -> bool:
    """A converter fails on a model that does nothing, for a cause that no real model has."""
    last = observation.last
    return (
        last is not None and does_nothing(last) and (last.op_type == "Identity" or len(observation.uses) == 1)
    )


def _unfolded_uses(observation: Observation) -> list[OperatorUse]:
    return [use for use in observation.uses if use.folds == "never" or use is observation.last]


def _wrong_answers(
    observations: Sequence[Observation], blaming: Sequence[Observation]
) -> dict[str, list[Entry]]:
    """Returns the failures that tell wrong answers from right ones. An undecided answer speaks for neither."""
    right = _by_operator(use for each in observations if each.outcome.answer == "right" for use in each.uses)
    wrong = _by_operator(each.last for each in blaming if each.outcome.answer == "wrong" and each.last)
    return _told_apart(right, wrong, wrong_answer=True)


def _fatal_failures(
    observations: Sequence[Observation], blaming: Sequence[Observation]
) -> dict[str, list[Entry]]:
    """Returns the failures that tell which of the nodes that a delegate takes then fail to compile or run."""
    working = _by_operator(use for each in observations if each.refusal is None for use in each.uses)
    # With its first input stored, the partition may have none: QNN ignores a Reshape's second, for one.
    fatal = (each for each in blaming if each.is_taken and each.refusal is not None and _reads_data(each))
    failing = _by_operator(each.last for each in fatal if each.last and each.last.operator in working)
    return _told_apart(working, failing, fatal=True)


def _is_too_old(observation: Observation) -> bool:
    """No rule tells opset 1 from 7 within one revision, so the node would get the blame for the opset."""
    return any(use.is_standard and (use.opset or 0) < OLDEST_OPSET for use in observation.uses)


def _reads_data(observation: Observation) -> bool:
    first = observation.last.operand(0) if observation.last else None
    return first is not None and first.constant == "never"


def _told_apart(
    good: dict[str, list[OperatorUse]], bad: dict[str, list[OperatorUse]], **kind: bool
) -> dict[str, list[Entry]]:
    found = {}
    for operator, uses in bad.items():
        entries = (
            failures_of(good[operator], uses) if operator in good else [with_certainty(Entry(), [], uses)]
        )
        if entries:
            found[operator] = [replace(entry, **kind) for entry in entries]
    return found


def _never_loading(
    observations: Sequence[Observation], types_of: Callable[[Observation], Iterable[str | None]]
) -> frozenset[str]:
    loading = {dtype for each in observations if each.is_taken for dtype in types_of(each)}
    tried = Counter(dtype for each in observations for dtype in types_of(each))
    return frozenset(
        dtype
        for dtype, count in tried.items()
        if dtype and count >= _FEWEST_REFUSALS and dtype not in loading
    )


def _operand_types(observation: Observation) -> set[str | None]:
    return {operand.dtype for use in observation.uses for operand in use.inputs if operand}


def _constant_types(observation: Observation) -> set[str | None]:
    operands = (operand for use in observation.uses for operand in use.inputs)
    return {operand.dtype for operand in operands if operand and operand.constant == "always"}


def _has_refused_type(observation: Observation, target: Target) -> bool:
    return bool(
        observation.input_types & target.refused_input_types
        or observation.output_types & target.refused_output_types
        or _operand_types(observation) & target.refused_types
        or _constant_types(observation) & target.refused_constant_types
        or observation.constant_attributes & target.refused_constant_attributes
    )


def _breaks_a_general_limit(observation: Observation, target: Target) -> bool:
    if target.fallback and observation.last and general_refusal(observation.last, target):
        return True
    return _has_refused_type(observation, target)


def _is_explained(observation: Observation, target: Target) -> bool:
    is_ruled_out = any(
        use.operator in target.failures and not isinstance(by_own_kernel(use, target), Entry)
        for use in observation.uses
    )
    return is_ruled_out or _has_refused_type(observation, target)


def _by_operator(uses: Iterable[OperatorUse]) -> dict[str, list[OperatorUse]]:
    grouped = defaultdict(list)
    for use in {msgspec.msgpack.encode(use): use for use in uses}.values():
        grouped[use.operator].append(use)
    return dict(grouped)
