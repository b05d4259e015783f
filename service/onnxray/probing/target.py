"""Probes a runtime and returns what was learnt as a target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import msgspec
from msgspec.structs import replace
from onnx import IR_VERSION, ModelProto, defs, parser

from onnxray.probing import edits
from onnxray.probing.delegates import (
    delegate_seeds,
    is_fair,
    qdq_probes,
    with_delegate_limits,
)
from onnxray.probing.drawing import drawn_probes
from onnxray.probing.forms import FORMS
from onnxray.probing.learning import Evidence, does_nothing, failures_of
from onnxray.probing.neighbours import placements
from onnxray.probing.probes import OLDEST_OPSET, operator_of, probes_of
from onnxray.probing.runtime import SUBJECT, CachedLoader, Observation, UndecidedError, first_failure, observe
from onnxray.probing.seeds import Seed
from onnxray.report.compatibility import BROADCASTING, OperatorUse, Pattern
from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.judging.kernels import by_own_kernel, general_refusal
from onnxray.targets.judging.rules import Miss, best_entry, known_failure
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
_WITH_SHAPE = """<ir_version: 8, opset_import: ["": 15]>
g (float[2,3,4] x) => (float[2,12] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] rest = {{12}}> {{
{}  sizes = Concat <axis = 0> (first, rest)  y = Reshape(x, sizes) }}"""
_SHAPE_AND_SLICE, _SLICED_SHAPE = (
    "all = Shape(x)  first = Slice(all, zero, one)",
    "first = Shape <end = 1> (x)",
)
_WITH_FOLDED_SUM = """<ir_version: 8, opset_import: ["": 13]>
g (float[2,3] x) => (float[2,3] y) <float[2,1] column = {{1, 2}}, float[{}] row = {{1, 2, 3}}> {{
s = Add(column, row)  y = Add(x, s) }}"""
_WITH_PATTERN = """<ir_version: 8, opset_import: ["": 13]>
g (float[{}] x) => (float[{}] {}) <{}> {{ {} }}"""
# The shapes of the input, of the first node's result and of the last one's; the weights; the first node; the rest.
_PATTERNS: dict[Pattern, tuple[str, ...]] = {
    "channel_shuffle": (
        *("1,4,2,2", "1,2,2,2,2", "1,4,2,2", "int64[5] a = {1, 2, 2, 2, 2}, int64[4] b = {1, 4, 2, 2}"),
        *("h = Reshape(x, a)", "t = Transpose <perm = [0, 2, 1, 3, 4]> (h)  y = Reshape(t, b)"),
    ),
    "torch_recurrence": (
        *("3,1,1", "3,1,1,1", "3,1,1", "float[1,4,1] w = {1, 2, 3, 4}, int64[1] a = {1}"),
        *("h = LSTM <hidden_size = 1> (x, w, w)", "y = Squeeze(h, a)"),
    ),
}
# Of drawn probes. An operator gets the next while its rules mispredict the last.
_BATCHES = (180, 240, 480, 960, 1920)
_MISPREDICTED_SHARE = 0.01
_LARGE_BATCH = 480
# Nearly every real model has these, so they get a large batch: a form of theirs that no probe had is a false alarm.
_COMMONEST = """Add AveragePool Concat Conv Div Expand Gather Gemm MatMul MaxPool Mul Pad ReduceMean Reshape Resize
    Slice Softmax Split Squeeze Sub Transpose Unsqueeze""".split()
_FEWEST_REFUSALS = 3  # Of models with a type, before the type itself is blamed.


class ProbeError(Exception):
    """The runtime cannot be probed. The text says why."""


Tried = list[tuple[ModelProto, Observation]]


def probe_target(
    base: Target,
    seeds: Iterable[Seed],
    loader: CachedLoader,
    on_progress: Callable[[int, int], None],
    *,
    blames_types: bool = True,
) -> Target:
    """Returns `base` with the facts that real loads and runs showed.

    `on_progress` gets the probes done and their total, in each round.
    With `blames_types`, a type that never loads is refused for every operator. That needs seeds of them all.
    """
    seeds = list(seeds)
    if base.fallback is None:
        base = judge = _with_model_limits(base, loader)
        models = _models(judge, seeds)
    else:  # A delegate takes part of a graph, so only a lone node gives a plain answer.
        judge, base = builtin_targets()[base.fallback], with_delegate_limits(base, loader)
        models = _models(judge, (seed for seed in seeds if operator_of(seed.model)))
        models += _delegate_forms(models, loader)
    tried, undecided = _try_each(_suited(models, base), loader, on_progress)
    if all(each.refusal is not None for _, each in tried):
        raise ProbeError(f"It took none of {len(models):,} models. {undecided}".strip())
    if blames_types:
        base = _with_refused_types(base, [each for _, each in tried])
    graphs = [(model, each) for model, each in tried if not (base.fallback or operator_of(model))]
    nodes = [(model, each) for model, each in tried if base.fallback or operator_of(model)]
    nodes += _drawn(base, judge, seeds, nodes, loader, on_progress)
    if base.qdq_units:
        nodes += _try_each(qdq_probes(nodes), loader, on_progress)[0]
    blaming = [each for _, each in nodes]
    observations = blaming + [each for _, each in graphs]
    target = _learnt(base, observations, blaming)
    # Where the rules do not explain why a larger graph fails, the node to blame is looked for.
    unexplained = [
        model for model, each in graphs if each.outcome.is_failure and not _is_explained(each, target)
    ]
    for model in unexplained:
        with suppress(UndecidedError):
            beginnings = first_failure(model, loader)
            observations += beginnings
            blaming.append(beginnings[-1])
    return _learnt(base, observations, blaming) if unexplained else target


def _drawn(
    base: Target,
    judge: Target,
    seeds: Sequence[Seed],
    tried: Tried,
    loader: CachedLoader,
    on_progress: Callable[[int, int], None],
) -> Tried:
    """Draws probes of each operator that may work, until the rules learnt so far predict the new ones."""
    by_operator, seen = defaultdict(list), defaultdict(list)
    for seed in seeds:
        if operator_of(seed.model).startswith("::"):  # ONNX has no schema to tell others' valid forms.
            by_operator[seed.model.graph.node[0].op_type].append(seed)
    for _, each in tried:
        if each.last and each.last.is_standard:
            seen[each.last.op_type].append(each)
    sources = {
        op_type: drawn_probes(group, _highest_comparable_opset(judge))
        for op_type, group in by_operator.items()
        if op_type in FORMS or any(each.is_taken for each in seen[op_type])
    }
    drawn: Tried = []
    for size in _BATCHES:
        total, done = size * len(sources), 0
        for op_type, source in list(sources.items()):
            pairs = list(islice(source, size))
            loader.add_seeds(seed for seed, _ in pairs)
            models = [_within_ir_version(model, judge) for _, model in pairs]
            batch = _try_each(_suited(models, base), loader, partial(_after, done, total, on_progress))[0]
            is_large = size >= _LARGE_BATCH
            may_stop = size in _BATCHES[1:-1] and (is_large or op_type not in _COMMONEST)
            if (is_large and _is_exhausted(seen[op_type], batch)) or (
                may_stop and _is_settled(_learnt(base, seen[op_type], seen[op_type]), batch, size)
            ):
                del sources[op_type]
            drawn += batch
            seen[op_type] += [each for _, each in batch]
            done += size
    return drawn


def _after(earlier: int, total: int, on_progress: Callable[[int, int], None], done: int, _: int) -> None:
    on_progress(earlier + done, total)


def _is_exhausted(earlier: Sequence[Observation], batch: Tried) -> bool:
    """Whether most of a batch looks to the rules like probes that they have had, so that more would teach nothing."""
    known = {msgspec.msgpack.encode(each.last) for each in earlier}
    return sum(msgspec.msgpack.encode(each.last) in known for _, each in batch) > len(batch) / 2


def _is_settled(so_far: Target, batch: Tried, size: int) -> bool:
    """Whether the rules from before a batch of that size predict it."""
    return sum(_surprises(each, so_far) for _, each in batch) <= _MISPREDICTED_SHARE * size


def _surprises(observation: Observation, target: Target) -> bool:
    refusal = known_failure(observation.last, target) if observation.last else None
    if _is_to_blame(observation, target):
        return refusal is None or refusal.miss is Miss.UNDECIDED
    return observation.outcome.answer == "right" and refusal is not None


def _suited(models: Iterable[ModelProto], target: Target) -> list[ModelProto]:
    if target.fallback is None:
        return list(models)
    fair = filter(is_fair, models)
    return [each for model in fair for each in placements(model, target)]


def _try_each(
    models: Sequence[ModelProto], loader: CachedLoader, on_progress: Callable[[int, int], None]
) -> tuple[Tried, str]:
    """Returns the models that the runtime decided on, with what was seen, and why the last of the others failed."""
    tried, undecided = [], ""
    for done, model in enumerate(models, 1):
        try:
            tried.append((model, observe(model, loader)))
        except UndecidedError as error:
            undecided = str(error)
        on_progress(done, len(models))
    return tried, undecided


def _delegate_forms(probes: Sequence[ModelProto], loader: CachedLoader) -> list[ModelProto]:
    """Returns the models of the delegates' own seeds, for the operators that these probes have."""
    op_types = {model.graph.node[0].op_type for model in probes}
    seeds = [
        seed
        for seed in delegate_seeds()
        if any(node.name == SUBJECT and node.op_type in op_types for node in seed.model.graph.node)
    ]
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

    def takes_only_whole(data: str, between: str, result: str, weights: str, first: str, rest: str) -> bool:
        whole = _WITH_PATTERN.format(data, result, "y", weights, f"{first}  {rest}")
        start = _WITH_PATTERN.format(data, between, "h", weights, first)
        return refusal_of(whole) is None and refusal_of(start) is not None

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
        patterns=frozenset(pattern for pattern, parts in _PATTERNS.items() if takes_only_whole(*parts)),
        slices_shapes=refusal_of(_WITH_SHAPE.format(_SLICED_SHAPE)) is None
        or refusal_of(_WITH_SHAPE.format(_SHAPE_AND_SLICE)) is not None,
        folds_vectors=refusal_of(_WITH_FOLDED_SUM.format("3")) is None
        or refusal_of(_WITH_FOLDED_SUM.format("1,3")) is not None,
        refused_constant_attributes=frozenset(
            name
            for name, (value, tensor, reader, result) in _CONSTANT_FORMS.items()
            if refusal_of(_WITH_CONSTANT.format(result, f"{name} = {value}", reader)) is not None
            and refusal_of(_WITH_CONSTANT.format(result, f"value = {tensor}", reader)) is None
        ),
    )


