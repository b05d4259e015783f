"""Convert everything, then keep the nodes that add the most error in float until the goal holds."""

from collections.abc import Collection
from typing import Protocol

import onnx_ir as ir

from onnxray.fixing.cleanup.folding import fold_constants
from onnxray.fixing.cleanup.steps import tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import is_standard, name_of, stored_tensor, subgraphs
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.precision.float16 import Float16
from onnxray.fixing.precision.int8 import (
    PRODUCT_OPERATORS,
    CalibratedInt8,
    DynamicInt8,
    Ranges,
    WeightOperand,
    measure_ranges,
    weight_of,
)
from onnxray.fixing.targeting.opsets import raise_opset
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.goals import Shortfall, check_is_measured, goal_for
from onnxray.fixing.verify.reference import Original, explain
from onnxray.report import Report
from onnxray.report.compatibility import Effect
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS
from onnxray.running.compare.isolation import isolated_errors
from onnxray.running.inputs.trials import Trial
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target, check_targets
from onnxray.targets.spec import operator_key
from onnxray.text.units import plural

_FIRST_OPSET_WITH_CHANNEL_SCALES, _FIRST_OPSET_WITH_DYNAMIC_QUANTIZATION = 13, 11
_FIRST_OPSET_WITH_NUMBERED_TYPES = 6  # Before it, a Cast names its type as text.
_MOST_HALVINGS = 7
_MOST_BLAMED_TRIALS = 3
_MOST_RETRIES, _HEAVY_SHARE = 4, 0.05  # Of the kept nodes that hold this share of the weights.
_AMPLIFIED = 1e-2  # Some twenty times the error of rounding to float16.


class Conversion(Protocol):
    name: str
    ranges: Ranges  # Set from `values_to_measure` before anything else is asked.

    def values_to_measure(self) -> list[ir.Value]: ...

    def candidates(self) -> list[ir.Node]:
        """Returns the nodes that can be converted, each whatever becomes of the others."""

    def convert(self, names: Collection[str]) -> dict[str, list[str]]:
        """Converts the named nodes, and returns for each the names of the values that show its error."""


def raise_opset_for_precision(draft: Draft, options: FixOptions, has_samples: bool) -> None:
    for node in draft.nodes():  # ONNX Runtime forgives a missing import, and ONNX's converter does not.
        if node.domain:
            draft.model.opset_imports.setdefault(node.domain, 1)
    if options.float16:
        if any(map(is_standard, draft.nodes())):
            raise_opset(draft, _FIRST_OPSET_WITH_NUMBERED_TYPES)
    elif has_samples:
        raise_opset(draft, _FIRST_OPSET_WITH_CHANNEL_SCALES)
    else:
        raise_opset(draft, _FIRST_OPSET_WITH_DYNAMIC_QUANTIZATION)


def lower_precision(
    draft: Draft, options: FixOptions, reference: Original, target: Target | None, has_samples: bool
) -> list[str]:
    """Leaves the draft converted as far as the goal allows, and returns notes. Raises CannotFixError."""
    facts = draft.analyse()
    if options.int8 and _store_transposed_weights(draft, facts):
        facts = draft.analyse()
    conversion = _conversion(draft, facts, options, target, has_samples)
    with draft.scratch() as folder:
        in_float = StagedModel(draft.write(folder / "float.onnx"), folder / "staged", draft.process)
        names = {name_of(value) for value in conversion.values_to_measure()}
        conversion.ranges = measure_ranges(
            in_float, names, reference.calibration or reference.trials_with("sizes", "values")
        )
        _Search(draft, conversion, options, reference, in_float, target).run(facts.report)
    if has_samples:
        return []
    return [
        "Accuracy was measured on generated inputs. Give samples of real ones for figures that hold in use."
    ]


def _conversion(
    draft: Draft, facts: DraftAnalysis, options: FixOptions, target: Target | None, has_samples: bool
) -> Conversion:
    if options.float16:
        return Float16(draft, facts)
    needed = map(operator_key, PRODUCT_OPERATORS)
    dynamic = DynamicInt8(
        draft, has_integer_products=target is None or all(key in target.ops for key in needed)
    )
    return CalibratedInt8(draft, facts, dynamic) if has_samples else dynamic


def _store_transposed_weights(draft: Draft, facts: DraftAnalysis) -> bool:
    """A table that is also read through a Transpose would stay in float beside its int8 copy."""
    transposes = {
        node
        for node in draft.nodes()
        if is_standard(node, "Transpose") and node.inputs[0] and node.inputs[0].is_initializer()
    }
    return bool(transposes and fold_constants(draft, facts, transposes))


