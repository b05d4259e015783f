"""Compare another runtime's outputs with ONNX Runtime's on the CPU, to catch a conversion that is wrong.

Two right answers differ by rounding. So an output is held to a tolerance for the model's types, widened to a
multiple of how far ONNX Runtime moves it by itself when its optimisations are off. Where the runtime chose a
narrower type, it is asked again in full precision before it is blamed.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from onnxray.report.findings import Finding, Place
from onnxray.report.runs import Comparison, OutputComparison, Run, WorstInputs
from onnxray.running.checks.consistency import (
    FLOAT16_ROUNDING,
    FLOAT32_ROUNDING,
    LEAST_AGREEMENT,
    NEGLIGIBLE,
    NOISE_FACTOR,
    QUANTIZED_ROUNDING,
    describe_worst,
    worst_first,
)
from onnxray.running.compare.changed_samples import ChangedRow
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.varied import VariedComparison, has_data_dependent_shapes
from onnxray.running.compare.versions import ComparedModel, NotComparableError
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_TIME, run_finding
from onnxray.running.float16 import computes_in_float16
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import Variations
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count

_GROSS_FACTOR = 10  # This many tolerances, or half the output's norm, make an error of a warning.
_MOST_TRIALS = 16
_FURTHER_LOADS = 2


class CpuReference(ComparedModel):
    """The head itself, on ONNX Runtime's CPU provider."""

    def __init__(self, head: StagedModel) -> None:
        super().__init__(head.on_cpu, head.model)
        self.name = "ONNX Runtime on the CPU"
        self.rounds_float16 = False  # Other runtimes widen it too, and would be blamed for that.

    @cached_property
    def has_same_files(self) -> bool:
        return False  # It has, but that is no reason not to run it.


@dataclass(frozen=True)
class WrongAnswer:
    """A `runtime_mismatch` that shows in every load, and what it takes to see it again."""

    finding: Finding
    trial: Trial
    outputs: list[str]
    tolerance: float
    padding: Padding


def is_beyond_tolerance(output: OutputComparison, is_float: bool, tolerance: float) -> bool:
    if output.mismatch:
        return True
    if not is_float and (output.agreement or 0) >= LEAST_AGREEMENT:
        return False
    if output.relative_error is None:  # Strings.
        return True
    return (output.max_error or 0) > NEGLIGIBLE and output.relative_error > tolerance


