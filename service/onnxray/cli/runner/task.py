"""One run in a process of its own: python -m onnxray.cli.runner.task FOLDER PARENT_PID

It reads the task from the folder and writes the outcome there. It has no token and makes no request. The runner
analyses the files itself, so the web process never has to decode a large report for it.
"""

import contextlib
import io
import resource
import signal
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec

from onnxray.lifetime import end_with_parent
from onnxray.report import ModelError
from onnxray.report.base import Record
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runners import LARGEST_REPRODUCER_BYTES, JobModel, JobOutcome, RunnerJob
from onnxray.report.runs import NotTriedCause, Run, RunError, Runtime

TASK_FILE, OUTCOME_FILE = "task.json", "outcome.json"
_BEST_COMPRESSION = 8


class Engine(Record):
    """How this runner runs models. Only `runtime` is sent to the service."""

    runtime: Runtime
    provider_options: dict[str, str]  # With the values that `runtime` hides.
    unconfined: bool
    memory_bytes: int


class Task(Record):
    job: RunnerJob
    paths: dict[str, str]  # Where each file is, by its digest.
    engine: Engine


def not_tried(reason: str, cause: NotTriedCause) -> JobOutcome:
    return JobOutcome(Run(outcome="not_tried", error=RunError(reason, cause=cause)))


def _perform(task: Task, folder: Path) -> JobOutcome:
    # The runner itself imports this module too, and should not hold onnx.
    from onnxray.analysis import analyze_files
    from onnxray.running import Model, RunLimits, run_model

    def opened(model: JobModel) -> Model:
        path = Path(task.paths[model.model.sha256])
        data = {file.path: Path(task.paths[file.sha256]) for file in model.data}
        analysis = analyze_files(path, data, InputSizes(model.dims, model.shapes, model.values))
        return Model(path, data, analysis.report, model.name)

    job, reproducer = task.job, folder / "reproducer"
    try:
        head, base = opened(job.head), opened(job.against) if job.against else None
    except ModelError as error:
        return not_tried(f"The runner could not read the model. {error.message}", "setup")
    except MemoryError:
        return not_tried("Reading the model needs more memory than the runner has.", "unsupported")
    result = run_model(
        replace(head, task=job.task),
        against=base,
        samples=Path(task.paths[job.samples.sha256]) if job.samples else None,
        samples_name=job.samples.path if job.samples else None,
        sizes=InputSizes(job.dims, job.shapes, job.values),
        limits=RunLimits(job.run_seconds, task.engine.memory_bytes),
        scratch=folder,
        seeks_attribute=job.seeks_attribute,
        reproducer=reproducer,
        runtime=task.engine.runtime.name,
        provider=task.engine.runtime.provider,
        provider_options=task.engine.provider_options,
        unconfined=task.engine.unconfined,
    )
    return JobOutcome(result.run, result.profile, result.changed_samples, _zipped(reproducer))


def _zipped(reproducer: Path) -> bytes | None:
    """Returns None unless the reproducer is whole and small enough to keep. Its script is written last."""
    from onnxray.running.reproducer import SCRIPT_NAME

    if not (reproducer / SCRIPT_NAME).exists():
        return None
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(reproducer.iterdir()):
            if path.stat().st_size > _BEST_COMPRESSION * LARGEST_REPRODUCER_BYTES:
                return None
            archive.write(path, path.name)
    return content.getvalue() if content.tell() <= LARGEST_REPRODUCER_BYTES else None


def main(folder: Path, parent: int) -> None:
    end_with_parent(parent, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")  # If the machine runs out, the runner lives on.
    task = msgspec.json.decode((folder / TASK_FILE).read_bytes(), type=Task)
    (folder / OUTCOME_FILE).write_bytes(msgspec.json.encode(_perform(task, folder)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