class _Search:
    def __init__(
        self,
        draft: Draft,
        conversion: Conversion,
        options: FixOptions,
        reference: Original,
        in_float: StagedModel,
        target: Target | None,
    ) -> None:
        self._draft = draft
        self._conversion = conversion
        self._reference = reference
        self._in_float = in_float
        self._target = target
        self._goal = goal_for(options, draft.original.report, approximates=True)
        self._options = options
        nodes = conversion.candidates()
        unreached = unreached_values(in_float, reference.trials_with("sizes")) if nodes else set()
        self._unreached = [name_of(node) for node in nodes if name_of(node.outputs[0]) in unreached]
        text = "Kept {} in float32, as no input that was tried reaches them."
        draft.changes.add("kept_in_float", text, "node", self._unreached)
        self._candidates = [name_of(node) for node in nodes if name_of(node.outputs[0]) not in unreached]
        self._weight_sizes = {name_of(node): _stored_size(node) for node in nodes}
        self._sources = {name_of(node): list(map(name_of, node.predecessors())) for node in draft.nodes()}
        # Values inside a subgraph cannot be measured, so the outputs of the node that holds it stand for them.
        self._holders_outputs = {
            name_of(inner): list(map(name_of, node.outputs))
            for node in draft.model.graph
            for graph in subgraphs(node)
            for inner in graph.all_nodes()
        }
        self._start = draft.snapshot()

    def run(self, in_float32: Report) -> None:
        """Takes the analysis of the draft as it stands, before any conversion."""
        name = self._conversion.name
        if not self._candidates and self._unreached:
            reason = f"The nodes that could be converted to {name} lie in a branch that no input took."
            raise CannotFixError(self._draft.obstacle(reason, "Give samples that take it.", self._unreached))
        if not self._candidates:
            raise CannotFixError(_nothing_to_convert(self._draft, name))
        self._leave_out_what_the_target_refuses(in_float32)
        errors: dict[str, float] = {}
        if (miss := self._miss([], errors)) is None:
            return
        # Among equals, a small weight costs least to keep.
        ranked = sorted(self._candidates, key=lambda each: (-errors.get(each, 0), self._weight_sizes[each]))
        too_few, enough = 0, len(ranked)
        # Nodes that magnify float16's rounding all stay, since other inputs may fare worse than these.
        amplifying = sum(errors.get(each, 0) > _AMPLIFIED for each in ranked) if name == "float16" else 0
        if 0 < amplifying < enough:
            if (found := self._miss(ranked[:amplifying])) is None:
                too_few = enough = amplifying
            else:
                too_few, miss = amplifying, found
        for _ in range(_MOST_HALVINGS):
            if enough - too_few <= 1:
                break
            count = (too_few + enough) // 2
            if (found := self._miss(ranked[:count])) is None:
                enough = count
            else:
                too_few, miss = count, found
        kept = self._without_the_harmless(ranked[:enough], ranked[too_few] if too_few == enough - 1 else None)
        if len(kept) == len(ranked):
            reason = (
                f"With {too_few:,} of {len(ranked):,} nodes kept in float and the rest in {name}, {miss.how}."
            )
            raise CannotFixError(self._draft.obstacle(reason, miss.advice, ranked))
        self._convert(kept)

    def _without_the_harmless(self, kept: list[str], needed: str | None) -> list[str]:
        """The ranking is a guess, so this tries to convert the kept nodes with the largest weights after all."""
        least = max(_HEAVY_SHARE * sum(self._weight_sizes.values()), LEAST_QUANTIZED_ELEMENTS)
        others = [name for name in reversed(kept) if name != needed]
        for name in sorted(others, key=lambda each: -self._weight_sizes[each])[:_MOST_RETRIES]:
            fewer = [each for each in kept if each != name]
            is_worth_it = self._weight_sizes[name] >= least or len(kept) == len(self._candidates)
            if is_worth_it and fewer and self._miss(fewer) is None:
                kept = fewer
        return kept

    def _leave_out_what_the_target_refuses(self, in_float32: Report) -> None:
        """Keeps in float32 the nodes that float16 would block on the target, or move off its accelerator."""
        if self._target is None or self._conversion.name != "float16":
            return
        self._convert([])
        refusals = _refusals(self._draft.analyse().report, self._target)
        refused = {name for name, _ in refusals - _refusals(in_float32, self._target)}
        self._draft.restore(self._start)
        kept = [name for name in self._candidates if name in refused]
        self._candidates = [name for name in self._candidates if name not in refused]
        if not self._candidates:
            reason = f"{self._target.id} takes none of the nodes in float16."
            raise CannotFixError(
                self._draft.obstacle(reason, "Keep the model in float32 for this target.", kept)
            )
        text = "Kept {} in float32, as the target lacks them in float16."
        self._draft.changes.add("kept_in_float", text, "node", kept)
        self._start = self._draft.snapshot()

    def _convert(self, kept: list[str]) -> dict[str, list[str]]:
        self._draft.restore(self._start)
        watched = self._conversion.convert(set(self._candidates).difference(kept))
        text = "Kept {} in float32, as the outputs would otherwise miss the goal."
        self._draft.changes.add("kept_in_float", text, "node", kept)
        tidy(self._draft)
        return watched

    def _miss(self, kept: list[str], errors: dict[str, float] | None = None) -> Shortfall | None:
        """Converts all but `kept`, and returns how that misses the goal. If it does, `errors` is filled."""
        watched = self._convert(kept)
        with self._draft.scratch() as folder:
            staged = StagedModel(
                self._draft.write(folder / "trial.onnx"), folder / "staged", self._draft.process
            )
            try:
                judgement = self._reference.judge(staged, self._goal)
            except RuntimeFailure as failure:
                found = explain(f"The model could not be run in {self._conversion.name}", staged, failure)
                raise CannotFixError(self._draft.obstacle(found.reason, None, found.nodes)) from None
            if not judgement.misses:
                check_is_measured(self._options, judgement.comparison)
                return None
            if errors is not None:
                trials = [miss.trial for miss in judgement.misses[:_MOST_BLAMED_TRIALS] if miss.trial]
                errors |= self._blame(staged, watched, trials)
        return judgement.misses[0]

    def _blame(
        self, staged: StagedModel, watched: dict[str, list[str]], trials: list[Trial]
    ) -> dict[str, float]:
        """Returns the largest error that each node adds by itself on these trials."""
        measured = [self._isolated_errors(staged, trial) for trial in trials]
        errors = {
            node: max(
                each.get(name, 0) for each in measured for name in self._holders_outputs.get(node, names)
            )
            for node, names in watched.items()
        }
        if self._conversion.name == "float16":
            # A difference that cancels only shows the rounding of its operands, so their makers share the blame.
            for node, sources in reversed(self._sources.items()):
                for source in sources:
                    if self._weight_sizes.get(source, 0) < LEAST_QUANTIZED_ELEMENTS:
                        errors[source] = max(errors.get(source, 0), errors.get(node, 0) / 2)
        return errors

    def _isolated_errors(self, staged: StagedModel, trial: Trial) -> dict[str, float]:
        feed = trial.feed
        try:
            return isolated_errors(staged, feed, self._in_float, feed)
        except OutOfTimeError:
            raise
        except RuntimeFailure:
            return {}


