"""The steps of a fix, in order."""

import dataclasses
import shlex
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.fixing import DEFAULT_LIMITS
from onnxray.fixing.cleanup.steps import (
    clean,
    declare_outputs,
    fix_inputs,
    freeze_initializers,
    given_sizes,
    inline_functions,
    mend_declarations,
)
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError, EngineFaultError, OptionsError
from onnxray.fixing.output import check_destination, deliver
from onnxray.fixing.precision.scheme import Scheme, choose_scheme
from onnxray.fixing.precision.search import lower_to_float16, lower_to_int8, raise_opset_for_precision
from onnxray.fixing.progress import report_progress
from onnxray.fixing.repair import Repair, expecting_samples, repair, verify_repair
from onnxray.fixing.targeting.step import TargetStep
from onnxray.fixing.verify.checks import check_is_sound, figures_of, time_both, unverified_parts, verify
from onnxray.fixing.verify.drawbacks import drawbacks_of
from onnxray.fixing.verify.goals import goal_for
from onnxray.fixing.verify.inputs import fitting_samples
from onnxray.fixing.verify.reference import Original
from onnxray.report import ModelError
from onnxray.report.fixes import Drawback, Fix, FixOptions, Obstacle, check_options, why_samples_are_needed
from onnxray.report.input_sizes import InputSizes, format_settings
from onnxray.report.runs import Runtime
from onnxray.running import Model, RunLimits, RuntimeProcess
from onnxray.running.findings import as_sentence, bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.job import explain_unexpected
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target, check_targets


@dataclass(frozen=True)
class FixResult:
    fix: Fix
    path: Path | None = None  # None if nothing was written.
    data: dict[str, Path] = field(default_factory=dict)  # Its data file by name, if it has one.


def fix_model(
    model: Model,
    options: FixOptions,
    folder: Path,
    *,
    name: str = "model.onnx",
    target: Target | None = None,
    samples: Path | None = None,
    samples_name: str | None = None,
    limits: RunLimits = DEFAULT_LIMITS,
    process: RuntimeProcess | None = None,
    unconfined: bool = False,
) -> FixResult:
    """Writes a verified model called `name` into `folder`, or writes nothing and says what is in the way.

    `folder` also holds the scratch files meanwhile. Raises
    OptionsError or SamplesError for a request that does not fit the model. Whatever else happens is an answer.
    A caller with many models that it trusts can pass one `process` for them all.
    `unconfined` applies only to the target's engine, and never to ONNX Runtime on the CPU.
    """
    try:
        check_options(options)
    except ValueError as error:
        raise OptionsError(str(error)) from None
    if samples is None and (reason := why_samples_are_needed(options)):
        raise OptionsError(reason)
    check_destination(folder / name, model)
    sizes = given_sizes(model.report, options)
    cases, notes = fitting_samples(samples, model.report, sizes) if samples else ([], [])
    expecting = expecting_samples(samples, model) if samples and options.repair else []
    fix = Fix(
        options=options, target=target.id if target else None, notes=notes, created_at=datetime.now(UTC)
    )
    fix.samples = bounded(samples_name or samples.name) if samples else None
    fix.before = figures_of(model.report, check_targets(model.report, [target])[0] if target else None)
    path, data = None, dict[str, Path]()
    with ExitStack() as stack, np.errstate(all="ignore"):
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".onnxray-", dir=folder)))
        process = process or stack.enter_context(RuntimeProcess(limits=limits, scratch=scratch))
        process.deadline = time.monotonic() + process.limits.seconds
        job = _Job(deepcopy(fix), model, target, scratch.absolute(), process, cases, expecting, unconfined)
        try:
            try:
                result = job.perform(name)
            except EngineFaultError as error:
                job, result = job.at_fixed_sizes(fix, name, error)
            path, data = deliver(result, folder)
        except Exception as error:
            job.fix = replace(
                job.fix, obstacles=_obstacles(error), after=None, target_runtime=None, drawbacks=[]
            )
        fix = job.fix
        fix.changes = job.draft.changes.records() if job.draft else []
    fix.outcome = "fixed" if path else "not_fixed"
    fix.notes = list(dict.fromkeys(fix.notes))
    if target:
        fix.verified_on_target = fix.target_runtime is not None
    fix.runtime = Runtime(process.runtime, process.version) if process.version else None
    fix.ended_at = datetime.now(UTC)
    return FixResult(fix, path, data)


