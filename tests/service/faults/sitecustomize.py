"""On PYTHONPATH, this makes the analysis of a model misbehave as a note in its doc string says."""

import os
import signal
import sys
import time
from pathlib import Path


def _misbehave(content):
    folder = Path(os.environ["FAULTS_FOLDER"])
    if b"fault:hold" in content:
        (folder / f"held-{os.getpid()}").touch()
        while not (folder / "release").exists():
            time.sleep(0.02)
    if b"fault:segfault" in content:
        os.kill(os.getpid(), signal.SIGSEGV)
    if b"fault:memory" in content:
        bytearray(4 << 30)
    if b"fault:bug" in content:
        raise ZeroDivisionError


def _wrap_analysis():
    if child := sys.modules.get("onnxray_workers.kinds.analysis"):
        analyze_files = child.analyze_files

        def faulty(model, *arguments, **options):
            _misbehave(model.read_bytes())
            return analyze_files(model, *arguments, **options)

        child.analyze_files = faulty


def _hold_queue():
    """While a file `hold-QUEUES` exists, the jobs of the worker for those queues do not get past their start."""
    folder = Path(os.environ["FAULTS_FOLDER"])
    while "--queues" in sys.argv and (folder / f"hold-{sys.argv[-1]}").exists():
        (folder / f"held-{os.getpid()}").touch()
        time.sleep(0.02)


def _hold_latency():
    """While the file `hold-latency` exists, a run does not begin to measure its latency."""
    hold = Path(os.environ["FAULTS_FOLDER"], "hold-latency")
    if (measuring := sys.modules.get("onnxray.running.measuring")) and hold.exists():
        measure_latency = measuring.measure_latency

        def held(*arguments):
            while hold.exists():
                time.sleep(0.02)
            return measure_latency(*arguments)

        measuring.measure_latency = held


os.register_at_fork(after_in_child=_wrap_analysis)
os.register_at_fork(after_in_child=_hold_latency)
os.register_at_fork(after_in_child=_hold_queue)
