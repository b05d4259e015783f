"""The inputs that a result is tried on, the original's outputs, and how far a candidate's lie from those."""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.fixing.draft.graphs import RANDOM_OPERATORS
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.goals import Goal, Shortfall, float_outputs
from onnxray.fixing.verify.probes import (
    Probe,
    ProbeKind,
    has_branches,
    hold_out,
    outputs_with_ties,
    probes_for,
)
from onnxray.fixing.verify.slices import SlicedModel
from onnxray.modelfile.editing import all_nodes
from onnxray.report import Report
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.runs import Comparison, OutputComparison
from onnxray.running import Model, RuntimeProcess
from onnxray.running.checks.failures import read_failure
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.varied import has_data_dependent_shapes
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import as_sentence, bounded
from onnxray.running.float16 import computes_in_float16, round_float16
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.sizes import SizeLadder
from onnxray.running.inputs.trials import Attempt, Runnable, Trial, TrialSearch, attempt, sample_trials
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import arrays_in, is_finite, is_float
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.samples import SamplesError

# Choose the inputs on which a result is compared with the original.


_MOST_VARIED_ALONE = 4


def fitting_samples(path: Path, report: Report, sizes: Binding) -> tuple[list[Trial], list[str]]:
    """Returns the cases that have the sizes which are being fixed, and notes. Raises SamplesError."""
    trials, notes = sample_trials(path, report.summary, {})
    fitting = [trial for trial in trials if _has_sizes(trial, sizes)]
    if not fitting:
        raise SamplesError("No case of the samples has the sizes that are being fixed.")
    if len(fitting) < len(trials):
        notes.append(f"Only {len(fitting):,} of the {len(trials):,} cases have the sizes that were fixed.")
    return fitting, notes


def generated_attempts(model: StagedModel, session: Runnable, options: FixOptions) -> list[Attempt]:
    """Runs generated inputs: the usual ones, others of the same size, and another size if any is free."""
    flow = Dataflow(model.report)
    generator = InputGenerator(flow, {})
    search = TrialSearch(model, generator, SizeLadder(flow, generator.roles, options.dims, options.shapes))
    attempts = list(search.attempts(session))
    free = bind_inputs(model.report.summary.inputs, options.dims, options.shapes).assumed

    def attempt_at(first: Trial, dims: dict[str, int]) -> bool:
        sizes = next(iter(SizeLadder(flow, generator.roles, dims | options.dims, options.shapes)))
        feed = generator.feed(sizes, "usual", any(first.flags.values()))
        tried = attempt(session, replace(first, feed=feed, sizes=sizes))
        if tried.failure is None:
            attempts.append(tried)
        return tried.failure is None

    for first in [each.trial for each in attempts if each.failure is None]:
        # Outputs that are NaN on the usual inputs, as a logarithm's are, would agree whatever was changed.
        positive = search.in_style(first, "positive")
        if _differ(positive.feed, first.feed):
            attempts.append(attempt(session, positive))
        usual = {name: first.sizes.dims[name] for name in free}
        if _can_change_rank(model.report) and any(size > 1 for size in usual.values()):
            attempt_at(first, dict.fromkeys(usual, 1))
        for dims in _other_sizes(usual):
            if attempt_at(first, dims):
                break
    return attempts


def _can_change_rank(report: Report) -> bool:
    """Returns whether a size of 1 may give a value another rank than the one that rewrites rely on."""
    return any(
        use.op_type == "If"
        or (use.op_type == "Squeeze" and not any(use.inputs[1:]) and "axes" not in use.attributes)
        for use in report.operator_uses.uses
    )


