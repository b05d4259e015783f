"""The inputs that a result is tried on, the original's outputs, and how far a candidate's may lie from those."""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.fixing.draft.graphs import RANDOM_OPERATORS
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.slices import SlicedModel
from onnxray.modelfile.editing import all_nodes
from onnxray.report import Report
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.runs import Comparison
from onnxray.running import Model, RuntimeProcess
from onnxray.running.checks.failures import read_failure
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import as_sentence, bounded
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.sizes import SizeLadder
from onnxray.running.inputs.trials import Attempt, Runnable, Trial, TrialSearch, attempt, sample_trials
from onnxray.running.items import arrays_in, is_finite
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.samples import SamplesError
from onnxray.text.units import format_percent

# The least cosine where the user names none.
_INT8_COSINE, _APPROXIMATE_COSINE = 0.9, 0.999
# What rounding in another order can add to the relative error.
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 1e-2
_NEGLIGIBLE_ERROR = 1e-7  # An output that is all but zero has no meaningful relative error.
_SHORT_FLOATS = ("float16", "bfloat16")
_MISMATCH_ADVICE = "Keep the model's precision and operators, since no cosine allows this difference."
_SHAPE_ADVICE = (
    "If a threshold decides that size, as in NonMaxSuppression, fix an export that ends before it."
)


class Shortfall(NamedTuple):
    how: str
    advice: str = "Allow a lower cosine."


@dataclass(frozen=True)
class Goal:
    min_cosine: float | None
    max_error: float  # Relative.
    is_exact: bool

    def miss(self, comparison: Comparison, float_outputs: set[str]) -> Shortfall | None:
        """Returns how the first output that misses the goal does so, or None if all meet it."""
        for output in sorted(comparison.outputs, key=lambda each: not each.mismatch):
            subject = f'the output "{output.name}"'
            if output.mismatch:
                advice = _SHAPE_ADVICE if output.mismatch == "shape" else _MISMATCH_ADVICE
                return Shortfall(f"{subject} has {output.detail}", advice)
            if output.name not in float_outputs or output.cosine is None:
                # Labels and indices have no direction, so the share that agrees stands for the cosine.
                least = 1 if self.is_exact else self.min_cosine or 1
                if (output.agreement or 0) < least:
                    return Shortfall(f"only {output.agreement:.2%} of {subject} agrees with the original")
            elif (output.max_error or 0) <= _NEGLIGIBLE_ERROR and (output.relative_error or 0) >= 1:
                continue
            elif self.min_cosine is not None and output.cosine < self.min_cosine - 1e-12:
                return Shortfall(
                    f"{subject} has a cosine of {output.cosine:.7g}, and the goal is {self.min_cosine:.7g}"
                )
            elif (output.relative_error or 0) > self.max_error:
                return Shortfall(
                    f"{subject} has a relative error of {format_percent(output.relative_error or 0)}"
                )
        return None


def goal_for(options: FixOptions, report: Report, approximates: bool) -> Goal:
    if approximates:
        cosine = options.min_cosine or (_INT8_COSINE if options.int8 else _APPROXIMATE_COSINE)
        # A cosine is blind to scale. This allows twice the error that the angle alone would explain.
        return Goal(cosine, max(2 * (2 * (1 - cosine)) ** 0.5, _ROUNDING), is_exact=False)
    types = {dtype for use in report.operator_uses.uses for dtype in use.types.values()}
    is_coarse = bool(types.intersection(_SHORT_FLOATS)) or report.structure.quantization.scheme is not None
    return Goal(options.min_cosine, _ROUNDING_IN_16_BITS if is_coarse else _ROUNDING, is_exact=True)


def float_outputs(report: Report) -> set[str]:
    ports = zip(report.summary.outputs, report.graphs[0].outputs, strict=False)
    dtypes = {port.name: port.dtype or value.dtype or "" for port, value in ports}
    return {name for name, dtype in dtypes.items() if "float" in dtype or "complex" in dtype}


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


class Original:
    """Runs the original once, and keeps its outputs."""

    def __init__(self, model: Model, folder: Path, process: RuntimeProcess) -> None:
        self.staged = StagedModel(model, folder, process)
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self._outputs: list[Feed] = []
        self._size_checks: list[Attempt] = []  # Inputs that a candidate must run on, with any numbers.
        self._is_large = model.report.summary.weight_bytes > _LARGE_MODEL_BYTES
        self._is_random = bool(Dataflow(model.report).random_nodes)

    def record(self, samples: list[Trial], options: FixOptions) -> None:
        """Raises RuntimeFailure if the original does not load, and CannotFixError if it does not run."""
        with self._open(self.staged) as session:
            attempts = [attempt(session, trial) for trial in samples]
            failed = [each.failure for each in attempts if each.failure]
            generated = [] if failed else self._generated(session, options, is_optional=bool(samples))
        if samples and (options.float16 or options.int8):
            # A lower precision is tuned to the range of the samples, which generated inputs may leave.
            known = [trial.sizes.shapes for trial in samples]
            others = [each for each in generated if each.outputs and each.trial.sizes.shapes not in known]
            self._size_checks = [] if self._is_random else others[-1:]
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
        if self._is_random:  # A candidate starts with fresh generators, so the original must too.
            with self._open(self.staged) as session:
                self._outputs = [session.run(trial.feed) for trial in self.trials]
            self.notes.append("The model is random by design. Both were compared with the same seeds.")
        if not any(map(is_finite, self._outputs)):
            self.notes.append("The original gives NaN or infinity. Only the other elements were compared.")
        self._check_empty_outputs(options)

    def compare(self, candidate: StagedModel) -> Comparison:
        """Raises RuntimeFailure if the candidate does not load or run."""
        comparer = OutputComparer(self.staged.model)
        with self._open(candidate) as session:
            for trial, expected in zip(self.trials, self._outputs, strict=True):
                outputs = session.run(trial.feed)
                for name, item in expected.items():
                    if name not in outputs:
                        comparer.fail(name, "missing", "the result has no such output")
                    elif getattr(item, "dtype", None) != getattr(outputs[name], "dtype", None):
                        comparer.fail(name, "type", "another type than the original's")
                comparer.add(trial, outputs, expected)
            for check in self._size_checks:
                outputs = session.run(check.trial.feed)
                for name, item in (check.outputs or {}).items():
                    if getattr(item, "ndim", None) != getattr(outputs.get(name), "ndim", None):
                        comparer.fail(name, "shape", "another rank than the original's")
        return comparer.result()

    def compare_unoptimised(self, candidate: StagedModel) -> Comparison | None:
        """Compares the two graphs as they are written. Returns None if `compare` did so, or if one cannot run."""
        if self._is_large:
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
        if self._is_large:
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
                sessions.append(self._load(model))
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
        return self._is_large and bool(model.model.data) and not self._is_random

    def _open(self, model: StagedModel) -> AbstractContextManager[Runnable]:
        return nullcontext(SlicedModel(model)) if self._is_sliced(model) else self._load(model)

    def _load(self, model: StagedModel, optimise: bool = True) -> RemoteSession:
        options = LoadOptions(optimise=optimise and not self._is_large)
        if not self._is_random:
            return model.load(options)
        proto = model.editable()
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
