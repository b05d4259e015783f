"""What a caller gives to a run and gets back, and the machine that the run is on."""

import contextlib
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxray.report import Report
from onnxray.report.changed_samples import ChangedSamples
from onnxray.report.runs import Machine, Profile, Run, TaskChoice

TRIES = 2  # Of a run whose runtime crashes or whose machine fails. Each has the whole time limit.


@dataclass(frozen=True)
class Model:
    """A model's files, which may lie anywhere under any name, and its analysis."""

    path: Path
    data: Mapping[str, Path]  # Each data file's name, and where it is.
    report: Report
    name: str  # As a comparison shows it.
    task: TaskChoice | None = None  # What it decides, if the user said so.


@dataclass(frozen=True)
class RunLimits:
    seconds: float = 300  # For the whole run, comparison included.
    memory_bytes: int = 8 * 2**30  # For the runtime's process.


@dataclass(frozen=True)
class RunResult:
    run: Run
    profile: Profile | None
    changed_samples: ChangedSamples | None = None


def this_machine() -> Machine:
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Machine(platform.system(), platform.machine(), _processor(), os.cpu_count(), memory_bytes)


def _processor() -> str | None:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None
