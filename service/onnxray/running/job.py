"""The steps of a run, in order.

Loading and the first inferences decide the outcome. Every later step is optional: if it fails or meets a limit,
the run keeps what it has and says what is missing.
"""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from onnxray.analysis import analyze_files, model_files
from onnxray.report import ModelError
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Latency, Profile, Run, RunError
from onnxray.running.checks import failures, outputs
from onnxray.running.checks.non_finite import NumberJudge
from onnxray.running.compare.outputs import summarise
from onnxray.running.compare.reference import CpuReference, ReferenceCheck
from onnxray.running.compare.versions import (
    ComparedModel,
    NotComparableError,
    VersionComparer,
    same_files_comparison,
)
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import as_sentence, bounded, run_finding
from onnxray.running.inputs.given import UnfitInputError
from onnxray.running.inputs.trials import InputSource
from onnxray.running.observing import Observations
from onnxray.running.options import Model, RunLimits, RunResult, this_machine
from onnxray.running.runtimes import DEFAULT_RUNTIME
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession, RuntimeProcess
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import (
    build_profile,
    count_macs,
    least_idle_milliseconds,
    measure_latency,
    thread_count,
)
from onnxray.samples import SamplesError
from onnxray.text.cleaning import clean_text

_log = logging.getLogger(__name__)
_DEFAULT_LIMITS = RunLimits()
_QUICK_SECONDS = 0.5
_SEVERITY_ORDER = ["error", "warning", "info"]


def open_model(path: Path, folder: Path, sizes: InputSizes | None = None) -> Model:
    """Analyses a model with the data files beside it, or an archive of them. Raises ModelError or OSError.

    An archive is unpacked into `folder`, which the caller removes after the run.
    """
    model, data = model_files(path, folder)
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
    process: RuntimeProcess | None = None,
) -> RunResult:
    """Runs the model and returns what was found. Whatever a model or samples cause is a result, not an exception.

    The generated inputs have the given `sizes`, and otherwise those that the report was given. Files are
    laid out in a temporary folder within `scratch`. A caller can pass a `process` that it started early, or
    one for many models that it trusts. Its runtime and limits then apply, and its peak memory covers them all.
    """
    started = time.monotonic()
    run = Run(machine=this_machine(), created_at=datetime.now(UTC))
    run.samples = None if samples is None else bounded(samples_name or samples.name)
    with ExitStack() as stack, np.errstate(all="ignore"):
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxray-", dir=scratch))
        ).absolute()
        process = process or stack.enter_context(RuntimeProcess(runtime, limits, provider))
        seconds = process.limits.seconds
        process.deadline = started + seconds - min(seconds / 10, 2)  # The rest is for tidying up.
        head = StagedModel(model, folder / "head", process)
        base = ComparedModel(StagedModel(against, folder / "base", process), model) if against else None
        job = _Job(run, head, base)
        job.perform(samples, sizes or InputSizes())
    run.runtime = process.identity
    run.inference_count = sum(session.inference_count for session in head.sessions)
    run.findings.sort(key=lambda finding: _SEVERITY_ORDER.index(finding.severity))
    run.ended_at = datetime.now(UTC)
    return RunResult(run, job.profile)


