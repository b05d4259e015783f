"""Start a target's engine, and compare its answers with those of ONNX Runtime's CPU on the same file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.goals import float_outputs
from onnxray.fixing.verify.probes import Probe, mean_magnitude, outputs_with_ties
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.report.graph import Node
from onnxray.report.runs import OutputComparison, Run, Runtime
from onnxray.running import Model, RuntimeProcess
from onnxray.running.checks.consistency import FLOAT16_ROUNDING, describe_worst
from onnxray.running.checks.failures import read_failure
from onnxray.running.checks.outputs import provider_nodes
from onnxray.running.compare.engine_fault import FaultSearch
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.reference import CpuReference, ReferenceCheck, WrongAnswer, is_beyond_tolerance
from onnxray.running.compare.varied import has_data_dependent_shapes, is_coarse
from onnxray.running.compare.versions import NotComparableError
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_MEMORY, MORE_TIME, as_sentence, bounded, run_finding
from onnxray.running.inputs.trials import Trial, attempt
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import is_finite, is_float
from onnxray.running.node_names import node_in_words
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.client import MachineError, OutOfTimeError
from onnxray.running.session.slicing import SearchTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count
from onnxray.targets import Target, builtin_targets
from onnxray.targets.runtimes import (
    RUNTIME_TITLES,
    WEBGPU,
    provider_of,
    provider_options_of,
    runtime_of,
    target_of,
)
from onnxray.targets.spec import ORT_CPU_PREFIX

_MOST_TRIALS = 16
_SEARCH_SECONDS = 120
_MOST_EXCUSED_ERROR = 0.1
_NUDGE, _FLOAT16_NUDGE = 1e-6, 1e-3  # Of an input's usual size.
_OTHER_KERNELS_FACTOR = 3  # Two int8 engines round apart by about as much as each does from float.


class NoEngineError(Exception):
    """The target's engine cannot judge the result. The message is a sentence that says why."""


class NearTieError(NoEngineError):
    """The engine gives another answer, and rounding alone could explain the first difference."""


@dataclass(frozen=True)
class EngineFault:
    reason: str
    nodes: list[Node]  # Of the model that was tried, the likeliest first. Empty if none was found.
    has_answered: bool  # False if the engine refused the model, or failed on it.


@dataclass(frozen=True)
class Trying:
    """What came of one model on the engine."""

    run: Run
    fault: EngineFault | None = None
    notes: list[str] = field(default_factory=list)
    why_unverified: str | None = None  # It shows no fault, but does not prove the engine right either.


@contextmanager
def start_engine(target: Target, cpu: RuntimeProcess, scratch: Path, unconfined: bool) -> Iterator["Engine"]:
    """Raises NoEngineError if the target's engine, in a release that it describes, is not at hand."""
    described = _described(target)
    if described.id.startswith(ORT_CPU_PREFIX):
        process = cpu
    elif provider := provider_of(described.id):
        process = RuntimeProcess(
            cpu.runtime,
            cpu.limits,
            provider,
            provider_options_of(described.id),
            scratch,
            unconfined=unconfined,
        )
    elif (runtime := runtime_of(described.id)) in RUNTIME_TITLES and described.id in builtin_targets():
        process = RuntimeProcess(runtime, cpu.limits, scratch=scratch, unconfined=unconfined)
    else:
        raise NoEngineError(f"onnxray cannot run {target.id}.")
    with ExitStack() as stack:
        if process is not cpu:
            stack.enter_context(process).deadline = cpu.deadline
        try:
            identity = process.identify()
        except OutOfTimeError:
            raise
        except RuntimeFailure as failure:
            raise NoEngineError(as_sentence(bounded(failure.message))) from None
        if target_of(identity) != described.id:
            raise NoEngineError(f"{identity.in_words} is installed, which is another release.")
        yield Engine(identity, process, cpu)


def _described(target: Target) -> Target:
    """A team's target runs on its base's engine if it only narrows it. One that adds to it is another build."""
    base = builtin_targets().get(target.extends or "")
    if base is None or target.id in builtin_targets():
        return target
    is_same_build = (target.kind, target.version) == (base.kind, base.version)
    return base if is_same_build and target.ops.keys() <= base.ops.keys() else target


