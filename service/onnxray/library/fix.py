"""`onnxray.fix`: write a fixed and verified copy of a model."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from onnxray import fixing, running
from onnxray.fixing import DEFAULT_LIMITS, OptionsError
from onnxray.library.errors import ArgumentError, FailedError, argument_errors
from onnxray.library.results import Shown
from onnxray.library.sources import (
    Dims,
    FilePath,
    ModelSource,
    SamplesSource,
    Shapes,
    Workspace,
    input_sizes,
    run_limits,
    task_choice,
)
from onnxray.render.fix import fix_blocks, qualifiers
from onnxray.report import fixes
from onnxray.report.fixes import INT8_MODES, FixOptions, Int8Mode, check_options
from onnxray.running import RuntimeProcess
from onnxray.samples import SamplesError
from onnxray.targets import load_target
from onnxray.text.blocks import Block
from onnxray.text.cleaning import clean_text
from onnxray.text.schema import one_of
from onnxray.text.units import plural


class Fix(Shown, fixes.Fix, dict=True, gc=True):
    name = "model"
    written = "the result"  # The names of the files that were written.

    def raise_for_status(self) -> None:
        """Raises an AssertionError that says what is in the way, unless the result was written."""
        __tracebackhide__ = True  # For pytest.
        if self.outcome != "fixed":
            raise FailedError(str(self))

    def outline(self) -> list[Block]:
        return fix_blocks(self, self.name, self.written)

    def _gist(self) -> str:
        if self.outcome == "fixed":
            return f"wrote {self.written}, with {plural(len(self.changes), 'change')}{qualifiers(self)}"
        return " ".join([f"{self.name} was not fixed.", *(obstacle.reason for obstacle in self.obstacles)])


def fix(
    model: ModelSource,
    out: FilePath,
    *,
    target: FilePath | None = None,
    dims: Dims = None,
    shapes: Shapes = None,
    float16: bool = False,
    int8: bool = False,
    int8_mode: str | None = None,
    repair: bool = False,
    min_cosine: float | None = None,
    min_kept: float | None = None,
    max_accuracy_drop: float | None = None,
    samples: SamplesSource = None,
    task: str | None = None,
    timeout: float = DEFAULT_LIMITS.seconds,
    memory: int | str = DEFAULT_LIMITS.memory_bytes,
    unconfined: bool = False,
) -> Fix:
    """Writes a cleaned, rewritten or quantized copy of the model to `out`, verified by running both.

    If the goal cannot be met, nothing is written and `obstacles` says why. The model itself is never changed.
    `unconfined` gives the target's engine all your rights, for a driver that needs them.
    """
    output, sizes, limits = Path(out), input_sizes(dims, shapes), run_limits(timeout, memory)
    options = FixOptions(
        dims=sizes.dims,
        shapes=sizes.shapes,
        float16=float16,
        int8=int8,
        min_cosine=min_cosine,
        min_kept=min_kept,
        max_accuracy_drop=max_accuracy_drop,
        repair=repair,
        task=task_choice(task),
    )
    with argument_errors(ValueError):
        options.int8_mode = cast(Int8Mode, one_of(INT8_MODES, "int8 mode", int8_mode)) if int8_mode else None
        check_options(options)
        chosen = None if target is None else load_target(os.fspath(target))
    with Workspace() as workspace, ExitStack() as stack:
        file, samples_path = workspace.model(model), workspace.samples(samples)
        _check_output(output, [file.path, samples_path, Path(target) if target else None])
        # The runtimes start while the steps are imported and the model is analysed.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".onnxray-", dir=output.parent))
        process = stack.enter_context(RuntimeProcess(limits=limits, scratch=Path(scratch)))
        process.start_early(file.path, file.path)
        with file.reading():
            opened = running.open_model(file.path, workspace.new_folder())
        with argument_errors(OptionsError, SamplesError):
            result = fixing.fix_model(
                opened,
                options,
                output.parent,
                name=output.name,
                target=chosen,
                samples=samples_path,
                process=process,
                unconfined=unconfined,
            )
    written = " and ".join(clean_text(str(path)) for path in (output, *result.data.values()))
    return Fix.of(result.fix, name=opened.name, written=written)


def _check_output(output: Path, sources: list[Path | None]) -> None:
    # Unlike pathlib, os.path raises nothing for a name that is too long.
    if not output.name or not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK | os.X_OK):
        raise ArgumentError(f"{output.parent} is not a folder that can be written to.")
    if os.path.exists(output) and any(each and each.exists() and output.samefile(each) for each in sources):
        raise ArgumentError(f"{output} is read by this fix, and is never changed. Choose another name.")