def _other_sizes(dims: dict[str, int]) -> Iterator[dict[str, int]]:
    """Yields sizes to try, first those that change every dimension."""
    larger = {name: 2 if size == 1 else size + 32 for name, size in dims.items()}
    if len(dims) > 1:
        yield larger
        yield {name: larger[name] if size > 1 else size for name, size in dims.items()}
    for name in list(dims)[:_MOST_VARIED_ALONE]:
        yield dims | {name: larger[name]}
    if any(size > 1 for size in dims.values()):
        yield {name: max(size // 2, 1) for name, size in dims.items()}


def _has_sizes(trial: Trial, sizes: Binding) -> bool:
    for name, shape in trial.sizes.shapes.items():
        fixed = sizes.shapes.get(name) or ()
        if any(wanted not in (None, size) for wanted, size in zip(fixed, shape, strict=False)):
            return False
    return True


def _differ(first: Feed, second: Feed) -> bool:
    return any(
        isinstance(item, np.ndarray) and not np.array_equal(item, second[name])
        for name, item in first.items()
    )


# The original's outputs, and how far a candidate's lie from them.


# Above this, models run one at a time and unoptimised, so that the runtime maps weights and copies none.
# Those with a data file also run in slices.
_LARGE_MODEL_BYTES = 1 << 30
_TIMING_SECONDS, _FEWEST_TURNS, _MOST_TURNS = 1.0, 3, 25
_NOISE_FACTOR = 3  # One small trial is noisy, so a probe counts only if it is this much further off.
_NEGLIGIBLE_SHARE = 1e-3  # Of an output's usual size. The answer to a tiny input may round to 0.
_MOST_KEPT_ANSWERS = 64


class AnswerPair(NamedTuple):
    trial: Trial
    new: Feed
    old: Feed


@dataclass
class Judgement:
    comparison: Comparison  # On the usual inputs.
    misses: list[Shortfall] = field(default_factory=list)
    probed: list[str] = field(default_factory=list)  # The probes that the candidate ran on.
    answers: list[AnswerPair] = field(default_factory=list)  # To the first samples, if decisions have a goal.


class Original:
    """Runs the original once, and keeps its outputs."""

    def __init__(self, model: Model, folder: Path, process: RuntimeProcess, optimise: bool = True) -> None:
        self.staged = StagedModel(model, folder, process)
        self.trials: list[Trial] = []
        self.calibration: list[Trial] = []  # The samples that int8 is calibrated on.
        self.notes: list[str] = []
        self._outputs: list[Feed] = []
        self._probes: list[tuple[Probe, Feed]] = []  # Each with the original's outputs.
        self._size_checks: list[Attempt] = []  # Inputs that a candidate must run on, with any numbers.
        self._padding: Padding | None = None
        self._optimise = optimise
        self._last_judged: tuple[Model, Goal, Judgement] | None = None
        self._flow = Dataflow(model.report)
        self.is_large = model.report.summary.weight_bytes > _LARGE_MODEL_BYTES
        self.is_random = bool(self._flow.random_nodes)
        self._tied = outputs_with_ties(self._flow)

    def trials_with(self, *kinds: ProbeKind) -> list[Trial]:
        """Returns the usual trials, and those of the probes of these kinds."""
        return [*self.trials, *(probe.trial for probe, _ in self._probes if probe.kind in kinds)]

    def record(self, samples: list[Trial], options: FixOptions) -> None:
        """Raises RuntimeFailure if the original does not load, and CannotFixError if it does not run."""
        is_lowered = options.float16 or options.int8
        fixed = bind_inputs(
            self.staged.report.summary.inputs, options.dims, options.shapes
        ).without_assumptions()
        with self.open(self.staged) as session:
            if samples and options.int8_mode == "static":
                samples = self._hold_out(session, samples, fixed)
            attempts = [attempt(session, trial) for trial in samples]
            failed = [each.failure for each in attempts if each.failure]
            generated = [] if failed else self._generated(session, options, is_optional=bool(samples))
            if samples and is_lowered:
                # A lower precision is tuned to the range of the samples, which generated inputs may leave.
                known = [trial.sizes.shapes for trial in samples]
                others = [each for each in generated if each.outputs and each.trial.sizes.shapes not in known]
                self._size_checks = [] if self.is_random else others[-1:]
                self._probes = self._other_flags(samples, generated)
            else:
                attempts += generated
            ran = [each for each in attempts if each.outputs is not None]
            if failed or not ran:
                failure = failed[0] if failed else attempts[0].failure
                assert failure is not None
                inputs = "the samples" if samples else "generated inputs"
                advice = None if samples else "Give samples of real inputs."
                what = f"The original does not run on {inputs}, so no result can be verified"
                raise CannotFixError(explain(what, self.staged, failure, advice))
            self.trials = [each.trial for each in ran]
            self._outputs = [each.outputs or {} for each in ran]
            variations = self._variations([each for each in self.trials if each.is_sample] or self.trials)
            self._padding = variations.padding if is_lowered else None
            if not self.is_large:
                self._record_probes(session, variations, fixed, is_lowered)
        if self.is_random:  # A candidate starts with fresh generators, so the original must too.
            with self.open(self.staged) as session:
                self._outputs = [session.run(trial.feed) for trial in self.trials]
                again = [(probe, attempt(session, probe.trial).outputs) for probe, _ in self._probes]
                self._probes = [
                    (probe, outputs) for probe, outputs in again if outputs and is_finite(outputs)
                ]
            self.notes.append("The model is random by design. Both were compared with the same seeds.")
        if not any(map(is_finite, self._outputs)):
            self.notes.append("The original gives NaN or infinity. Only the other elements were compared.")
        self._check_empty_outputs(options)

    def judge(self, candidate: StagedModel, goal: Goal, *, as_deployed: bool = False) -> Judgement:
        """Runs a candidate in real float16 or, `as_deployed`, as ONNX Runtime's CPU runs it.

        Raises RuntimeFailure if it does not load, or does not run on the usual inputs.
        """
        if not as_deployed and self._last_judged:  # A search ends by judging the file that is then verified.
            model, last_goal, judgement = self._last_judged
            if model is candidate.model and last_goal == goal:
                return judgement
        with self.open(candidate, rounded=not as_deployed) as session:
            judgement = self.judge_session(session, goal, with_probes=not as_deployed)
        if not as_deployed:
            self._last_judged = candidate.model, goal, judgement
        return judgement

    def judge_session(
        self, session: Runnable, goal: Goal, *, with_probes: bool = True, to_first_miss: bool = False
    ) -> Judgement:
        comparer = self.comparer()
        answers: list[AnswerPair] = []
        for trial, expected in zip(self.trials, self._outputs, strict=True):
            outputs = session.run(trial.feed)
            for name, item in expected.items():
                if name not in outputs:
                    comparer.fail(name, "missing", "the result has no such output")
                elif getattr(item, "dtype", None) != getattr(outputs[name], "dtype", None):
                    comparer.fail(name, "type", "another type than the original's")
            comparer.add(trial, outputs, expected)
            if goal.min_kept and trial.is_sample and len(answers) < _MOST_KEPT_ANSWERS:
                answers.append(AnswerPair(trial, outputs, expected))
        for check in self._size_checks:
            outputs = session.run(check.trial.feed)
            for name, item in (check.outputs or {}).items():
                if getattr(item, "ndim", None) != getattr(outputs.get(name), "ndim", None):
                    comparer.fail(name, "shape", "another rank than the original's")
        judgement = Judgement(comparer.result(), answers=answers)
        if miss := goal.miss(judgement.comparison):
            judgement.misses.append(miss._replace(trial=comparer.worst_trial or self.trials[0]))
        for probe, expected in self._probes if with_probes else ():
            if session.is_open and not (to_first_miss and judgement.misses):
                self._judge_probe(judgement, goal, probe, attempt(session, probe.trial), expected)
        return judgement

    def comparer(self) -> OutputComparer:
        return OutputComparer(self.staged.model, self._padding)

    def compare_unoptimised(self, candidate: StagedModel) -> Comparison | None:
        """Compares the two graphs as they are written. Returns None if `judge` did so, or if one cannot run."""
        if self.is_large or computes_in_float16(candidate.report):
            return None
        comparer = OutputComparer(self.staged.model)
        try:
            with self._load(self.staged, optimise=False) as old, self._load(candidate, optimise=False) as new:
                for trial in self.trials:
                    comparer.add(trial, new.run(trial.feed), old.run(trial.feed))
        except RuntimeFailure:
            return None
        return comparer.result()

    def latencies(self, candidate: StagedModel) -> tuple[float, float]:
        """Returns the median milliseconds of the original and the candidate, which take turns if both fit."""
        models = (self.staged, candidate)
        if self.is_large:
            before, after = (self._time_alone(model) for model in models)
        else:
            before, after = self._median_times(list(models))
        return before, after

    def input_shapes(self) -> list[dict[str, list[int]]]:
        distinct = []
        for trial in [*self.trials, *(check.trial for check in self._size_checks)]:
            shapes = {
                name: list(item.shape) for name, item in trial.feed.items() if isinstance(item, np.ndarray)
            }
            if shapes not in distinct:
                distinct.append(shapes)
        return distinct

    def _variations(self, trials: list[Trial]) -> Variations:
        return Variations(self._flow, trials, (), self.staged.report.summary.macs)

    def _hold_out(self, session: Runnable, samples: list[Trial], fixed: Binding) -> list[Trial]:
        """Sets samples aside for calibration, and returns those to judge on."""
        batches = [name for name in self._variations(samples).batch_dims if name not in fixed.dims]
        self.calibration, held = hold_out(self.staged.report, samples, batches)
        new = self.calibration if held[0] in samples else [*self.calibration, *held]
        if held is samples or any(attempt(session, trial).failure for trial in new):
            self.calibration = samples
            self.notes.append(
                "Accuracy was measured on the samples that it was calibrated on, as none could be set aside. "
                "Other inputs may fare worse."
            )
            return samples
        self.notes.append("It was calibrated on half of the samples, and measured on the other half.")
        return held

    def _other_flags(self, samples: list[Trial], generated: list[Attempt]) -> list[tuple[Probe, Feed]]:
        """Returns generated inputs whose flags take a branch that no sample takes."""
        for each in generated if has_branches(self.staged.report) else ():
            flags = each.trial.flags.items()
            is_new = not any(all(np.all(one.feed[name] == on) for name, on in flags) for one in samples)
            if is_new and each.outputs and is_finite(each.outputs):
                return [(Probe("other flags", "sizes", each.trial), each.outputs)]
        return []

    def _record_probes(
        self, session: Runnable, variations: Variations, fixed: Binding, is_lowered: bool
    ) -> None:
        """Keeps the probes to which the original gives finite answers."""
        for alternatives in probes_for(self._flow, variations, self.trials[0], fixed.dims):
            for probe in alternatives:
                if not session.is_open:
                    return
                if (is_lowered and probe.kind == "huge") or not _has_sizes(probe.trial, fixed):
                    continue
                if (outputs := attempt(session, probe.trial).outputs) is not None:
                    if is_finite(outputs):
                        self._probes.append((probe, outputs))
                    break

    def _judge_probe(
        self, judgement: Judgement, goal: Goal, probe: Probe, tried: Attempt, expected: Feed
    ) -> None:
        if probe.kind == "huge" and not goal.allows_only_rounding:
            return
        if tried.failure:
            fails = as_sentence(bounded(tried.failure.message))
            if tried.failure.cause == "model":
                how = f"on {probe.what}, it fails: {fails.rstrip('.')}"
                judgement.misses.append(
                    Shortfall(how, "Fix the sizes that the model is meant for.", probe.trial, is_failure=True)
                )
            return
        judgement.probed.append(probe.what)
        comparer = OutputComparer(self.staged.model, self._padding if probe.kind != "empty" else None)
        comparer.add(probe.trial, tried.outputs or {}, expected)
        usual = {output.name: output for output in judgement.comparison.outputs}
        for output in comparer.result().outputs:
            miss = goal.for_probes().output_miss(output)
            if miss and self._is_telling(goal, probe, output, usual[output.name]):
                judgement.misses.append(Shortfall(f"on {probe.what}, {miss.how}", miss.advice, probe.trial))
                return

    def _is_telling(
        self, goal: Goal, probe: Probe, output: OutputComparison, usual: OutputComparison
    ) -> bool:
        """Returns whether an output's miss on a probe shows a fault, and not a tie, noise or a known limit."""
        is_strict = goal.allows_only_rounding and probe.kind == "sizes"
        is_tied = output.name in self._tied and not is_strict
        if output.mismatch:
            is_by_threshold = is_tied or (has_data_dependent_shapes(self.staged.report) and not is_strict)
            return not (output.mismatch == "shape" and is_by_threshold)
        if probe.kind != "sizes" and (is_tied or self.calibration):
            return False  # Calibrated int8 holds only within the range of the samples.
        if output.name not in goal.float_outputs or output.relative_error is None:
            return is_strict
        if is_tied and not has_branches(self.staged.report):  # In a branch, it may be the only evidence.
            return False
        floats = [each for each in arrays_in(self._outputs[0][output.name]) if is_float(each) and each.size]
        size = max((float(np.abs(each).mean(dtype=np.float64)) for each in floats), default=1)
        stands_out = output.relative_error > _NOISE_FACTOR * (usual.relative_error or 0)
        return stands_out and (output.max_error or 0) > _NEGLIGIBLE_SHARE * min(1, size)

    def _check_empty_outputs(self, options: FixOptions) -> None:
        """A detector finds nothing in noise, and two empty answers agree whatever was changed."""
        filled = {
            name
            for outputs in self._outputs
            for name, item in outputs.items()
            if any(array.size for array in arrays_in(item))
        }
        empty = [name for name in self._outputs[0] if name not in filled]
        if not empty:
            return
        others = f" So are {len(empty) - 1:,} more." if len(empty) > 1 else ""
        reason = bounded(
            f'The output "{empty[0]}" is empty on every input tried, so it shows no error.{others}'
        )
        advice = "Give samples for which the model has an answer."
        telling = float_outputs(self.staged.report) or self._outputs[0].keys()
        if (options.float16 or options.int8) and filled.isdisjoint(telling):
            raise CannotFixError(Obstacle(reason, advice))
        self.notes.append(f"{reason} {advice}")

    def _generated(self, session: Runnable, options: FixOptions, is_optional: bool) -> list[Attempt]:
        try:
            return generated_attempts(self.staged, session, options)
        except RuntimeFailure as failure:
            if is_optional:
                return []
            what = "The original could not be run, so no result can be verified"
            raise CannotFixError(explain(what, self.staged, failure)) from None

    def _time_alone(self, model: StagedModel) -> float:
        if not self._is_sliced(model):
            return self._median_times([model])[0]
        seconds = 0.0
        for session, feed in SlicedModel(model).sessions(dict(self.trials[0].feed)):
            session.prepare(feed)
            seconds += statistics.median(session.cpu_time(1) for _ in range(_FEWEST_TURNS))
        return round(1000 * seconds, 4)

    def _median_times(self, models: list[StagedModel]) -> list[float]:
        sessions: list[RemoteSession] = []
        times: list[list[float]] = [[] for _ in models]
        try:
            for model in models:
                sessions.append(model.load(LoadOptions(optimise=not self.is_large)))
                sessions[-1].prepare(self.trials[0].feed)
                sessions[-1].cpu_time(1)  # The first inference allocates.
            end = time.monotonic() + _TIMING_SECONDS
            for turn in range(_MOST_TURNS):
                if turn >= _FEWEST_TURNS and time.monotonic() > end:
                    break
                for session, own_times in zip(sessions, times, strict=True):
                    own_times.append(session.cpu_time(1))
        finally:
            for session in sessions:
                session.close()
        return [round(1000 * statistics.median(each), 4) for each in times]

    def _is_sliced(self, model: StagedModel) -> bool:
        """Weights within the model's own file would be copied for each slice, and a random node would restart."""
        return self.is_large and bool(model.model.data) and not self.is_random

    def open(self, model: StagedModel, rounded: bool = True) -> AbstractContextManager[Runnable]:
        rounded = rounded and computes_in_float16(model.report)
        if self._is_sliced(model):
            return nullcontext(SlicedModel(model, rounded))
        return self._load(model, self._optimise or model is not self.staged, rounded)

    def _load(self, model: StagedModel, optimise: bool, rounded: bool = False) -> RemoteSession:
        options = LoadOptions(optimise=optimise and not (self.is_large or rounded))
        if not (self.is_random or rounded):
            return model.load(options)
        proto = model.editable()
        if rounded:
            round_float16(proto, model.report)
        for node in all_nodes(proto):
            if node.op_type in RANDOM_OPERATORS and not any(each.name == "seed" for each in node.attribute):
                is_dropout = node.op_type == "Dropout"
                if not is_dropout or len(node.input) > 2:
                    node.attribute.append(helper.make_attribute("seed", 1 if is_dropout else 1.0))
        return model.load_edited(proto, options)


def explain(what: str, model: StagedModel, failure: RuntimeFailure, advice: str | None = None) -> Obstacle:
    """Returns the runtime's failure as an obstacle, with the node that it blames."""
    fault = read_failure(model, failure).as_error()
    obstacle = Obstacle(as_sentence(f"{what}: {fault.message}"), advice)
    if fault.node_id is not None:
        node = model.report.node(fault.node_id)
        obstacle.op_type, obstacle.node_count = node.op_type, 1
        obstacle.nodes, obstacle.node_ids = [node_label(node)], [node.id]
    return obstacle