@dataclass(frozen=True)
class Engine:
    identity: Runtime
    process: RuntimeProcess
    cpu: RuntimeProcess

    @property
    def is_reference(self) -> bool:
        """Whether it is the ONNX Runtime that every fix is verified on."""
        return self.process is self.cpu

    def try_model(
        self, model: Model, folder: Path, trials: list[Trial], probes: list[Probe], int8_error: float | None
    ) -> Trying:
        """`int8_error` is what the fix's own quantization costs on the CPU. Raises NoEngineError."""
        staged = StagedModel(model, folder / "engine", self.process)
        staged.on_cpu = StagedModel(model, folder / "cpu", self.cpu)
        reference = CpuReference(staged)
        # An emulator can be too slow for a model, which must not cost the fix its result.
        self.process.deadline = self.cpu.deadline - self.cpu.seconds_left() / 2
        try:
            return _Try(self.identity, staged, reference, _most_varied(trials), int8_error).perform(probes)
        except OutOfTimeError:
            raise NoEngineError(f"{self.identity.in_words} ran out of time. {MORE_TIME}") from None
        except MachineError:
            raise
        except RuntimeFailure as failure:
            raise NoEngineError(as_sentence(bounded(read_failure(staged, failure).message))) from None
        finally:
            reference.close()


def _most_varied(trials: list[Trial]) -> list[Trial]:
    """Returns a few trials: first one for each set of sizes and flags, and then others."""
    kinds = {repr((trial.sizes.shapes, trial.flags)): trial for trial in reversed(trials)}
    return sorted(trials, key=lambda trial: trial not in kinds.values())[:_MOST_TRIALS]


class _Check(ReferenceCheck):
    int8_error: float | None = None

    @cached_property
    def _rounding(self) -> float:
        """The usual tolerance fits any quantized model, and would let a fix's own lose far more than its goal."""
        if self.int8_error is None:
            return super()._rounding
        return min(super()._rounding, max(FLOAT16_ROUNDING, _OTHER_KERNELS_FACTOR * self.int8_error))

    @property
    def gross_error(self) -> float:
        """The relative error that no noise should excuse."""
        return max(self._rounding, _MOST_EXCUSED_ERROR)

    def far_outputs(self, run: Run) -> list[OutputComparison]:
        outputs = [output for output in run.reference.outputs if not output.random] if run.reference else []
        return [
            output
            for output in outputs
            if is_beyond_tolerance(output, self._is_float(output), self.gross_error)
        ]