class _Job:
    """`cases` are the samples at the sizes that are being fixed, and `expecting` all that a repair must meet."""

    def __init__(
        self,
        fix: Fix,
        model: Model,
        target: Target | None,
        scratch: Path,
        process: RuntimeProcess,
        cases: list[Trial],
        expecting: list[Trial],
        unconfined: bool,
    ) -> None:
        self._unconfined = unconfined
        self._cases = cases
        self._expecting = expecting
        self.draft: Draft | None = None
        self.fix = fix
        self._ran_on_engine = False
        self._model = self._source = model  # The first becomes the repaired one.
        self._target = target
        self._scratch = scratch
        self._process = process

    def perform(self, name: str) -> Model:
        with ExitStack() as stack:
            return self._perform(name, stack)

    def at_fixed_sizes(self, blank: Fix, name: str, error: EngineFaultError) -> tuple["_Job", Model]:
        """Tries again with every dynamic size fixed, which is the last form that an engine may take.

        Sizes that no sample has are guesses, so then it only advises them. Raises the error unless it succeeds.
        """
        options, inputs = self.fix.options, self._model.report.summary.inputs
        free, used = bind_inputs(inputs, options.dims, options.shapes).assumed, self.draft and self.draft.dims
        dims = {dim: used[dim] for dim in free if used and dim in used}
        if not dims:
            raise error
        report_progress("Trying again at fixed sizes")
        cases = [case for case in self._cases if dims.items() <= case.sizes.dims.items()]
        fix, scratch = (
            replace(blank, options=replace(options, dims=options.dims | dims)),
            self._scratch / "fixed",
        )
        scratch.mkdir()
        job = _Job(
            fix, self._source, self._target, scratch, self._process, cases, self._expecting, self._unconfined
        )
        try:
            result = job.perform(name)
        except (CannotFixError, RuntimeFailure, OptionsError):
            raise error from None
        if not job._ran_on_engine:
            raise error
        if not cases or len(cases) < len(self._cases):
            flags = " ".join(f"--dim {shlex.quote(each)}" for each in format_settings(dims))
            error.obstacles[0].advice = bounded(
                f"Fix the sizes that you use: with {flags} its answers are correct."
            )
            raise error
        fix.notes.append(f"Until its sizes were fixed: {error.obstacles[0].reason}")
        fix.drawbacks.append(
            Drawback("sizes_fixed", bounded(f"it now takes only {InputSizes(dims).describe()}"))
        )
        return job, result

    def _perform(self, name: str, stack: ExitStack) -> Model:
        options, target, cases, expecting = self.fix.options, self._target, self._cases, self._expecting
        check_is_sound(self._model.report)
        repaired = self._repair(expecting) if options.repair else Repair(self._model)
        self._model = dataclasses.replace(repaired.model, task=options.task or repaired.model.task)
        int8 = choose_scheme(options, self._model.report, target, bool(cases)) if options.int8 else None
        self.fix.int8_mode = int8.mode if int8 else None
        report_progress("Running the original")
        chosen = replace(options, int8_mode=self.fix.int8_mode)
        reference = Original(self._model, cases, chosen, self._scratch, self._process, self._write_mended)
        stack.enter_context(closing(reference))
        draft = self.draft = Draft(self._model, self._scratch, self._process)
        repaired.log(draft.changes)
        mend_declarations(draft)
        draft.dims = self._working_dims(reference)
        first_note = len(self.fix.notes)
        try:
            result = self._edit_and_verify(draft, reference, int8, name, stack)
        except Exception:
            self.fix.notes[first_note:first_note] = reference.notes  # If the original failed, that is raised.
            raise
        self.fix.notes[first_note:first_note] = reference.notes
        return result

    def _working_dims(self, reference: Original) -> Mapping[str, int]:
        """Returns sizes at which the model works, without waiting for its run if others are as good."""
        report, options = self._model.report, self.fix.options
        has_faults = any(finding.severity == "error" for finding in report.findings)
        if not reference.runs_apart or has_faults or self._target or options.dims or options.shapes:
            return reference.trials[0].sizes.dims
        return self._cases[0].sizes.dims if self._cases else report.summary.dims

    def _edit_and_verify(
        self, draft: Draft, reference: Original, int8: Scheme | None, name: str, stack: ExitStack
    ) -> Model:
        options, target, cases = self.fix.options, self._target, self._cases
        sizes = given_sizes(self._model.report, options)
        report_progress("Cleaning up")
        freeze_initializers(draft, bool(target or sizes.dims or options.float16 or options.int8))
        if sizes.dims or options.shapes:
            fix_inputs(draft, sizes)
        if sizes.dims or options.float16 or options.int8:
            inline_functions(draft)
        facts = clean(draft)
        if sizes.dims:
            declare_outputs(draft, facts)
        if options.float16 or options.int8:
            raise_opset_for_precision(draft, int8)
        for_target = target and TargetStep(
            self.fix, draft, target, reference, stack, self._scratch, self._unconfined
        )
        if for_target:
            for_target.rewrite()
        goal = goal_for(options, draft.original.report, approximates=True)
        if (options.float16 or int8) and not cases:
            self.fix.notes.append(
                "Accuracy was measured on generated inputs. Give samples of real ones for figures that hold in use."
            )
        if options.float16:
            lower_to_float16(draft, target, goal, reference)
        if int8:
            report_progress(f"Converting to int8, in the mode {int8.mode}")
            result, self.fix.int8_mode = lower_to_int8(draft, int8, goal, reference, self._new_path(name))
            verify(self.fix, draft, result, reference)
        else:
            result = self._write_and_verify(draft, reference, name)
        if for_target:
            if for_target.check_on_engine(result):
                result = self._write_and_verify(draft, reference, name)
            for_target.conclude(result)
            self._ran_on_engine = for_target.ran_on_engine
        time_both(self.fix, draft, result, reference)
        self.fix.drawbacks = [*unverified_parts(draft, result, reference), *drawbacks_of(self.fix)]
        if options.repair:
            self.fix.expected = verify_repair(
                StagedModel(result, self._scratch / "repaired", self._process), cases
            )
        return result

    def _write_and_verify(self, draft: Draft, reference: Original, name: str) -> Model:
        report_progress("Writing the result")
        result = draft.write(self._new_path(name))
        verify(self.fix, draft, result, reference)
        return result

    def _new_path(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch), name)

    def _repair(self, expecting: list[Trial]) -> Repair:
        report_progress("Searching for the wrong attribute")
        original = StagedModel(self._model, self._scratch / "unrepaired", self._process)
        repaired = repair(original, expecting, self._scratch / "repaired.onnx")
        if not repaired.edits:
            self.fix.notes.append("It already gave the expected outputs, so nothing was repaired.")
        return repaired

    def _write_mended(self, folder: Path) -> Model:
        folder.mkdir()
        draft = Draft(self._model, folder, self._process)
        mend_declarations(draft)
        return draft.write(folder / "mended.onnx")


def _obstacles(error: Exception) -> list[Obstacle]:
    if isinstance(error, CannotFixError):
        return error.obstacles
    if isinstance(error, RuntimeFailure | ModelError):
        reason = as_sentence(error.message)
    elif isinstance(error, OptionsError):
        reason = str(error)
    else:
        reason = explain_unexpected(error, "fix")
    return [Obstacle(bounded(reason))]