def _highest_comparable_opset(target: Target) -> int:
    """No answer can be judged in an opset that ONNX Runtime cannot load."""
    ceilings = (each.opset_range and each.opset_range[1] for each in (target, ort_cpu_targets()[-1]))
    return min(filter(None, ceilings), default=defs.onnx_opset_version())


def _within_ir_version(model: ModelProto, target: Target) -> ModelProto:
    model.ir_version = min(model.ir_version, target.max_ir_version or model.ir_version)
    return model


def _models(base: Target, seeds: Iterable[Seed]) -> list[ModelProto]:
    """Returns the distinct probes that the runtime's ceilings let through."""
    low = base.opset_range and base.opset_range[0]
    models = {}
    for model in probes_of(seeds, _highest_comparable_opset(base)):
        is_folded_away = base.folds_constants and not model.graph.input
        if (edits.opset_of(model) or low or 0) >= (low or 0) and not is_folded_away:
            models[_within_ir_version(model, base).SerializeToString()] = model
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
    if target.fallback:  # A delegate never sees a node that vanishes.
        observations = [
            each._replace(uses=[use for use in each.uses if use.vanishes == "never"]) for each in observations
        ]
    blaming = [each for each in blaming if _is_to_blame(each, target)]
    # If none of an operator's probes works, those that seem taken were more likely refused by ONNX Runtime itself.
    working = {use.operator for each in observations if each.refusal is None for use in each.uses}
    taken = (use for each in observations if each.is_taken for use in each.uses)
    loaded = _by_operator(use for use in taken if use.operator in working)
    refused = _by_operator(each.last for each in blaming if not each.is_taken)
    # With its first input stored, the partition may have none: QNN ignores a Reshape's second, for one.
    fatal = _by_operator(
        each.last for each in blaming if each.is_taken and each.refusal and _reads_data(each)
    )
    wrong = _by_operator(each.last for each in blaming if each.outcome.answer == "wrong")
    sound = [each for each in observations if not each.outcome.is_failure]
    right = _by_operator(use for each in sound if each.outcome.answer == "right" for use in each.uses)
    unjudged = _by_operator(use for each in sound if each.outcome.answer != "right" for use in each.uses)
    failures: dict[str, tuple[Entry, ...]] = {}
    for key in sorted({*refused, *fatal, *wrong}):
        answers = wrong[key], right[key], unjudged[key]
        if target.fallback is None:
            entries = failures_of(Evidence(refused[key], *answers))
        else:  # What it refuses falls back, and what it takes and then fails on does not.
            entries = failures_of(Evidence(refused[key], unjudged=loaded[key]))
            later = failures_of(Evidence(fatal[key], *answers)) if key in working else []
            entries += [each if each.wrong_answer else replace(each, fatal=True) for each in later]
        if entries:
            failures[key] = tuple(entries)
    listed = {key for key, uses in loaded.items() if uses}
    # A listed operator that never loaded is struck off, unless too few refusals speak against it.
    struck = {operator for operator, entries in failures.items() if entries == (Entry(),)}
    kept = {operator: entries for operator, entries in base.ops.items() if operator not in struck}
    ops = kept | dict.fromkeys(listed - struck, (Entry(),))
    if target.fallback:  # A limit from the provider's source stays until a probe refutes it.
        for operator in kept.keys() & listed:
            if all(isinstance(best_entry(use, kept[operator], target), Entry) for use in loaded[operator]):
                ops[operator] = kept[operator]
    return replace(target, ops=dict(sorted(ops.items())), failures=dict(sorted(failures.items())))