class _Try:
    def __init__(
        self,
        engine: Runtime,
        model: StagedModel,
        reference: CpuReference,
        trials: list[Trial],
        int8_error: float | None,
    ) -> None:
        self._engine = engine
        self._model = model
        self._reference = reference
        self._flow = Dataflow(model.report)
        self._run = Run(outcome="ran", runtime=engine)
        # Engines differ on what follows a NaN, which generated inputs can cause and real ones do not.
        self._trials = [trial for trial in trials if is_finite(reference.run(trial.feed))] or trials
        self._variations = Variations(self._flow, self._trials, (), model.report.summary.macs)
        self._check = _Check(model, reference, self._flow, self._trials, self._variations)
        self._check.int8_error = int8_error
        self._beyond_float16: str | None = None  # Says which probe a float16 device could not answer.

    def perform(self, probes: list[Probe]) -> Trying:
        """Raises RuntimeFailure only for what the model is not to blame for."""
        run, trial, does = self._run, self._trials[0], "refuses the result"
        try:
            with self._model.load(LoadOptions(thread_count())) as session:
                facts, does = session.facts(), "fails to run the result"
                for trial in self._trials:
                    session.run(trial.feed)
            run.precision = facts.precision
            if self._engine.provider and facts.placed is not None:
                run.provider_nodes = provider_nodes(facts.placed, self._model.names)
            wrong = self._check.add_to(run)
        except RuntimeFailure as failure:
            if failure.cause != "model" and (
                far := self._check.far_outputs(run)
            ):  # A second load met a limit.
                reason = (
                    f"{self._engine.in_words} gives other answers than ONNX Runtime: {describe_worst(far)}."
                )
                return Trying(run, EngineFault(reason, [], True))
            # WebGPU's software adapter lacks float16, and has smaller limits than any GPU.
            if failure.cause != "model" or (self._engine.emulated and target_of(self._engine) == WEBGPU):
                raise
            return Trying(run, self._failure(does, failure, trial))
        findings = {finding.code: finding for finding in run.findings}
        if failed := findings.get("fails_to_run"):
            nodes = [self._model.report.node(at.node_id) for at in failed.places if at.node_id is not None]
            return Trying(run, EngineFault(f"{self._engine.in_words}: {failed.message}", nodes, False))
        if mismatch := findings.get("runtime_mismatch"):
            return Trying(run, EngineFault(mismatch.message, self._blame(wrong) if wrong else [], True))
        far = self._check.far_outputs(run)
        if far and not findings:
            raise NoEngineError(
                f"{self._engine.in_words} runs it, but ONNX Runtime's own optimisations move the output "
                f'"{far[0].name}" too far to tell whether the engine is right.'
            )
        if fault := self._fault_on_probes(probes):
            return Trying(run, fault)
        if self._check.limit:
            raise self._stopped_by(self._check.limit, "other sizes")
        if cut_short := findings.get("cut_short"):
            raise NoEngineError(f"{cut_short.message} {MORE_TIME}")
        return Trying(run, None, [finding.message for finding in run.findings], self._why_unverified(far))

    def _why_unverified(self, far: list[OutputComparison]) -> str | None:
        engine = self._engine.in_words
        if far:
            return f"{engine} gives the right answers only in full precision, which is not its default."
        if unreached_values(self._model.on_cpu, self._trials):
            return f"A branch or loop never ran on {engine}. Give samples that take it."
        return self._beyond_float16

    def _stopped_by(self, limit: RuntimeFailure, what: str) -> NoEngineError:
        advice = f" {MORE_MEMORY}" if limit.cause == "memory" else ""
        return NoEngineError(f"{self._engine.in_words} was not checked on {what}. {limit.message}{advice}")

    def _fault_on_probes(self, probes: list[Probe]) -> EngineFault | None:
        """Unusual values magnify rounding, so only a gross error that no tie explains counts, in full precision.

        Raises NoEngineError if there is no fault, but a limit kept a probe from being judged.
        """
        judged = [(probe, expected) for probe in probes if is_finite(expected := self._expected(probe))]
        if not judged:
            return None
        with self._model.load(LoadOptions(thread_count(), full_precision=True)) as session:
            has_only_float16 = session.facts().precision == "float16"
            # Only a failure closes the session, and each failure ends in a fault or an error below.
            answers = [(*each, attempt(session, each[0].trial)) for each in judged if session.is_open]
        for probe, expected, tried in answers:
            if tried.failure and tried.failure.cause == "model":
                return self._failure(f"fails to run the result on {probe.what}", tried.failure, probe.trial)
            if not tried.outputs or not (far := self._gross_outputs(probe.trial, tried.outputs, expected)):
                continue
            if not any(each.mismatch for each in far) and self._is_unstable(probe.trial, expected, _NUDGE):
                continue
            reason = (
                f"{self._engine.in_words} gives other answers than ONNX Runtime on {probe.what}: "
                f"{describe_worst(far)}."
            )
            finding, names = run_finding("runtime_mismatch", reason), [output.name for output in far]
            wrong = WrongAnswer(
                finding, probe.trial, names, self._check.gross_error, self._variations.padding
            )
            search, nodes = self._search(wrong)
            if search.smallest and search.is_tie(is_coarse(self._model.report)):
                continue
            if not (has_only_float16 and self._needs_float32(probe.trial, expected, search)):
                return EngineFault(bounded(reason), nodes, True)
            where = f" at {node_in_words(nodes[0])}" if nodes else ""
            self._beyond_float16 = self._beyond_float16 or bounded(
                f"{reason} It computes only in float16, which does not suffice{where}."
            )
        for probe, _, tried in answers:
            if tried.failure:
                raise self._stopped_by(tried.failure, probe.what)
        return None

    def _expected(self, probe: Probe) -> Feed:
        try:
            return self._reference.run(probe.trial.feed)
        except NotComparableError as error:
            raise NoEngineError(f"{self._engine.in_words} was not checked on {probe.what}. {error}") from None

    def _needs_float32(self, trial: Trial, expected: Feed, search: FaultSearch) -> bool:
        """Returns whether float16's range or rounding explains a wrong answer, so that no other form would help."""
        if cut := search.smallest:
            floats = [each for each in (cut.example.feed | cut.example.expected).values() if is_float(each)]
            if any(
                np.abs(each).max(initial=0) > LARGEST_FLOAT["float16"] for each in floats
            ) or search.is_tie(True):
                return True
        return self._is_unstable(trial, expected, _FLOAT16_NUDGE)

    def _is_unstable(self, trial: Trial, expected: Feed, nudge: float) -> bool:
        """Returns whether the model itself magnifies a trace of noise there, as a normalised zero does."""
        feed, usual, generator = dict(trial.feed), self._trials[0].feed, np.random.default_rng(0)
        for name, item in trial.feed.items():
            if isinstance(item, np.ndarray) and is_float(item):
                noise = nudge * mean_magnitude(usual[name]) * generator.uniform(size=item.shape)
                feed[name] = np.asarray(item + noise, item.dtype)
        moved = self._reference.try_run(feed)
        return moved is not None and is_finite(moved) and bool(self._gross_outputs(trial, moved, expected))

    def _gross_outputs(self, trial: Trial, answer: Feed, expected: Feed) -> list[OutputComparison]:
        """An error must also be large beside the output's usual size, since these answers may be nearly zero."""
        comparer = OutputComparer(self._model.model, self._variations.padding)
        comparer.add(trial, answer, expected)
        judged = float_outputs(self._model.report) - outputs_with_ties(self._flow)
        usual, share = self._reference.run(self._trials[0].feed), self._check.gross_error

        def is_gross(output: OutputComparison) -> bool:
            if output.mismatch:
                return not (output.mismatch == "shape" and has_data_dependent_shapes(self._model.report))
            floor = share * mean_magnitude(usual[output.name])
            return (output.relative_error or 0) > share and (output.max_error or 0) > floor

        outputs = comparer.result(self._flow.random_outputs).outputs
        return [each for each in outputs if each.name in judged and not each.random and is_gross(each)]

    def _failure(self, does: str, failure: RuntimeFailure, trial: Trial) -> EngineFault:
        fault = read_failure(self._model, failure)
        reason = as_sentence(bounded(f"{self._engine.in_words} {does}: {fault.message}"))
        if fault.node:
            return EngineFault(reason, [fault.node], False)
        outputs = [port.name for port in self._model.report.summary.outputs]
        finding = run_finding("fails_to_run", reason)
        wrong = WrongAnswer(finding, trial, outputs, 0, self._variations.padding)
        return EngineFault(reason, self._search(wrong, complaint=fault.message)[1], False)

    def _blame(self, wrong: WrongAnswer) -> list[Node]:
        search, nodes = self._search(wrong)
        is_rounded = self._run.precision not in (None, "float32") or is_coarse(self._model.report)
        if nodes and outputs_with_ties(self._flow).issuperset(wrong.outputs) and search.is_tie(is_rounded):
            raise NearTieError(
                f"{self._engine.in_words} runs it, but a near tie in the inputs that were tried decides the output "
                f'"{wrong.outputs[0]}", so the answers could not be compared. Give samples with a clear answer.'
            )
        return nodes

    def _search(self, wrong: WrongAnswer, complaint: str | None = None) -> tuple[FaultSearch, list[Node]]:
        """With the engine's `complaint`, it seeks that failure and not a wrong answer."""
        seconds = min(self._model.process.seconds_left() / 3, _SEARCH_SECONDS)
        search = FaultSearch(
            self._model, self._flow, wrong, seconds, seeks_failure=complaint is not None, complaint=complaint
        )
        try:
            return search, search.find_nodes()
        except (SearchTimeError, OutOfTimeError):
            return search, []
