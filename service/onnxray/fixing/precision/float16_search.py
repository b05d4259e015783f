"""Convert everything to float16, then keep the nodes that add the most error in float32 until the goal holds."""

import itertools

import onnx_ir as ir

from onnxray.fixing.cleanup.steps import tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import name_of, stored_tensor, subgraphs
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.precision.float16 import Float16
from onnxray.fixing.precision.ranges import measure_ranges
from onnxray.fixing.precision.trying import (
    KEPT_FOR_THE_GOAL,
    explaining_failures,
    only_reached,
    out_of_reach,
    refusals,
    stage,
)
from onnxray.fixing.progress import report_progress
from onnxray.fixing.verify.goals import Goal, Shortfall
from onnxray.fixing.verify.reference import Original
from onnxray.report.fixes import Obstacle
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS
from onnxray.running.compare.isolation import isolated_errors
from onnxray.running.inputs.trials import Trial
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target
from onnxray.text.units import plural

_MOST_HALVINGS = 7
_MOST_BLAMED_TRIALS = 3
_MOST_RETRIES, _HEAVY_SHARE = 4, 0.05  # Of the kept nodes that hold this share of the weights.
_AMPLIFIED = 1e-2  # Some twenty times the error of rounding to float16.


class Float16Search:
    def __init__(
        self,
        draft: Draft,
        facts: DraftAnalysis,
        target: Target | None,
        goal: Goal,
        reference: Original,
        in_float: StagedModel,
    ) -> None:
        self._draft = draft
        self._conversion = Float16(draft, facts)
        self._reference = reference
        self._in_float = in_float
        self._target = target
        self._goal = goal
        self._rounds = itertools.count(1)
        names = {name_of(value) for value in self._conversion.values_to_measure()}
        self._conversion.ranges = measure_ranges(in_float, names, reference.trials_with("sizes", "values"))
        nodes = self._conversion.candidates()
        if not nodes:
            raise CannotFixError(Obstacle("The model has no float32 nodes that can be converted to float16."))
        self._candidates = list(map(name_of, only_reached(draft, nodes, in_float, reference, "float16")))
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

    def run(self) -> None:
        """Leaves the draft converted as far as the goal allows. Raises CannotFixError."""
        self._leave_out_what_the_target_refuses()
        errors: dict[str, float] = {}
        if (miss := self._miss([], errors)) is None:
            return
        # Among equals, a small weight costs least to keep.
        ranked = sorted(self._candidates, key=lambda each: (-errors.get(each, 0), self._weight_sizes[each]))
        too_few, enough = 0, len(ranked)
        # Nodes that magnify float16's rounding all stay, since other inputs may fare worse than these.
        amplifying = sum(errors.get(each, 0) > _AMPLIFIED for each in ranked)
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
            raise out_of_reach(self._draft, ranked, too_few, "float16", miss)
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

    def _leave_out_what_the_target_refuses(self) -> None:
        """Keeps in float32 the nodes that float16 would block on the target, or move off its accelerator."""
        if self._target is None:
            return
        self._convert([])
        before, after = (
            {(node.name, effect) for node, effect in refusals(report, self._target)}
            for report in (self._in_float.report, self._draft.analyse().report)
        )
        refused = {name for name, _ in after - before}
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
        self._draft.changes.add("kept_in_float", KEPT_FOR_THE_GOAL, "node", kept)
        tidy(self._draft)
        return watched

    def _miss(self, kept: list[str], errors: dict[str, float] | None = None) -> Shortfall | None:
        """Converts all but `kept`, and returns how that misses the goal. If it does, `errors` is filled."""
        share = f"{len(kept):,} of {plural(len(self._candidates), 'node')}"
        report_progress(f"Trying float16 with {share} in float32, round {next(self._rounds)}")
        watched = self._convert(kept)
        with self._draft.scratch() as folder:
            staged = stage(self._draft, folder)
            with explaining_failures(self._draft, staged, "float16"), self._reference.open(staged) as session:
                judgement = self._reference.judge_session(session, self._goal, to_first_miss=errors is None)
            if not judgement.misses:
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


def _stored_size(node: ir.Node) -> int:
    return sum(tensor.size for value in node.inputs if (tensor := stored_tensor(value)) is not None)
