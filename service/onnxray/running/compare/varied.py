"""Compare two models, or one model on two runtimes, on the variations of their inputs.

Pooled with many usual inputs, a fault that shows at one size would fade. So each variation is judged alone. One
small trial is noisy, so it replaces an output's figures only if it is clearly further off than the usual inputs.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Protocol

import msgspec

from onnxray.report import Report
from onnxray.report.findings import Finding
from onnxray.report.runs import NOTICEABLE_ERROR, Comparison, Decisions, OutputComparison, Task, WorstInputs
from onnxray.running.checks.failures import read_failure
from onnxray.running.compare.changed_samples import ChangedRow
from onnxray.running.compare.decisions import DecisionCounter
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.findings import MORE_MEMORY, bounded, run_finding
from onnxray.running.float16 import computes_in_float16
from onnxray.running.inputs.variations import Variation, Variations
from onnxray.running.items import arrays_in, count_non_finite, is_float
from onnxray.running.node_names import node_place
from onnxray.running.runtimes.base import Feed, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError, RemoteSession
from onnxray.running.session.staging import StagedModel

_ERROR_FACTOR, _LARGEST_ERROR_FACTOR = 3, 2
_NEGLIGIBLE = 1e-6
_TOO_MANY_FOR_TIES = 16
_BY_CHANCE = 0.001


class Base(Protocol):
    name: str
    staged: StagedModel

    def try_run(self, head_feed: Feed) -> Feed | None: ...


class VariedComparison:
    """`load` gives a new session of the head, which is needed if the runtime crashes."""

    def __init__(
        self, head: StagedModel, base: Base, variations: Variations, load: Callable[[], RemoteSession]
    ) -> None:
        self._head = head
        self._base = base
        self._variations = variations
        self._load = load
        self.failure: Finding | None = None  # On the first variation that only the base runs.
        self.limit: RuntimeFailure | None = None  # That kept the head from a variation which the base runs.
        self.worst: Variation | None = None  # Of those that stand out and that both run.
        self.changed_rows: list[ChangedRow] = []  # Of the variation whose decisions replace the samples'.

    def add_to(self, usual: Comparison, session: RemoteSession) -> Comparison:
        """Returns the comparison with the figures of each variation that stands out. Raises OutOfTimeError."""
        outputs = {output.name: output for output in usual.outputs}
        random = {output.name for output in usual.outputs if output.random}
        is_lossy = any(_badness(output) > NOTICEABLE_ERROR for output in usual.outputs) and (
            is_coarse(self._head.report)
            or is_coarse(self._base.staged.report)
            or not self._head.process.is_reference
        )
        worst_inputs, worst = usual.worst_inputs, max(map(_badness, usual.outputs), default=0)
        given, decisions = session, usual.decisions
        try:
            for variation, base_outputs in self._run_by_base(random):
                session = session if session.is_open else self._load()
                varied, head_outputs = self._compare(session, variation, base_outputs, random)
                has_run, has_stood_out = head_outputs is not None, False
                for output in varied:
                    own_usual = next(each for each in usual.outputs if each.name == output.name)
                    if has_run and not self._stands_out(output, own_usual, base_outputs, is_lossy):
                        continue
                    has_stood_out = True
                    if output.detail:
                        detail = bounded(f"{output.detail}, on {variation.in_words}")
                        output = msgspec.structs.replace(output, detail=detail)
                    if _badness(output) > _badness(outputs[output.name]):
                        is_dead = output.dead or outputs[output.name].dead
                        outputs[output.name] = msgspec.structs.replace(output, dead=is_dead)
                    if _badness(output) > worst:
                        worst = _badness(output)
                        worst_inputs = WorstInputs(None, variation.trial.sizes.shapes, variation.in_words)
                        self.worst = variation if has_run else None
                if has_stood_out and decisions:
                    counted, rows = self._count(decisions.task, variation, head_outputs or {}, base_outputs)
                    if counted is None and outputs[decisions.output].mismatch:
                        decisions = None  # The output's own mismatch says why.
                    elif (
                        counted
                        and _keeps_fewer(counted, usual)
                        and (counted.share or 0) < (decisions.share or 0)
                    ):
                        decisions, self.changed_rows = counted, rows
        finally:
            if session is not given:
                session.close()
        held = [output for output in outputs.values() if not output.random]
        has_figures = not any(output.mismatch for output in held)
        cosines = [output.cosine for output in held if has_figures and output.cosine is not None]
        errors = [
            output.relative_error for output in held if has_figures and output.relative_error is not None
        ]
        return msgspec.structs.replace(
            usual,
            cosine=min(cosines, default=None),
            relative_error=max(errors, default=None),
            outputs=list(outputs.values()),
            worst_inputs=worst_inputs,
            decisions=decisions,
        )

    def findings_of_limits(self) -> list[Finding]:
        if self.limit is None or self.limit.cause != "memory":
            return []
        return [run_finding("cut_short", f"Not all sizes were compared. {self.limit.message}", MORE_MEMORY)]

    def _run_by_base(self, random: Collection[str]) -> Iterator[tuple[Variation, Feed]]:
        for alternatives in self._variations.against(self._base.staged.report):
            for variation in alternatives:
                self._head.process.check_time()
                if (outputs := self._base.try_run(variation.trial.feed)) is not None:
                    yield variation, {name: item for name, item in outputs.items() if name not in random}
                    break

    def _compare(
        self, session: RemoteSession, variation: Variation, base_outputs: Feed, random: Collection[str]
    ) -> tuple[list[OutputComparison], Feed | None]:
        """Returns each output's figures, and the head's outputs if it ran."""
        trial = variation.trial
        comparer = OutputComparer(self._head.model, self._variations.padding)
        try:
            head_outputs = session.run(trial.feed)
        except OutOfTimeError:
            raise
        except RuntimeFailure as failure:
            if failure.cause != "model":
                self.limit = failure
                return [], None
            self.failure = self.failure or self._failure_finding(variation, failure)
            for name in base_outputs:
                comparer.fail(name, "missing", "no answer, since the model fails")
            return comparer.result().outputs, None
        comparer.add(trial, head_outputs, base_outputs)
        return comparer.result(random).outputs, head_outputs

    def _count(
        self, task: Task, variation: Variation, head: Feed, base: Feed
    ) -> tuple[Decisions | None, list[ChangedRow]]:
        counter = DecisionCounter(replace(self._head.model, task=task))
        trial = replace(variation.trial, name=variation.in_words, labels=None)
        counter.add(trial, head, base, self._variations.padding.padded_positions(trial.feed, base))
        if decisions := counter.result():
            decisions.changed_samples, decisions.variation = [], variation.in_words
        return decisions, counter.changed_rows

    def _stands_out(
        self, varied: OutputComparison, usual: OutputComparison, base_outputs: Feed, is_lossy: bool
    ) -> bool:
        base = base_outputs[varied.name]
        if varied.mismatch == "non_finite":
            return not count_non_finite(base)
        if varied.mismatch:
            # In a lower precision, a threshold may let one more detection through.
            return not (is_lossy and has_data_dependent_shapes(self._head.report))
        arrays = arrays_in(base)
        if varied.relative_error is None or not all(map(is_float, arrays)):
            # A near tie flips an index, which proves nothing unless the two otherwise agree exactly.
            if not is_lossy and usual.agreement == 1:
                return varied.agreement != 1
            is_telling = sum(array.size for array in arrays) >= _TOO_MANY_FOR_TIES
            return is_telling and (varied.agreement or 0) < (usual.agreement or 0) / 2
        # The second test spares an output that happens to be nearly zero.
        return varied.relative_error > max(
            _ERROR_FACTOR * (usual.relative_error or 0), NOTICEABLE_ERROR
        ) and (varied.max_error or 0) > max(_LARGEST_ERROR_FACTOR * (usual.max_error or 0), _NEGLIGIBLE)

    def _failure_finding(self, variation: Variation, failure: RuntimeFailure) -> Finding:
        fault = read_failure(self._head, failure)
        return run_finding(
            "fails_to_run",
            f"On {variation.in_words}, the model fails{fault.in_words()} {self._base.name} runs on the same inputs.",
            "Look for a size that was frozen in the export. If the model is not meant for these sizes, "
            "declare the ones that it takes with `onnxray fix --dim`.",
            [node_place(fault.node)] if fault.node else [],
            "error",
        )


def is_coarse(report: Report) -> bool:
    """Returns whether the model is quantized or computes in float16."""
    return report.structure.quantization.scheme is not None or computes_in_float16(report)


def has_data_dependent_shapes(report: Report) -> bool:
    return any(gap.reason == "data_dependent" for gap in report.structure.shapes.gaps)


def _keeps_fewer(varied: Decisions, usual: Comparison) -> bool:
    """Whether a variation loses more of its few decisions than the samples' rate of loss explains."""
    if varied.share is None or usual.decisions is None:
        return False
    lost = usual.decisions.total - usual.decisions.kept
    if not lost and max(map(_badness, usual.outputs)) <= NOTICEABLE_ERROR:
        return varied.share < 1
    rate, seen = (lost + 1) / (usual.decisions.total + 2), 1 - varied.share
    # Chernoff's bound on the binomial's tail.
    divergence = sum(a * math.log(a / b) for a, b in ((seen, rate), (1 - seen, 1 - rate)) if a)
    return seen > rate and math.exp(-varied.total * divergence) < _BY_CHANCE


def _badness(output: OutputComparison) -> float:
    if output.random:
        return 0
    if output.mismatch:
        return math.inf
    return 1 - (output.agreement or 0) if output.relative_error is None else output.relative_error