def _nothing_to_convert(draft: Draft, precision: str) -> Obstacle:
    if precision == "float16":
        return Obstacle("The model has no float32 nodes that can be converted to float16.")
    sizes = {name_of(node): _weight_size(weight_of(node, least_elements=1)) for node in draft.nodes()}
    if small := [name for name, size in sizes.items() if 0 < size < LEAST_QUANTIZED_ELEMENTS]:
        reason = (
            f"The model's weights are too small to quantize: the largest has {plural(max(sizes.values()), 'element')}, "
            f"and int8 starts at {LEAST_QUANTIZED_ELEMENTS:,}."
        )
        return draft.obstacle(reason, "Keep the model in float32.", small)
    return Obstacle(
        "The model has no float32 weights of MatMul, Gemm, Conv or Gather that can be converted to int8."
    )


def _refusals(report: Report, target: Target) -> set[tuple[str, Effect]]:
    """Returns the name of each node that the target refuses, and what follows from that."""
    (entry,) = check_targets(report, [target])
    issues = [issue for issue in entry.issues if issue.is_refusal]
    return {(report.node(node_id).name, issue.effect) for issue in issues for node_id in issue.node_ids}


def _stored_size(node: ir.Node) -> int:
    return sum(tensor.size for value in node.inputs if (tensor := stored_tensor(value)) is not None)


def _weight_size(weight: WeightOperand | None) -> int:
    return weight.value.const_value.size if weight and weight.value.const_value else 0
