"""What every benchmark shares. A benchmark is a module with `rows() -> list[Row]`."""

import io
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.real_models import REAL_MODELS, real_model

ROOT = Path(__file__).resolve().parent.parent
# Exported models and the peers' environments are kept here between runs.
HOME = Path(os.environ.get("ONNXRAY_BENCH_DIR") or ROOT / ".bench")
RELEASE = "4958c1b"  # The commit that today's speed is held against.


@dataclass(frozen=True)
class Row:
    what: str
    ours: str
    beside: str
    result: str
    goal: str
    met: bool | None  # None where there is no goal to meet.


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def cpu_seconds(action: Callable[[], object], *, with_own: bool = True) -> float:
    """The CPU time of the processes that the action starts and waits for, and perhaps of this one."""

    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime + (time.process_time() if with_own else 0)

    before = used()
    action()
    return used() - before


def median_seconds(action: Callable[[], object], runs: int = 5) -> float:
    return statistics.median(timed(action) for _ in range(runs))


@contextmanager
def scratch() -> Iterator[Path]:
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        yield Path(folder)


def peak_rss(command: Sequence[str | Path]) -> int:
    """The most bytes that the command's process ever had resident."""
    # A child's peak starts at its parent's, so a small process stands between.
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", between, *command])) * 1024


def peak_memory(command: Sequence[str | Path]) -> tuple[int, int]:
    """Returns the most that the command and its children held together, without and with mapped files."""
    own = resident = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = [each.memory_info() for each in (process, *process.children(recursive=True))]
                own = max(own, sum(each.rss - each.shared for each in memory))
                resident = max(resident, sum(each.rss for each in memory))
            time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return own, resident


def environment(name: str, *requirements: str) -> Path:
    """The Python of a virtual environment of its own, for packages that conflict with ours or are huge."""
    folder = HOME / name
    if not (folder / "installed").exists():
        subprocess.run(["python3", "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def release_folder() -> Path:
    """Unpacks the commit RELEASE, and returns its folder."""
    folder = HOME / f"release-{RELEASE}"
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder, filter="data")
    return folder


def release_source() -> dict[str, str]:
    """Returns the variables with which a new process imports the commit RELEASE in place of today's code."""
    folder = release_folder()
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in ("service", "workers"))}


def onnx_tool_command(path: Path, **dims: int) -> list[str | Path]:
    """The command that loads, infers and profiles the model with onnx-tool."""
    sizes = [f"{name}={size}" for name, size in dims.items()]
    python = environment("onnx-tool", "onnx-tool==1.0.1")
    return [python, ROOT / "benchmarks" / "peer_onnx_tool.py", path, *sizes]


def torch_python() -> Path:
    return environment(
        "torch", *"torch torchvision transformers timm onnx onnxruntime onnxscript expecttest".split()
    )


def model_path(name: str) -> Path:
    """A published model of REAL_MODELS, or an export such as "resnet50-script" or "swin-dynamo"."""
    if name in REAL_MODELS:
        return Path(real_model(name))
    path = HOME / "models" / f"{name}.onnx"
    if not path.exists():
        subprocess.run([torch_python(), ROOT / "benchmarks" / "export_models.py", path], check=True)
    return path