class _Job:
    def __init__(self, run: Run, head: StagedModel, base: ComparedModel | None) -> None:
        self.profile: Profile | None = None
        self._run = run
        self._head = head
        self._base = base
        self._reference = None if head.process.is_reference else CpuReference(head)
        # If one of these does well on the same inputs, the inputs are not to blame.
        self._bases = [each for each in (base, self._reference) if each]
        self._flow = Dataflow(head.report)
        self._seen = Observations()
        # A profile keeps an event for every trip of a loop, which would distort the peak memory.
        has_loops = any(graph.op_type != "If" for graph in head.report.structure.subgraphs)
        # OpenVINO's counters cannot be stopped, and would slow what is timed.
        self._profiles_apart = has_loops or head.process.runtime == "openvino"

    def perform(self, samples: Path | None, sizes: InputSizes) -> None:
        try:
            self._perform(samples, sizes)
        except Exception as error:
            self._run.outcome = "not_tried"
            self._run.error = RunError(bounded(self._reason(error)))
        finally:
            for staged in (self._head, *(base.staged for base in self._bases)):
                for session in staged.sessions:
                    session.close()

    def _perform(self, samples: Path | None, sizes: InputSizes) -> None:
        run, seen = self._run, self._seen
        base_inputs = self._base.staged.report.summary.inputs if self._base else []
        source = InputSource(self._head, self._flow, samples, sizes, base_inputs)
        run.findings += [run_finding("samples_converted", note) for note in source.notes[:20]]
        session = self._load()
        if session is None:
            return
        if self._reference:
            self._note_placement(session)
        judge = NumberJudge(self._head, self._flow, source.search, self._bases)
        self._observe(session, source, judge)
        source.describe(run, seen.ran[0] if seen.ran else seen.failed[0].trial)
        if not seen.ran:
            session.close()
            run.error = self._report_failure().as_error()
            run.outcome = "failed"
            return

        run.outcome, run.case_count = "ran", len(seen.ran)
        self._describe_outputs()
        with self._optional("Latency was not measured"):
            session = session if session.is_open else self._head.load(LoadOptions(thread_count()))
            self._measure(session)
        with self._optional("Constant inputs were not tried"):
            judge.try_constant_inputs(session, seen.ran[0])
        session.close()
        self._check(judge)
        if self._reference:
            with self._optional("The outputs were not compared with ONNX Runtime's on the CPU"):
                ReferenceCheck(self._head, self._reference, self._flow, seen.ran).add_to(run)
            self._reference.close()
        with self._optional("MACs were not counted"):
            run.macs = count_macs(self._head.on_cpu, seen.ran[0])
        if self._base:
            self._compare(self._base, source)
        if self._profiles_apart:
            with self._optional("No profile was taken"):
                self._profile_apart()
        if run.latency_ms and run.latency_ms.machine_busy:
            self._allow_for_other_work(run.latency_ms)
        if self._reference:
            run.findings.append(outputs.limits_finding(self._head.process.identify(), bool(self.profile)))

    def _load(self) -> RemoteSession | None:
        try:
            return self._head.load(LoadOptions(thread_count(), profile=not self._profiles_apart))
        except RuntimeFailure as failure:
            if failure.cause != "model":
                raise
            fault = failures.locate_refusal(self._head, failure)
        if self._reference and fault.node and failures.needs_custom_library(self._head, fault):
            operator = f"{fault.node.domain}::{fault.node.op_type}"
            raise RuntimeFailure(f"It needs a library with the custom operator {operator}.", "unsupported")
        self._run.outcome, self._run.error = "refused", fault.as_error()
        runtime = self._head.process.identify().in_words
        loads_when_fixed = self._reference is not None and failures.loads_at_fixed_sizes(self._head)
        self._run.findings.append(failures.refusal_finding(fault, runtime, loads_when_fixed=loads_when_fixed))
        return None

    def _note_placement(self, session: RemoteSession) -> None:
        facts, provider = session.facts(), self._head.process.identify().provider
        self._run.precision = facts.precision
        if provider and facts.placed is not None:
            self._run.provider_nodes = outputs.provider_nodes(facts.placed, self._head.names)
            if finding := outputs.fallback_finding(provider, self._run.provider_nodes, self._head):
                self._run.findings.append(finding)

    def _observe(self, session: RemoteSession, source: InputSource, judge: NumberJudge) -> None:
        seen, process = self._seen, self._head.process
        reserve = process.seconds_left() * (0.7 if self._base else 0.3)
        try:
            for count, tried in enumerate(source.attempts(session), 1):
                seen.add(judge.best_inputs(session, tried))
                if tried.outputs is not None and len(seen.ran) == 1:
                    self._repeat_first(session)
                if not session.is_open:
                    break
                if count < source.case_count and process.seconds_left() < reserve:
                    message = f"There was time for only {count:,} of the {source.case_count:,} cases."
                    self._run.findings.append(run_finding("cut_short", message, "Keep fewer cases."))
                    break
        except RuntimeFailure as failure:
            if not seen.ran:
                raise
            self._run.findings.append(
                run_finding("cut_short", f"Not every inference was made. {self._reason(failure)}")
            )

    def _repeat_first(self, session: RemoteSession) -> None:
        """Further inferences show what is random, and steady the profile."""
        seen = self._seen
        if session.last_seconds < self._head.process.seconds_left() / 3:
            again = session.run(seen.ran[0].feed)
            seen.random = outputs.random_outputs(self._flow, seen.first_outputs, again)
        else:
            seen.random = self._flow.random_outputs
        if not self._profiles_apart:
            if session.last_seconds < _QUICK_SECONDS:
                session.run(seen.ran[0].feed)
            self.profile = build_profile(session.end_profile(), self._head.names)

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
        if seen.expected:
            run.expected = summarise(seen.expected.items(), seen.random)
        if seen.random:
            run.findings.append(outputs.random_finding(self._flow, seen.random))
        if mismatch := outputs.mismatch_finding(ports, seen.first_outputs):
            run.findings.append(mismatch)
        seen.first_outputs = {}

    def _measure(self, session: RemoteSession) -> None:
        trial = self._seen.ran[0]
        if not session.inference_count or len(self._seen.ran) > 1:
            session.run(trial.feed)
        self._run.latency_ms = measure_latency(self._head.process, session, trial.feed)
        self._run.peak_memory_bytes = session.peak_memory()

    def _allow_for_other_work(self, latency: Latency) -> None:
        # Without this figure a limit on latency only warns, so a failure here needs no finding.
        with suppress(RuntimeFailure), self._head.load(LoadOptions(threads=1)) as session:
            feed = self._seen.ran[0].feed
            latency.idle_at_least = least_idle_milliseconds(session, feed, latency.threads or thread_count())

    def _check(self, judge: NumberJudge) -> None:
        if self._seen.failed:
            with self._optional("Not every inference was made"):
                self._report_failure()
        with self._optional("The outputs were not checked for NaN"):
            if finding := judge.non_finite_finding(self._seen.non_finite):
                self._run.findings.append(finding)
        with self._optional("The range of the float16 values was not measured"):
            if finding := judge.overflow_finding(self._seen.ran):
                self._run.findings.append(finding)

    def _report_failure(self) -> failures.Fault:
        """Adds a finding on the first trial that failed. Raises its failure if only a limit was to blame."""
        failed = [(tried.trial, tried.failure) for tried in self._seen.failed if tried.failure]
        trial, failure = next((pair for pair in failed if pair[1].cause == "model"), failed[0])
        if failure.cause != "model":
            raise failure
        fault = failures.read_failure(self._head, failure)
        base = next((each.name for each in self._bases if each.try_run(trial.feed) is not None), None)
        has_samples = self._run.samples is not None
        self._run.findings.append(
            failures.failure_finding(fault, trial, self._head.report, has_samples, base)
        )
        return fault

    def _compare(self, base: ComparedModel, source: InputSource) -> None:
        run = self._run
        try:
            if base.has_same_files:
                run.against = same_files_comparison(base.name, run.outputs)
                return
            trials = self._seen.ran
            further = source.search.further_draws(trials[0], run.macs) if source.search else []
            comparer = VersionComparer(self._head, base, run.findings, self._optional)
            run.against = comparer.compare(trials + further)
        except Exception as error:
            run.not_compared = bounded(self._reason(error))
            message = f"The model was not compared with {base.name}. {run.not_compared}"
            run.findings.append(run_finding("not_compared", message))
            return
        finally:
            base.close()
        is_quantized = any(model.report.structure.quantization.scheme for model in (self._head, base.staged))
        if run.samples is None and is_quantized and run.against.relative_error != 0:
            message = "A quantized model is tuned to real data, and this comparison is on generated inputs."
            advice = "Give samples of real inputs for figures that hold in use."
            run.findings.append(run_finding("compared_on_generated_inputs", message, advice))

    def _profile_apart(self) -> None:
        with self._head.load(LoadOptions(thread_count(), profile=True)) as session:
            for _ in range(2):
                session.run(self._seen.ran[0].feed)
            self.profile = build_profile(session.end_profile(), self._head.names)

    @contextmanager
    def _optional(self, what_is_missing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run.findings.append(run_finding("cut_short", f"{what_is_missing}. {self._reason(error)}"))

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
