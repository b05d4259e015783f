"""The original as a reference: how far a candidate's outputs lie from its own."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.ahead import Ahead
from onnxray.fixing.verify.goals import Goal, Shortfall
from onnxray.fixing.verify.loading import Loader
from onnxray.fixing.verify.probes import (
    Probe,
    ProbeKind,
    has_branches,
    mean_magnitude,
    outputs_with_ties,
)
from onnxray.fixing.verify.recording import Recording, explain
from onnxray.fixing.verify.timing import latencies
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.runs import Comparison, OutputComparison
from onnxray.running import Model, RuntimeProcess
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.varied import has_data_dependent_shapes
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_MEMORY, as_sentence, bounded
from onnxray.running.float16 import computes_in_float16
from onnxray.running.inputs.trials import Attempt, Runnable, Trial, attempt
from onnxray.running.runtimes.base import Feed, RuntimeFailure
from onnxray.running.session.staging import StagedModel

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
    unanswered: list[Obstacle] = field(
        default_factory=list
    )  # For the probes on which it met the memory limit.
    answers: list[AnswerPair] = field(default_factory=list)  # To the first samples, if decisions have a goal.


class Original:
    """Runs the original once, and judges candidates by its outputs.

    A model of middling size runs in a second process, on a thread of its own, while the caller edits the draft.
    Whatever needs its outputs waits for them, and raises CannotFixError if it did not load or run.
    `mend` writes the same nodes under mended declarations into a folder.
    """

    def __init__(
        self,
        model: Model,
        samples: list[Trial],
        options: FixOptions,
        folder: Path,
        process: RuntimeProcess,
        mend: Callable[[Path], Model],
    ) -> None:
        flow = Dataflow(model.report)
        self.is_random = bool(flow.random_nodes)
        self.is_same_program = False  # As the candidate that was judged last.
        self._tied = outputs_with_ties(flow)
        self._is_calibrated = bool(samples) and options.int8_mode == "static"
        self._last_judged: tuple[Model, Goal, Judgement] | None = None
        staged = StagedModel(model, folder / "original", process)
        may_be_same = not (options.float16 or options.int8 or options.dims or options.shapes)
        self._own, self._candidates = (Loader(staged, self.is_random, may_be_same) for _ in range(2))
        self.is_large = self._own.is_large
        self._process = process
        self._second = process.second(model.report.summary.weight_bytes) if not self.is_large else None
        self.runs_apart = self._second is not None
        record = partial(self._record, model, samples, options, folder, mend)
        self._thread = ThreadPoolExecutor(1, initializer=partial(np.seterr, all="ignore"))
        self._await_recording: Callable[[], Recording] = cache(record)
        self._probes: list[tuple[Probe, Feed]] | None = None
        self._probes_ahead: Ahead[tuple[Probe, Feed]] | None = None
        if self._second:
            self._await_recording = self._thread.submit(record).result
            self._probes_ahead = Ahead(self._run_probes(), self._thread)

    def close(self) -> None:
        if self._second:
            self._second.interrupt()
            self._thread.shutdown()
            self._second.stop()
            self._process.identity = self._process.identity or self._second.identity
        self._own.close()
        self._candidates.close()

    @property
    def staged(self) -> StagedModel:
        return self._recording.staged

    @property
    def trials(self) -> list[Trial]:
        return self._recording.trials

    @property
    def notes(self) -> list[str]:
        return self._recording.notes

    @property
    def empty_outputs(self) -> list[str]:
        """The outputs that are empty on every trial."""
        return self._recording.empty_outputs

    @property
    def no_evidence(self) -> Obstacle | None:
        """Set if no other output would show a loss of accuracy."""
        return self._recording.no_evidence

    @property
    def calibration(self) -> list[Trial]:
        """The samples that int8 is calibrated on."""
        return self._recording.calibration if self._is_calibrated else []

    def trials_with(self, *kinds: ProbeKind) -> list[Trial]:
        """Returns the usual trials, and those of the probes of these kinds."""
        return [*self.trials, *(probe.trial for probe in self.probes(*kinds))]

    def probes(self, *kinds: ProbeKind) -> list[Probe]:
        return [probe for probe, _ in self._await_probes() if probe.kind in kinds]

    def open(self, candidate: StagedModel, rounded: bool = True) -> AbstractContextManager[Runnable]:
        """Returns a session that serves until the next is opened."""
        if not self.runs_apart:
            self._await_probes()  # One of them may crash the process that they share.
        return self._candidates.open(candidate, rounded)

    def judge(self, candidate: StagedModel, goal: Goal, *, as_deployed: bool = False) -> Judgement:
        """Runs a candidate in real float16 or, `as_deployed`, as ONNX Runtime's CPU runs it.

        Raises RuntimeFailure if it does not load, or does not run on the usual inputs.
        """
        if as_deployed:
            with self.open(candidate, rounded=False) as session:
                return self.judge_session(session, goal, with_probes=False)
        if self._last_judged:  # A search ends by judging the file that is then verified.
            model, last_goal, judgement = self._last_judged
            if model is candidate.model and last_goal == goal:
                return judgement
        self.is_same_program = self._has_same_program(candidate)
        with self._candidates.open(candidate) if self.is_same_program else self.open(candidate) as session:
            judgement = self.judge_session(session, goal, with_probes=not self.is_same_program)
        self._last_judged = candidate.model, goal, judgement
        return judgement

    def judge_session(
        self, session: Runnable, goal: Goal, *, with_probes: bool = True, to_first_miss: bool = False
    ) -> Judgement:
        comparer = self.comparer()
        answers: list[AnswerPair] = []
        for trial, expected in zip(self.trials, self._recording.outputs, strict=True):
            outputs = session.run(trial.feed)
            for name, item in expected.items():
                if name not in outputs:
                    comparer.fail(name, "missing", "the result has no such output")
                elif getattr(item, "dtype", None) != getattr(outputs[name], "dtype", None):
                    comparer.fail(name, "type", "another type than the original's")
            comparer.add(trial, outputs, expected)
            if goal.min_kept and trial.is_sample and len(answers) < _MOST_KEPT_ANSWERS:
                answers.append(AnswerPair(trial, outputs, expected))
        for check in self._recording.size_checks:
            outputs = session.run(check.trial.feed)
            for name, item in (check.outputs or {}).items():
                if getattr(item, "ndim", None) != getattr(outputs.get(name), "ndim", None):
                    comparer.fail(name, "shape", "another rank than the original's")
        judgement = Judgement(comparer.result(), answers=answers)
        if miss := goal.miss(judgement.comparison):
            judgement.misses.append(miss._replace(trial=comparer.worst_trial or self.trials[0]))
        for probe, expected in (self._probes_ahead or self._await_probes()) if with_probes else ():
            if probe.kind == "huge" and not goal.allows_only_rounding:
                continue
            # Only a failure closes the session, and the judgement holds that.
            if session.is_open and not (to_first_miss and judgement.misses):
                self._judge_probe(judgement, goal, probe, attempt(session, probe.trial), expected)
        return judgement

    def comparer(self) -> OutputComparer:
        return OutputComparer(self.staged.model, self._recording.padding)

    def compare_unoptimised(self, candidate: StagedModel) -> Comparison | None:
        """Compares the two graphs as they are written. Returns None if `judge` did so, or if one cannot run."""
        if self.is_large or computes_in_float16(candidate.report):
            return None
        comparer = OutputComparer(self.staged.model)
        self._await_probes()
        try:
            with self._own.load(self.staged, False) as old, self._candidates.load(candidate, False) as new:
                for trial in self.trials:
                    comparer.add(trial, new.run(trial.feed), old.run(trial.feed))
        except RuntimeFailure:
            return None
        return comparer.result()

    def latencies(self, candidate: StagedModel) -> list[float]:
        """Returns the median milliseconds of the original and the candidate."""
        self._await_probes()
        return latencies((self._own, self.staged), (self._candidates, candidate), self.trials[0].feed)

    def input_shapes(self) -> list[dict[str, list[int]]]:
        distinct = []
        for trial in [*self.trials, *(check.trial for check in self._recording.size_checks)]:
            shapes = {
                name: list(item.shape) for name, item in trial.feed.items() if isinstance(item, np.ndarray)
            }
            if shapes not in distinct:
                distinct.append(shapes)
        return distinct

    @property
    def _recording(self) -> Recording:
        return self._await_recording()

    def _await_probes(self) -> list[tuple[Probe, Feed]]:
        if self._probes is None:
            self._probes = list(self._probes_ahead or self._run_probes())
        return self._probes

    def _run_probes(self) -> Iterator[tuple[Probe, Feed]]:
        yield from self._recording.probes()

    def _record(
        self,
        model: Model,
        samples: list[Trial],
        options: FixOptions,
        folder: Path,
        mend: Callable[[Path], Model],
    ) -> Recording:
        """If a runtime refuses the original for what it declares, the same nodes under mended declarations serve."""
        process = self._second or self._process
        defers = self._own.keeps and (self.runs_apart or self._own.reads_programs)
        record = partial(Recording, loader=self._own, samples=samples, options=options, defers_probes=defers)
        staged = StagedModel(model, folder / "original", process)
        try:
            return record(staged)
        except RuntimeFailure as failure:
            what = "The original could not be loaded, so no result can be verified"
            refusal = CannotFixError(explain(what, staged, failure))
            if failure.cause != "model":
                raise refusal from None
        with suppress(RuntimeFailure):
            plain = record(staged, optimise=False)
            plain.notes.append(
                "The original loads only without ONNX Runtime's optimisations, and was run so."
            )
            return plain
        try:
            mended = record(StagedModel(mend(folder / "mending"), folder / "mended", process))
        except RuntimeFailure:
            raise refusal from None
        mended.notes.append(
            "The original does not load. The result was compared with its nodes under mended names and declarations."
        )
        return mended

    def _has_same_program(self, candidate: StagedModel) -> bool:
        """Real float16 is not what the runtime's program computes."""
        if not self._candidates.reads_programs or computes_in_float16(candidate.report):
            return False
        with self._candidates.as_deployed(candidate):
            program = self._candidates.program
        return program is not None and program == self._recording.program

    def _judge_probe(
        self, judgement: Judgement, goal: Goal, probe: Probe, tried: Attempt, expected: Feed
    ) -> None:
        if tried.failure:
            fails = as_sentence(bounded(tried.failure.message))
            if tried.failure.cause == "model":
                how = f"on {probe.what}, it fails: {fails.rstrip('.')}"
                judgement.misses.append(
                    Shortfall(how, "Fix the sizes that the model is meant for.", probe.trial, is_failure=True)
                )
            else:
                reason = f"The result could not be verified on {probe.what}, which the original runs. {fails}"
                judgement.unanswered.append(Obstacle(reason, MORE_MEMORY))
            return
        judgement.probed.append(probe.what)
        comparer = OutputComparer(
            self.staged.model, self._recording.padding if probe.kind != "empty" else None
        )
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
        size = mean_magnitude(self._recording.outputs[0][output.name])
        stands_out = output.relative_error > _NOISE_FACTOR * (usual.relative_error or 0)
        return stands_out and (output.max_error or 0) > _NEGLIGIBLE_SHARE * min(1, size)