class ReferenceCheck:
    def __init__(
        self,
        head: StagedModel,
        reference: CpuReference,
        flow: Dataflow,
        trials: list[Trial],
        variations: Variations,
    ) -> None:
        self._head = head
        self._reference = reference
        self._flow = flow
        self._trials = trials[:_MOST_TRIALS]
        self._variations = variations
        self._failure: Finding | None = None  # On a variation that only the reference runs.
        self._worst_trial = trials[0]
        self.changed_rows: list[ChangedRow] = []
        self.limit: RuntimeFailure | None = None  # That kept the engine from a variation.
        self._dtypes = {port.name: port.dtype or "" for port in head.report.summary.outputs}

    def add_to(self, run: Run) -> WrongAnswer | None:
        """Sets `run.reference`, and adds any finding. Raises NotComparableError or RuntimeFailure."""
        self._reference.session()
        run.reference = self._measure(self._head, LoadOptions(thread_count()), run)
        if self._failure:
            run.findings.append(self._failure)
        _clear_declarations(run.findings, run.reference)
        differing = self._beyond_tolerance(run.reference.outputs, lambda _: self._rounding)
        if differing:
            differing = self._beyond_tolerance(differing, self._tolerance)
        if not differing:
            return None
        runtime = self._head.process.identify().in_words
        varies = False
        if run.precision != "float32":
            in_full = self._differing_in_a_new_load(full_precision=True)
            varies = not in_full and run.precision is None and self._varies_between_loads()
            if not in_full and not varies:
                run.findings.append(_precision_finding(runtime, run.precision, differing))
                return None
            differing = in_full or differing
        finding = self._mismatch_finding(runtime, differing, varies, run.reference.worst_inputs)
        run.findings.append(finding)
        if varies:  # A cut with the right answer would then prove nothing.
            return None
        names = [output.name for output in differing]
        tolerance = min(map(self._tolerance, names))
        return WrongAnswer(finding, self._worst_trial, names, tolerance, self._variations.padding)

    def _differing_in_a_new_load(self, full_precision: bool) -> list[OutputComparison]:
        measured = self._measure(self._head, LoadOptions(thread_count(), full_precision=full_precision))
        return self._beyond_tolerance(measured.outputs, self._tolerance)

    def _varies_between_loads(self) -> bool:
        """Precision is the cause only if the default is wrong in every load, and full precision in none."""
        return any(
            not self._differing_in_a_new_load(full_precision=False)
            or self._differing_in_a_new_load(full_precision=True)
            for _ in range(_FURTHER_LOADS)
        )

    def _measure(self, model: StagedModel, options: LoadOptions, run: Run | None = None) -> Comparison:
        """The measurement that decides is given the `run`, which it tells if time runs short. Others only explain."""
        comparer = OutputComparer(model.model, self._variations.padding)
        reserve = model.process.seconds_left() * (0.4 if run else 0.8)
        with model.load(options) as session:
            for count, trial in enumerate(self._trials, 1):
                expected: Feed = self._reference.run(trial.feed)
                comparer.add(trial, session.run(trial.feed), expected)
                if count < len(self._trials) and model.process.seconds_left() < reserve:
                    if run:
                        message = (
                            f"There was time to compare only {count} cases with ONNX Runtime on the CPU."
                        )
                        run.findings.append(run_finding("cut_short", message, MORE_TIME))
                    break
            varied = VariedComparison(model, self._reference, self._variations, lambda: model.load(options))
            comparison = varied.add_to(comparer.result(self._flow.random_outputs), session)
        self._failure = self._failure or varied.failure
        if run:
            self.limit = varied.limit
            run.findings += varied.findings_of_limits()
            self.changed_rows = varied.changed_rows or comparer.changed_rows
        if model is self._head:
            self._worst_trial = (
                varied.worst.trial if varied.worst else comparer.worst_trial or self._worst_trial
            )
        return comparison

    @cached_property
    def _rounding(self) -> float:
        if self._head.report.structure.quantization.scheme:
            return QUANTIZED_ROUNDING
        return FLOAT16_ROUNDING if computes_in_float16(self._head.report) else FLOAT32_ROUNDING

    @cached_property
    def _noise(self) -> dict[str, float]:
        """The relative error of each output between ONNX Runtime with and without its optimisations."""
        with suppress(RuntimeFailure, NotComparableError):
            plain = self._measure(self._head.on_cpu, LoadOptions(thread_count(), optimise=False))
            return {output.name: output.relative_error or 0 for output in plain.outputs}
        return {}

    def _tolerance(self, name: str) -> float:
        return max(self._rounding, self._rounding_of_device, NOISE_FACTOR * self._noise.get(name, 0))

    @cached_property
    def _rounding_of_device(self) -> float:
        """An NPU computes in float16 even when it is asked for full precision."""
        if not self._head.process.identify().provider:
            return 0
        with self._head.load(LoadOptions(thread_count(), full_precision=True)) as session:
            return FLOAT16_ROUNDING if session.facts().precision == "float16" else 0

    def _beyond_tolerance(
        self, outputs: Iterable[OutputComparison], tolerance: Callable[[str], float]
    ) -> list[OutputComparison]:
        """Returns the outputs that differ by more than rounding explains, the worst first."""

        def differs(output: OutputComparison) -> bool:
            if output.mismatch:
                return output.mismatch != "missing" or self._failure is None
            is_float = self._is_float(output)
            # The tolerance may take a run to work out, so it is asked for only if it matters.
            return is_beyond_tolerance(output, is_float, 0) and is_beyond_tolerance(
                output, is_float, tolerance(output.name)
            )

        differing = [output for output in outputs if not output.random and differs(output)]
        return worst_first(differing)

    def _is_float(self, output: OutputComparison) -> bool:
        return "float" in self._dtypes[output.name]

    def _is_gross(self, output: OutputComparison) -> bool:
        """A tie can change an index, and what a threshold lets through, so neither is proof of a fault."""
        if has_data_dependent_shapes(self._head.report):
            return False
        if output.mismatch:
            return True
        tolerance = self._tolerance(output.name)
        # However noisy the model, an answer that is further off than zeros would be is no rounding.
        gross = min(max(min(_GROSS_FACTOR * tolerance, 0.5), 2 * tolerance), 1)
        return self._is_float(output) and (output.relative_error or 0) > gross

    def _mismatch_finding(
        self, runtime: str, differing: list[OutputComparison], varies: bool, worst: WorstInputs | None
    ) -> Finding:
        where = f", on {worst.variation}" if worst and worst.variation and not differing[0].mismatch else ""
        return run_finding(
            "runtime_mismatch",
            f"{runtime} runs the model, but its outputs differ from those of ONNX Runtime on the CPU: "
            f"{describe_worst(differing)}{where}."
            + (" Its answer changes from one load to the next, and is sometimes right." if varies else ""),
            "Do not ship it on this runtime until you know which is right.",
            [Place(output.name) for output in differing],
            "error" if any(map(self._is_gross, differing)) else "warning",
        )


def _clear_declarations(findings: list[Finding], reference: Comparison) -> None:
    """Removes the finding that blames an output's declaration, where it is the engine that gives another shape."""
    misshapen = {output.name for output in reference.outputs if output.mismatch == "shape"}
    findings[:] = [
        each
        for each in findings
        if each.code != "output_mismatch" or not {place.name for place in each.places} <= misshapen
    ]


def _precision_finding(runtime: str, precision: str | None, differing: list[OutputComparison]) -> Finding:
    is_large = any(output.mismatch or (output.relative_error or 0) > FLOAT16_ROUNDING for output in differing)
    return run_finding(
        "reduced_precision",
        f"On this machine {runtime} computes in {precision or 'reduced precision'} by default, which moves the "
        f"answer from that of ONNX Runtime on the CPU: {describe_worst(differing)}. In full precision the two agree.",
        "If that is too much, have the runtime keep full precision where you deploy it.",
        [Place(output.name) for output in differing],
        "warning" if is_large else "info",
    )
