"""The steps of a fix, in order."""

import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from onnxray.analysis.tracing.binding import Binding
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
from onnxray.fixing.errors import CannotFixError, OptionsError
from onnxray.fixing.output import check_destination, deliver
from onnxray.fixing.precision.search import lower_precision, raise_opset_for_precision
from onnxray.fixing.progress import report_progress
from onnxray.fixing.repair import Repair, expecting_samples, repair, verify_repair
from onnxray.fixing.targeting.search import fit_to_target
from onnxray.fixing.verify.checks import check_is_sound, figures_of, verify
from onnxray.fixing.verify.reference import Original, explain, fitting_samples
from onnxray.report import ModelError
from onnxray.report.fixes import Fix, FixOptions, Obstacle, check_options, why_samples_are_needed
from onnxray.report.runs import Runtime
from onnxray.running import Model, RunLimits, RuntimeProcess
from onnxray.running.findings import as_sentence, bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.job import explain_unexpected
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target

DEFAULT_LIMITS: RunLimits = RunLimits(seconds=1800)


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
) -> FixResult:
    """Writes a verified model called `name` into `folder`, or writes nothing and says what is in the way.

    `folder` also holds the scratch files meanwhile. Raises
    OptionsError or SamplesError for a request that does not fit the model. Whatever else happens is an answer.
    A caller with many models that it trusts can pass one `process` for them all.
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
    fix.before = figures_of(model.report, target)
    result = FixResult(fix)
    with ExitStack() as stack, np.errstate(all="ignore"):
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".onnxray-", dir=folder)))
        process = process or stack.enter_context(RuntimeProcess(limits=limits, scratch=scratch))
        process.deadline = time.monotonic() + process.limits.seconds
        job = _Job(fix, model, target, scratch.absolute(), process)
        try:
            result = FixResult(fix, *deliver(job.perform(sizes, cases, expecting, name), folder))
        except Exception as error:
            fix.obstacles = _obstacles(error)
        fix.changes = job.draft.changes.records() if job.draft else []
    fix.outcome = "fixed" if result.path else "not_fixed"
    fix.runtime = Runtime(process.runtime, process.version) if process.version else None
    fix.ended_at = datetime.now(UTC)
    return result


class _Job:
    def __init__(
        self, fix: Fix, model: Model, target: Target | None, scratch: Path, process: RuntimeProcess
    ) -> None:
        self.draft: Draft | None = None
        self._fix = fix
        self._model = model
        self._target = target
        self._scratch = scratch
        self._process = process

    def perform(self, sizes: Binding, cases: list[Trial], expecting: list[Trial], name: str) -> Model:
        """`cases` are the samples at the sizes that are being fixed, and `expecting` all that a repair must meet."""
        options, target = self._fix.options, self._target
        check_is_sound(self._model.report)
        repaired = self._repair(expecting) if options.repair else Repair(self._model)
        self._model = repaired.model
        draft = self.draft = Draft(self._model, self._scratch, self._process)
        repaired.log(draft.changes)
        mend_declarations(draft)
        report_progress("Running the original")
        reference = self._reference(draft, cases)
        draft.dims = reference.trials[0].sizes.dims
        self._fix.notes += reference.notes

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
            raise_opset_for_precision(draft, options, has_samples=bool(cases))
        if target:
            fit_to_target(draft, target)
        if options.float16 or options.int8:
            report_progress(f"Converting to {'float16' if options.float16 else 'int8'}")
            self._fix.notes += lower_precision(draft, options, reference, target, has_samples=bool(cases))

        report_progress("Writing the result")
        (self._scratch / "result").mkdir()
        result = draft.write(self._scratch / "result" / name)
        verify(self._fix, draft, result, reference, target)
        if options.repair:
            self._fix.expected = verify_repair(
                StagedModel(result, self._scratch / "repaired", self._process), cases
            )
        return result

    def _repair(self, expecting: list[Trial]) -> Repair:
        report_progress("Searching for the wrong attribute")
        original = StagedModel(self._model, self._scratch / "unrepaired", self._process)
        repaired = repair(original, expecting, self._scratch / "repaired.onnx")
        if not repaired.edits:
            self._fix.notes.append("It already gave the expected outputs, so nothing was repaired.")
        return repaired

    def _reference(self, draft: Draft, cases: list[Trial]) -> Original:
        """If a runtime refuses the original for what it declares, the same nodes under mended declarations serve."""
        original = Original(self._model, self._scratch / "original", self._process)
        try:
            original.record(cases, self._fix.options)
            return original
        except RuntimeFailure as failure:
            what = "The original could not be loaded, so no result can be verified"
            refusal = CannotFixError(explain(what, original.staged, failure))
            if failure.cause != "model":
                raise refusal from None
        plain = Original(self._model, self._scratch / "unoptimised", self._process, optimise=False)
        with suppress(RuntimeFailure):
            plain.record(cases, self._fix.options)
            plain.notes.append(
                "The original loads only without ONNX Runtime's optimisations, and was run so."
            )
            return plain
        mended = Original(draft.write(self._scratch / "mended.onnx"), self._scratch / "mended", self._process)
        try:
            mended.record(cases, self._fix.options)
        except RuntimeFailure:
            raise refusal from None
        mended.notes.append(
            "The original does not load. The result was compared with its nodes under mended names and declarations."
        )
        return mended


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