def _is_to_blame(observation: Observation, target: Target) -> bool:
    """Whether the probe failed, and for no other reason than its last node."""
    last = observation.last
    if last is None or not observation.outcome.is_failure:
        return False
    if not observation.is_taken and _breaks_a_general_limit(observation, target):
        return False
    if target.fallback:  # It may fail on a partition just for its having no input.
        return bool(observation.input_types) and not _is_too_old(observation)
    is_folded = last.folds != "never" and last.op_type not in ("Shape", "Size")
    return not target.folds_constants or not (is_folded or _leaves_no_layer(observation))


def _leaves_no_layer(observation: Observation) -> bool:
    """A converter fails on a model that does nothing, for a cause that no real model has."""
    last = observation.last
    return (
        last is not None and does_nothing(last) and (last.op_type == "Identity" or len(observation.uses) == 1)
    )


def _unfolded_uses(observation: Observation) -> list[OperatorUse]:
    return [use for use in observation.uses if use.folds == "never" or use is observation.last]


def _is_too_old(observation: Observation) -> bool:
    """No rule tells opset 1 from 7 within one revision, so the node would get the blame for the opset."""
    return any(use.is_standard and (use.opset or 0) < OLDEST_OPSET for use in observation.uses)


def _reads_data(observation: Observation) -> bool:
    last = observation.last
    data = [] if last is None else last.inputs if last.op_type in BROADCASTING else last.inputs[:1]
    return any(operand and operand.constant == "never" for operand in data)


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


def _by_operator(uses: Iterable[OperatorUse | None]) -> defaultdict[str, list[OperatorUse]]:
    grouped = defaultdict(list)
    for use in {msgspec.msgpack.encode(use): use for use in uses if use}.values():
        grouped[use.operator].append(use)
    return grouped
