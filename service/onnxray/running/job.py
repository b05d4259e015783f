"""The steps of a run, in order.

Loading and the first inferences decide the outcome. If a later step fails or meets a limit, the run keeps what it
has and says what is missing. Wrap each in `Steps.needed`, or in `Steps.optional` if no rule could pass for lack of it.
The steps that a verdict may do without come last, in `stages.py`.
"""

import logging
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from onnxray.analysis import analyze_files, model_files
from onnxray.report import ModelError
from onnxray.report.changed_samples import ChangedSamples
from onnxray.report.findings import Finding, gravest_first
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Gap, NotTriedCause, Run, RunError
from onnxray.report.stages import Stage, Watcher
from onnxray.running.checks import consistency, failures, outputs
from onnxray.running.checks.expected import expected_finding, name_first_suspect
from onnxray.running.checks.non_finite import NumberJudge
from onnxray.running.compare.changed_samples import ChangedRow, describe_changes
from onnxray.running.compare.decisions import LabelCounter
from onnxray.running.compare.engine_fault import narrow_failure
from onnxray.running.compare.outputs import OutputComparer, dead_output_finding
from onnxray.running.compare.reference import CpuReference, ReferenceCheck, WrongAnswer
from onnxray.running.compare.versions import (
    ComparedModel,
    NotComparableError,
    VersionComparer,
    comparing_threads,
    same_files_comparison,
)
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_TIME, as_sentence, bounded, run_finding
from onnxray.running.float16 import load_rounded, needs_rounding
from onnxray.running.inputs.given import UnfitInputError
from onnxray.running.inputs.trials import InputSource, Trial, attempt
from onnxray.running.inputs.variations import Variations
from onnxray.running.measuring import Measurer
from onnxray.running.observing import Observations
from onnxray.running.options import TRIES, Model, RunLimits, RunResult, this_machine
from onnxray.running.runtimes import DEFAULT_RUNTIME
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession, RuntimeProcess
from onnxray.running.session.staging import SharedSession, StagedModel
from onnxray.running.stages import Checked, Stages
from onnxray.running.steps import Steps, advice_on
from onnxray.running.timing import count_macs, thread_count
from onnxray.samples import SamplesError
from onnxray.text.cleaning import clean_text

_log = logging.getLogger(__name__)
_DEFAULT_LIMITS = RunLimits()
_FULL_DISK_BYTES = 64 * 1024


def open_model(path: Path | str, folder: Path | str, sizes: InputSizes | None = None) -> Model:
    """Analyses a model with the data files beside it, or an archive of them. Raises ModelError or OSError.

    An archive is unpacked into `folder`, which the caller removes after the run.
    """
    path = Path(path)
    model, data = model_files(path, Path(folder))
    return Model(model, data, analyze_files(model, data, sizes).report, clean_text(path.name))


def run_model(
    model: Model,
    *,
    against: Model | None = None,
    samples: Path | None = None,
    samples_name: str | None = None,
    sizes: InputSizes | None = None,
    limits: RunLimits = _DEFAULT_LIMITS,
    scratch: Path | None = None,
    runtime: str = DEFAULT_RUNTIME,
    provider: str | None = None,
    provider_options: dict[str, str] | None = None,
    unconfined: bool = False,
    process: RuntimeProcess | None = None,
    seeks_attribute: bool = True,
    reproducer: Path | None = None,
    watcher: Watcher | None = None,
) -> RunResult:
    """Runs the model and returns what was found. Whatever a model or samples cause is a result, not an exception.

    The generated inputs have the given `sizes`, and otherwise those that the report was given. Files are
    laid out in a temporary folder within `scratch`. A caller can pass a `process` that it started early, or
    one for many models that it trusts. Its runtime and limits then apply, and its peak memory covers them all.
    Turn `seeks_attribute` off if the expected outputs belong to other weights, so that no edit could give them.
    If another engine refuses, fails or answers wrongly, a small model that shows it goes to the folder `reproducer`.
    With a `watcher`, the checks come first, and then only the stages that it wants. It is shown no try that a
    crash or the machine has spoiled.

    After a crash or a failure of the machine it tries once more, with the whole time limit. If the machine fails
    again, the run is `not_tried` with the cause "machine", and holds nothing else.
    """
    run_samples = None if samples is None else bounded(samples_name or samples.name)
    created_at = datetime.now(UTC)
    void = None
    for _ in range(TRIES):
        run = Run(machine=this_machine(), created_at=created_at, samples=run_samples, gaps=[])
        result, has_crashed, machine_fault = RunResult(run, None), False, None
        try:
            with ExitStack() as stack, np.errstate(all="ignore"):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxray-", dir=scratch))
                used = process or stack.enter_context(
                    RuntimeProcess(
                        runtime, limits, provider, provider_options, Path(folder), unconfined=unconfined
                    )
                )
                used.start_early(model.path, against.path if against else None)
                job = _Job(run, model, against, Path(folder).absolute(), used, watcher)
                job.perform(samples, sizes or InputSizes(), seeks_attribute, reproducer)
                result = RunResult(run, job.measurer.profile, job.changed_samples)
                has_crashed, machine_fault = bool(used.interruptions.crashes), job.machine_fault()
        except OSError as error:
            machine_fault = explain_unexpected(error, "run")
        if machine_fault is not None:
            error_of_run = RunError(bounded(machine_fault), cause="machine")
            void = Run(outcome="not_tried", error=error_of_run, samples=run_samples, gaps=[])
            void.machine, void.runtime, void.created_at = run.machine, run.runtime, created_at
        elif not has_crashed:
            break
        if void is not None:  # One crash after a void try is no fact yet either.
            result = RunResult(void, None)
    result.run.ended_at = datetime.now(UTC)
    return result


