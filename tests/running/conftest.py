import itertools

import msgspec
import numpy as np
import onnx
import pytest

from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.running import RuntimeProcess, open_model, run_model, timing


@pytest.fixture(scope="session")
def process():
    """One runtime for the tests that do not harm it, since starting one takes longer than they do."""
    with RuntimeProcess() as started:
        yield started


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_RATIO_SECONDS", 0.05)


@pytest.fixture
def stored(tmp_path):
    """Saves a ModelProto and returns its `Model`."""
    numbers = itertools.count()

    def store(proto, name=None, **sizes):
        path = tmp_path / (name or f"model-{next(numbers)}.onnx")
        onnx.save(proto, path)
        return open_model(path, tmp_path, InputSizes(**sizes))

    return store


@pytest.fixture
def result_of(stored, process, tmp_path):
    """Runs a ModelProto, and checks what holds for every run. `samples` may be a dict or a list of them."""
    numbers = itertools.count()

    def run(proto, against=None, samples=None, cut_short=False, **options):
        model = stored(proto) if isinstance(proto, onnx.ModelProto) else proto
        base = stored(against, "base.onnx") if isinstance(against, onnx.ModelProto) else against
        if isinstance(samples, dict | list):
            cases, samples = samples, tmp_path / f"samples-{next(numbers)}"
            samples.mkdir()
            for number, case in enumerate([cases] if isinstance(cases, dict) else cases):
                np.savez(samples / f"case{number}.npz", **case)
        scratch = tmp_path / "scratch"
        scratch.mkdir(exist_ok=True)
        shared = {} if "limits" in options else {"process": process}
        sizes = InputSizes(*(options.pop(kind, {}) for kind in ("dims", "shapes", "values")))
        result = run_model(
            model, against=base, samples=samples, sizes=sizes, scratch=scratch, **shared, **options
        )

        encoded = msgspec.json.encode(result.run)
        assert msgspec.json.decode(encoded, type=Run) == result.run  # A NaN would come back as None.
        assert str(tmp_path).encode() not in encoded and b"onnxray_" not in encoded
        assert b"unexpected" not in encoded
        assert not any(scratch.iterdir())
        assert cut_short or "cut_short" not in [finding.code for finding in result.run.findings]
        return result

    return run


@pytest.fixture
def run_of(result_of):
    return lambda *arguments, **options: result_of(*arguments, **options).run
