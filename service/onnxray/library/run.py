"""`onnxray.run`: run a model, and compare it with another or with expected outputs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxray import running
from onnxray.library.errors import ArgumentError, FailedError, argument_errors
from onnxray.library.results import Shown
from onnxray.library.sources import (
    Dims,
    ModelFile,
    ModelSource,
    SamplesSource,
    Shapes,
    Values,
    Workspace,
    input_sizes,
    run_limits,
    task_choice,
)
from onnxray.render.run import comparison_in_words, run_blocks
from onnxray.report import runs
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Profile
from onnxray.running import RUNTIMES, Model, RunLimits, RuntimeProcess
from onnxray.running.runtimes import DEFAULT_RUNTIME
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.samples import SamplesError, check_fit, describe_samples
from onnxray.text.blocks import Block
from onnxray.text.schema import one_of
from onnxray.text.units import plural


class Run(Shown, runs.Run, dict=True, gc=True):
    name = "model"
    if TYPE_CHECKING:
        profile: Profile | None = None  # The time by node, operator and module.
    else:
        profile = None  # An annotation would make it a field.

    @property
    def passed(self) -> bool:
        """Whether the model ran with no error finding, which is when the command exits 0."""
        return self.outcome == "ran" and not any(finding.severity == "error" for finding in self.findings)

    def raise_for_status(self) -> None:
        """Raises an AssertionError that says what is wrong, unless the run has `passed`."""
        __tracebackhide__ = True  # For pytest.
        if not self.passed:
            raise FailedError(str(self))

    def outline(self) -> list[Block]:
        return run_blocks(self, self.name, self.profile)

    def _gist(self) -> str:
        clauses = [f"{self.name} {(self.outcome or '').replace('_', ' ')}"]
        if comparison := self.against or self.expected:
            clauses.append(comparison_in_words(comparison))
        errors = [finding.code for finding in self.findings if finding.severity == "error"]
        return "; ".join([*clauses, ", ".join(errors) or plural(len(self.findings), "finding")])


def run(
    model: ModelSource,
    samples: SamplesSource = None,
    *,
    against: ModelSource | None = None,
    task: str | None = None,
    runtime: str = DEFAULT_RUNTIME,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    unconfined: bool = False,
    reproducer: Path | str | None = None,
    dims: Dims = None,
    shapes: Shapes = None,
    values: Values = None,
    timeout: float = RunLimits.seconds,
    memory: int | str = RunLimits.memory_bytes,
) -> Run:
    """Runs the model in a process of its own, and reports its outputs, latency and faults.

    `samples` holds inputs by name, and perhaps the outputs that they should give; without it, inputs are
    generated. `against` is a model to compare with. A model that fails is a result, and not an exception.
    If another runtime or provider refuses the model, fails on it or answers wrongly, a small model that shows it is
    written to the folder `reproducer`. `unconfined` gives the runtime all your rights, for a driver that needs them.
    """
    sizes, limits = input_sizes(dims, shapes, values), run_limits(timeout, memory)
    with argument_errors(ValueError):
        runtime = one_of(RUNTIMES, "runtime", runtime)
    chosen_task = task_choice(task)
    options = {key: str(value) for key, value in (provider_options or {}).items()}
    # The runtime's process starts while the models are analysed.
    with (
        Workspace() as workspace,
        RuntimeProcess(runtime, limits, provider, options, unconfined=unconfined) as process,
    ):
        if options or not process.is_reference:
            with argument_errors(RuntimeFailure):
                process.identify()
        file = workspace.model(model)
        base_file = None if against is None else workspace.model(against, "base")
        process.start_early(file.path, base_file.path if base_file else None)
        head = replace(_opened(file, workspace, sizes), name=file.name_beside(base_file), task=chosen_task)
        base = None
        if base_file:
            base = replace(_opened(base_file, workspace, sizes), name=base_file.name_beside(file))
        samples_path = workspace.samples(samples)
        _check_arguments(head, samples_path, sizes)
        folder = None if reproducer is None else _reproducer_folder(Path(reproducer), process)
        result = running.run_model(
            head, against=base, samples=samples_path, sizes=sizes, process=process, reproducer=folder
        )
    return Run.of(result.run, name=head.name, profile=result.profile)


def _reproducer_folder(folder: Path, process: RuntimeProcess) -> Path:
    if process.is_reference:
        message = "A reproducer needs a runtime or a provider to compare with ONNX Runtime on the CPU."
        raise ArgumentError(message, "--reproducer")
    with argument_errors(OSError, option="--reproducer"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ArgumentError(f"{folder} is not empty. Name a new or an empty folder.", "--reproducer")
    return folder


def _opened(file: ModelFile, workspace: Workspace, sizes: InputSizes) -> Model:
    with file.reading():
        return running.open_model(file.path, workspace.new_folder(), InputSizes(sizes.dims, sizes.shapes))


def _check_arguments(model: Model, samples: Path | None, sizes: InputSizes) -> None:
    summary = model.report.summary
    for finding in model.report.findings:
        if finding.code == "unknown_dim":
            raise ArgumentError(f"{finding.message} {finding.advice}")
    with argument_errors(ValueError, option="--value"):
        running.check_values(summary.inputs, sizes.values)
    with argument_errors(SamplesError, option="--samples"):
        if samples:
            check_fit(describe_samples(samples), summary.inputs, summary.outputs)