class _Job:
    """One try at a run."""

    def __init__(
        self,
        run: Run,
        model: Model,
        against: Model | None,
        folder: Path,
        process: RuntimeProcess,
        watcher: Watcher | None,
    ) -> None:
        seconds = process.limits.seconds
        process.deadline = time.monotonic() + seconds - min(seconds / 10, 2)  # The rest is for tidying up.
        process.interruptions.clear()
        head = StagedModel(model, folder / "head", process)
        base = None
        if against:
            threads = comparing_threads(model.report, against.report)
            base = ComparedModel(StagedModel(against, folder / "base", process), model, threads)
        self.measurer = Measurer(run, head, comes_last=watcher is not None)
        self.changed_samples: ChangedSamples | None = None
        self._watcher = watcher
        self._comparer: VersionComparer | None = None  # Set once it has compared.
        self._folder = folder
        self._interruptions = process.interruptions
        self._steps = Steps(run, process.interruptions, self._reason)
        self._run = run
        self._head = head
        self._base = base
        self._reference = None if head.process.is_reference else CpuReference(head)
        # If one of these does well on the same inputs, the inputs are not to blame.
        self._bases = [each for each in (base, self._reference) if each]
        self._wrong_answer: WrongAnswer | None = None
        self._flow = Dataflow(head.report)
        self._seen = Observations(self._flow, OutputComparer(model), LabelCounter(model))

    def perform(
        self, samples: Path | None, sizes: InputSizes, seeks_attribute: bool, reproducer: Path | None
    ) -> None:
        run = self._run
        try:
            if checked := self._check_all(samples, sizes, reproducer):
                parts = (run, self._head, self._session, self._steps, self.measurer, checked)
                stages = Stages(*parts, self._wanted, seeks_attribute, reproducer)
                done: list[Stage] = [] if self._watcher else ["latency"]
                stages.perform(done)
        except Exception as error:
            self._interruptions.note(error)
            run.outcome = "not_tried"
            run.error = RunError(
                bounded(self._reason(error)), cause=self._cause(error, sizes), advice=advice_on(error)
            )
        finally:
            for base in self._bases:
                base.close()
            for staged in (self._head, *(base.staged for base in self._bases)):
                for session in staged.sessions:
                    session.close()
        name_first_suspect(run)
        self._sum_up()

    def _sum_up(self) -> None:
        run = self._run
        self._steps.finish()
        run.task = self._head.model.task
        run.runtime, run.confined = self._head.process.identity, self._head.process.is_confined
        run.why_not_confined = self._head.process.why_not_confined
        run.inference_count = sum(session.inference_count for session in self._head.sessions)
        run.findings[:] = gravest_first(run.findings)  # In place, since the comparer adds to this list.

    def machine_fault(self) -> str | None:
        """Says how the machine failed during this try, if it did."""
        if self._interruptions.machine_faults:
            return self._reason(self._interruptions.machine_faults[0])
        # A runtime writes files too, and does not say when it is the disk that makes it fail.
        run = self._run
        was_cut_short = any(finding.code == "cut_short" for finding in run.findings)
        is_whole = run.outcome == "ran" and not run.not_compared and not was_cut_short
        if not is_whole and shutil.disk_usage(self._folder).free < _FULL_DISK_BYTES:
            return "The disk for temporary files is full."
        return None

    def _cause(self, error: Exception, sizes: InputSizes) -> NotTriedCause:
        if isinstance(error, UnfitInputError):
            return "setup" if self._run.samples is not None or sizes.values else "unsupported"
        is_unsupported = isinstance(error, RuntimeFailure | MemoryError) and not self._interruptions.timeouts
        return "unsupported" if is_unsupported else "setup"

    def _check_all(self, samples: Path | None, sizes: InputSizes, reproducer: Path | None) -> Checked | None:
        """Makes every check that can find an error. Returns None if the model did not run."""
        run, seen = self._run, self._seen
        base_inputs = self._base.staged.report.summary.inputs if self._base else []
        source = InputSource(self._head, self._flow, samples, sizes, base_inputs)
        run.findings += [run_finding("samples_converted", note) for note in source.notes[:20]]
        session = self._load(source, reproducer)
        if session is None:
            return None
        self._session = SharedSession(self._head, session, LoadOptions(thread_count()))
        if self._reference:
            self._note_placement(session)
        judge = NumberJudge(self._head, self._flow, source.search, self._bases)
        self._observe(session, source, judge)
        source.describe(run, seen.ran[0] if seen.ran else seen.failed[0].trial)
        if not seen.ran:
            session.close()
            run.error = self._report_failure(reproducer, narrows=True).as_error()
            run.outcome = "failed"
            return None

        run.outcome, run.case_count = "ran", len(seen.ran)
        first, first_outputs = seen.ran[0], seen.first_outputs
        if self._watcher is None:
            with self._steps.optional("Latency was not measured"):
                session = self._session.opened()
                if not session.inference_count or len(seen.ran) > 1:
                    session.run(first.feed)
                self.measurer.take_latency(session, first.feed, lambda: True)
        elif session.is_open:
            with self._steps.optional("Peak memory was not measured"):
                run.peak_memory_bytes = session.peak_memory()
        with self._steps.optional("MACs were not counted"):
            run.macs = count_macs(self._head.on_cpu, first)
        variations = Variations(self._flow, seen.ran, run.values, run.macs)
        if needs_rounding(self._head):
            self._session.close()
            with self._steps.needed("The answers were not computed in real float16"):
                self._observe_in_float16(judge)
        else:
            with self._steps.needed("Constant inputs were not tried"):
                judge.try_constant_inputs(self._session.opened(), first)
        if self._reference or seen.failed or seen.non_finite:
            self._session.close()  # Other copies are about to be loaded.
        self._describe_outputs()
        self._check(judge)
        on_reference: list[ChangedRow] = []
        if self._reference:
            with self._steps.needed("The outputs were not compared with ONNX Runtime's on the CPU"):
                check = ReferenceCheck(self._head, self._reference, self._flow, seen.ran, variations)
                self._wrong_answer, on_reference = check.add_to(run), check.changed_rows
            self._reference.close()
        if self._base:
            with self._steps.needed("Not all inputs were compared", "comparison"):
                self._compare(self._base, source, variations)
        self._add(dead_output_finding(run))
        with self._steps.optional("The changed samples were not kept"):
            self.changed_samples = describe_changes(
                self._head.report,
                against=self._comparer.changed_rows if self._comparer else [],
                expected=self._seen.expected.changed_rows,
                reference=on_reference,
            )
        return Checked(self._seen, variations, first, first_outputs, self._comparer, self._wrong_answer)

    def _wanted(self, pending: list[Stage]) -> Collection[Stage]:
        """Shows the watcher the run so far, and returns the stages that it wants."""
        if self._watcher is None:
            return pending
        self._sum_up()
        is_spoiled = self._interruptions.crashes or self.machine_fault()
        return pending if is_spoiled else self._watcher(self._run, pending)

    def _load(self, source: InputSource, reproducer: Path | None) -> RemoteSession | None:
        options = LoadOptions(thread_count(), profile=self.measurer.profiles_first_session)
        try:
            await_session = self._head.begin_load(options, self._head.process)
            if self._base:
                self._base.begin_load()
            session = await_session()
            if self._base and self._watcher is None:
                self._base.await_load()
            return session
        except RuntimeFailure as failure:
            if failure.cause != "model":
                raise
            fault = failures.locate_refusal(self._head, failure)
        if self._reference and fault.node and failures.needs_custom_library(self._head, fault):
            operator = f"{fault.node.domain}::{fault.node.op_type}"
            raise RuntimeFailure(f"It needs a library with the custom operator {operator}.", "unsupported")
        runtime = self._head.process.identify().in_words
        loading_shapes = failures.shapes_that_load(self._head) if self._reference else {}
        if self._reference and not fault.is_of_file and (reproducer or not fault.input):
            with self._steps.optional("The refusal was not narrowed down"):
                if trial := self._trial_on_cpu(self._reference, source):
                    fault = narrow_failure(self._head, self._flow, fault, trial, reproducer)
                elif reproducer:
                    fault = replace(
                        fault, advice="There is no reproducer, since ONNX Runtime does not run it either."
                    )
        self._run.outcome, self._run.error = "refused", fault.as_error()
        self._run.findings.append(failures.refusal_finding(fault, runtime, loading_shapes))
        if not self._reference:
            with self._steps.optional("It was not loaded without optimisations"):
                self._add(consistency.optimizer_refusal_finding(self._head))
        return None

    def _trial_on_cpu(self, reference: CpuReference, source: InputSource) -> Trial | None:
        """Returns inputs on which ONNX Runtime runs the model."""
        try:
            attempts = source.attempts(reference.session())
            return next((tried.trial for tried in attempts if tried.failure is None), None)
        except (RuntimeFailure, NotComparableError):
            return None
        finally:
            reference.close()

    def _add(self, finding: Finding | None) -> None:
        if finding:
            self._run.findings.append(finding)

    def _note_placement(self, session: RemoteSession) -> None:
        facts, provider = session.facts(), self._head.process.identify().provider
        self._run.precision = facts.precision
        if provider and facts.placed is not None:
            self._run.provider_nodes = outputs.provider_nodes(facts.placed, self._head.names)
            if finding := outputs.fallback_finding(provider, self._run.provider_nodes, self._head):
                self._run.findings.append(finding)

    def _observe(self, session: RemoteSession, source: InputSource, judge: NumberJudge) -> None:
        seen, process = self._seen, self._head.process
        reserve = process.seconds_left() * 0.3
        try:
            for count, tried in enumerate(source.attempts(session), 1):
                seen.add(judge.best_inputs(session, tried))
                if tried.outputs is not None and len(seen.ran) == 1:
                    self._repeat_first(session)
                if not session.is_open:
                    break
                if count < source.case_count and process.seconds_left() < reserve:
                    message = f"There was time for only {count:,} of the {source.case_count:,} cases."
                    self._run.findings.append(run_finding("cut_short", message, MORE_TIME))
                    break
        except RuntimeFailure as failure:
            if not seen.ran:
                raise
            self._run.findings.append(
                run_finding(
                    "cut_short", f"Not every inference was made. {self._reason(failure)}", advice_on(failure)
                )
            )

    def _observe_in_float16(self, judge: NumberJudge) -> None:
        """Replaces the answers by those of float16 hardware. It comes late, since it would add to the peak memory."""
        model, seen = self._head.model, self._seen
        rounded = Observations(
            self._flow, OutputComparer(model), LabelCounter(model), failed=seen.failed, random=seen.random
        )
        with load_rounded(self._head, thread_count()) as session:
            for trial in seen.ran:
                rounded.add(judge.best_inputs(session, attempt(session, trial)))
            if rounded.ran:
                self._seen = rounded
                judge.try_constant_inputs(session, rounded.ran[0])

    def _repeat_first(self, session: RemoteSession) -> None:
        """Further inferences show what is random, and steady the profile."""
        seen = self._seen
        if session.last_seconds < self._head.process.seconds_left() / 3:
            again = session.run(seen.ran[0].feed)
            seen.random = outputs.random_outputs(self._flow, seen.first_outputs, again)
        else:
            seen.random = self._flow.random_outputs
        self.measurer.end_first_profile(session, seen.ran[0].feed)

    def _describe_outputs(self) -> None:
        run, seen = self._run, self._seen
        ports = self._head.report.summary.outputs
        run.outputs = [
            outputs.describe_output(
                port,
                seen.first_outputs.get(port.name),
                seen.non_finite_counts[port.name],
                port.name in seen.random,
            )
            for port in ports
        ]
        if any(trial.expected for trial in seen.ran):
            run.expected = seen.expected.result(seen.random)
        run.accuracy, run.label_fault = seen.labels.accuracy(), seen.labels.fault
        if run.label_fault:
            self._steps.skip(f"Accuracy was not measured. {run.label_fault}")
        on_reference = self._reference is None
        if differs := expected_finding(run, self._flow, seen.ran[0].expected, on_reference=on_reference):
            run.findings.append(differs)
        if seen.random:
            run.findings.append(outputs.random_finding(self._flow, seen.random))
        if mismatch := outputs.mismatch_finding(ports, seen.first_outputs):
            run.findings.append(mismatch)
        seen.first_outputs = {}

    def _check(self, judge: NumberJudge) -> None:
        if self._seen.failed:
            with self._steps.needed("Not every inference was made"):
                self._report_failure()
        with self._steps.needed("The outputs were not checked for NaN"):
            if finding := judge.non_finite_finding(self._seen.non_finite):
                self._run.findings.append(finding)
        with self._steps.needed("The range of the float16 values was not measured"):
            if finding := judge.overflow_finding(self._seen.ran):
                self._run.findings.append(finding)

    def _report_failure(self, reproducer: Path | None = None, *, narrows: bool = False) -> failures.Fault:
        """Adds a finding on the first trial that failed. Raises its failure if only a limit was to blame."""
        failed = [(tried.trial, tried.failure) for tried in self._seen.failed if tried.failure]
        trial, failure = next((pair for pair in failed if pair[1].cause == "model"), failed[0])
        if failure.cause != "model":
            raise failure
        fault = failures.read_failure(self._head, failure)
        base = next((each.name for each in self._bases if each.try_run(trial.feed) is not None), None)
        if narrows and self._reference and self._reference.try_run(trial.feed) is not None:
            with self._steps.optional("The failure was not narrowed down"):
                self._reference.close()
                fault = narrow_failure(self._head, self._flow, fault, trial, reproducer)
        has_samples = self._run.samples is not None
        self._run.findings.append(
            failures.failure_finding(fault, trial, self._head.report, has_samples, base)
        )
        return fault

    def _compare(self, base: ComparedModel, source: InputSource, variations: Variations) -> None:
        run = self._run
        try:
            if base.has_same_files:
                run.against = same_files_comparison(base.name, run.outputs)
                return
            trials = self._seen.ran
            further = source.search.further_draws(trials[0], run.macs) if source.search else []
            comparer = VersionComparer(self._head, base, run.findings, self._steps)
            run.against = comparer.compare(trials + further, variations, self._session.latest)
            self._comparer = comparer
        except Exception as error:
            self._interruptions.note(error)
            run.not_compared = bounded(self._reason(error))
            message = f"The model was not compared with {base.name}. {run.not_compared}"
            run.findings.append(run_finding("not_compared", message))
            # The comparison can raise findings too. Two models that cannot be compared have none to miss.
            if self._interruptions.timeouts or not isinstance(error, NotComparableError | RuntimeFailure):
                run.gaps = [
                    *(run.gaps or ()),
                    Gap("checks", bounded(message), MORE_TIME if self._interruptions.timeouts else ""),
                ]
            return
        finally:
            base.close()
        is_quantized = any(model.report.structure.quantization.scheme for model in (self._head, base.staged))
        if run.samples is None and is_quantized and run.against.relative_error != 0:
            message = "A quantized model is tuned to real data, and this comparison is on generated inputs."
            advice = "Give samples of real inputs for figures that hold in use."
            run.findings.append(run_finding("compared_on_generated_inputs", message, advice))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, RuntimeFailure):
            return as_sentence(failures.read_failure(self._head, error).message)
        if isinstance(error, SamplesError | UnfitInputError | NotComparableError):
            return str(error)
        if isinstance(error, ModelError):
            return error.message
        return explain_unexpected(error, "run")


def explain_unexpected(error: Exception, work: str) -> str:
    """Returns a sentence for an error that no model is to blame for. `work` is "run" or "fix", for the log."""
    if isinstance(error, OSError):
        return f"A file could not be read or written: {error.strerror}."
    if isinstance(error, MemoryError):
        return "It needs more memory than this machine allows."
    _log.error("A step of a %s failed", work, exc_info=error)
    return f"onnxray met an unexpected {type(error).__name__}, which its log shows."
