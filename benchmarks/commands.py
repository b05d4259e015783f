"""Whole commands on a plain install, in turns beside a peer or an earlier commit, over five models.

To add a row, write a context manager that gives the two sides' `Turn`s for a model, and list it in `_CONTESTS`.
`python -m benchmarks.commands check push` times only those rows.
"""

import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fixing_cleaning import onnxslim_program
from benchmarks.harness import HOME, RELEASE, ROOT, Row, environment, model_path, release_folder, scratch
from onnxray.gate import STARTER_POLICY
from tests.support.servers import eventually
from tests.support.stack import Stack

_MODELS = {
    "SqueezeNet": "squeezenet-script",
    "MobileNetV2": "mobilenetv2-script",
    "MiniLM": "minilm",
    "ResNet-50": "resnet50-script",
    "Swin-T": "swin-script",
}
_MOST_ROUNDS = 3
_SECONDS_FOR_A_MODEL = 8  # In one row. No further round starts after that.
_INPUT_SCRIPT = 'import numpy\n\ndef load_data():\n    yield dict(numpy.load("samples.npz"))\n'
# Polygraphy draws histograms of each tensor that fails, which takes time. With these options none does.
_COSINES_ALONE = ["--compare", "cosine_similarity", "--cosine-similarity-threshold", "-1"]
# An installed package has its bytecode, and unbuffered output would slow Polygraphy's many lines.
_VARIABLES = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "ONNXRAY_"))
}
_VARIABLES |= {"ORT_DISABLE_TELEMETRY": "1", "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}

Command = Sequence[str | Path]
Turn = Callable[[], float]  # Does one side's work once, and returns its seconds.


class Case(NamedTuple):
    name: str
    model: Path
    folder: (
        Path  # The commands' working folder. It holds one input as samples.npz, and inputs.py for Polygraphy.
    )


Sides = Callable[[Case], tuple[Turn, Turn]]  # Ours, and the other's.


class Contest(NamedTuple):
    what: str
    other: str
    sides: Callable[[], AbstractContextManager[Sides]]
    least_speed: float | None  # The goal for the other's time over ours, as a geometric mean.


def rows(names: Sequence[str] = ()) -> list[Row]:
    found = []
    with scratch() as folder:
        cases = [_case(name, folder / name) for name in _MODELS]
        for contest in (_CONTESTS[name] for name in names or _CONTESTS):
            with contest.sides() as sides:
                found += _rows_of(contest, {case.name: _in_turns(*sides(case)) for case in cases})
    return found


def _in_turns(ours: Turn, theirs: Turn) -> tuple[float, float]:
    end, rounds = time.monotonic() + _SECONDS_FOR_A_MODEL, []
    while not rounds or (len(rounds) < _MOST_ROUNDS and time.monotonic() < end):
        rounds.append((ours(), theirs()))
    own, other = zip(*rounds, strict=True)
    return statistics.median(own), statistics.median(other)


def _rows_of(contest: Contest, seconds: dict[str, tuple[float, float]]) -> list[Row]:
    def row(name: str, ours: float, theirs: float, goal: float | None = None) -> Row:
        figures = f"{ours:.2f} s", f"{contest.other}: {theirs:.2f} s", _in_words(theirs / ours)
        is_met = None if goal is None else theirs >= goal * ours
        return Row(f"{contest.what}, {name}", *figures, _in_words(goal) if goal else "", is_met)

    means = map(statistics.geometric_mean, zip(*seconds.values(), strict=True))
    by_model = [row(name, *pair) for name, pair in seconds.items()]
    return [*by_model, row("geometric mean", *means, contest.least_speed)]


def _in_words(speed: float) -> str:
    return f"{speed:.2f}× as fast" if speed >= 1 else f"{1 / speed:.2f}× as long"


def _perform(case: Case, commands: Sequence[Command], proof: str) -> float:
    """Returns the commands' seconds. Some exit 1 by design, so the last must print `proof` of the whole work."""
    log, start = case.folder / "printed.txt", time.perf_counter()
    for command in commands:
        with log.open("wb") as file:
            subprocess.run(command, cwd=case.folder, env=_VARIABLES, stdout=file, stderr=subprocess.STDOUT)
    seconds, printed = time.perf_counter() - start, log.read_text()
    if proof not in printed or "cut_short" in printed:
        raise AssertionError(f"{commands[-1]} did not do the whole work:\n{printed[-2000:]}")
    return seconds


# The programs


@cache
def _onnxray() -> Path:
    """Today's command, as `pip install` of the checkout gives it with no constraints."""
    python = environment("plain", str(ROOT))
    # pip builds a folder's package anew each time, and takes any dependency that has changed.
    subprocess.run([python, "-m", "pip", "install", "--quiet", ROOT], check=True, env=_VARIABLES)
    return _warmed(python.with_name("onnxray"))


@cache
def _earlier_onnxray() -> Path:
    return _warmed(environment(f"plain-{RELEASE}", str(release_folder())).with_name("onnxray"))


@cache
def _polygraphy() -> Path:
    script = "from importlib.metadata import version as v; print(*(f'{n}=={v(n)}' for n in ('onnx', 'onnxruntime')))"
    shared = subprocess.check_output([_onnxray().with_name("python"), "-c", script], text=True).split()
    return _warmed(
        environment("polygraphy", "polygraphy==0.53.6", "colored", *shared).with_name("polygraphy")
    )


def _warmed(program: Path) -> Path:
    """Brings its libraries into the page cache."""
    subprocess.run(
        [program.with_name("python"), "-c", "import onnx, onnxruntime"], env=_VARIABLES, check=True
    )
    subprocess.run([program, "run", "--help"], env=_VARIABLES, check=True, capture_output=True)
    return program


def _polygraphy_turn(case: Case, head: Path, options: Command = (), comparison: Command = ()) -> Turn:
    """The two commands of its example "Comparing Across Runs"."""
    program, options = _polygraphy(), ["--onnxrt", "--data-loader-script", "inputs.py", *options]
    save = [program, "run", case.model, *options, "--save-outputs", "outputs.json"]
    compare = [program, "run", head, *options, "--load-outputs", "outputs.json", *comparison]
    return partial(_perform, case, [save, compare], "Accuracy Summary")


# The models


def _case(name: str, folder: Path) -> Case:
    folder.mkdir()
    np.savez(folder / "samples.npz", **_inputs(name, seed=0))
    (folder / "inputs.py").write_text(_INPUT_SCRIPT)
    return Case(name, model_path(_MODELS[name]), folder)


def _inputs(name: str, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    if name != "MiniLM":
        return {"image": random.standard_normal((1, 3, 224, 224), np.float32)}
    ids = random.integers(1000, 30_000, (1, 32))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _exported_again(case: Case) -> Path:
    """Returns a copy that computes the same and has other bytes, so that nothing can be skipped or reused."""
    path = case.folder / "head.onnx"
    path.unlink(missing_ok=True)
    shutil.copyfile(case.model, path)
    with path.open("ab") as file:
        file.write(b"\x32\x10" + os.urandom(8).hex().encode())  # The model's doc_string.
        file.flush()
        os.fsync(file.fileno())  # So that no timed command competes with the writing.
    return path


def _int8(case: Case) -> Path:
    """The published int8 MiniLM, or ONNX Runtime's static quantization."""
    if case.name == "MiniLM":
        return model_path("minilm-int8")
    path = HOME / "models" / f"{case.model.stem}-qdq.onnx"
    if not path.exists():
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

        class Reader(CalibrationDataReader):
            feeds = iter([_inputs(case.name, seed) for seed in range(1, 5)])

            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(self.feeds, None)

        logging.disable(logging.WARNING)
        options = {"per_channel": True, "activation_type": QuantType.QUInt8, "reduce_range": True}
        quantize_static(case.model, case.folder / "int8.onnx", Reader(), **options)
        shutil.move(case.folder / "int8.onnx", path)
    return path


# The rows


@contextmanager
def _check() -> Iterator[Sides]:
    """Ours draws its own inputs, and varies their sizes. Polygraphy compares the outputs on one input."""

    def sides(case: Case) -> tuple[Turn, Turn]:
        head = _exported_again(case)
        (case.folder / "outputs.yaml").write_text("run: {outputs: {min_cosine: 0.99}}")
        command = [_onnxray(), "check", head, "--baseline", case.model, "--policy", "outputs.yaml"]
        return partial(_perform, case, [command], "Passed"), _polygraphy_turn(case, head)

    yield sides


@contextmanager
def _push() -> Iterator[Sides]:
    """Each side has a service of its own, as `onnxray serve` starts it, and a baseline there."""

    def push(program: Path, stack: Stack, case: Case) -> float:
        options = ["--model", case.name.lower(), "--url", stack.url, "--policy", "starter.yaml"]
        seconds = _perform(case, [[program, "push", _exported_again(case), *options]], "Passed against")
        latest = f"/models/{case.name.lower()}/versions/latest/runs/latest"
        eventually(lambda: stack.get(latest, wait=60)["status"] == "ended")  # It would slow the other side.
        return seconds

    def sides(case: Case) -> tuple[Turn, Turn]:
        (case.folder / "starter.yaml").write_text(STARTER_POLICY)
        ours, theirs = (partial(push, program, stack, case) for program, stack in services.items())
        for stack in services.values():
            stack.upload(case.name.lower(), case.model, run="false")
        return ours, theirs

    defaults = {"run": "on", "workers": None, "web_processes": None, "sweep_seconds": None}
    with scratch() as folder, ExitStack() as running:
        services = {
            program: running.enter_context(
                Stack(folder / str(number), command=[program], environment={"PYTHONPATH": ""}, **defaults)
            )
            for number, program in enumerate((_onnxray(), _earlier_onnxray()))
        }
        yield sides


@contextmanager
def _suspects(proof: str, *options: str) -> Iterator[Sides]:
    """`options` go before the float model. Polygraphy marks every tensor as an output."""

    def sides(case: Case) -> tuple[Turn, Turn]:
        head = _int8(case)
        (case.folder / "exact.yaml").write_text("run: {outputs: {max_relative_error: 0}}")
        command = [_onnxray(), *options, case.model, head, "--samples", "samples.npz"]
        theirs = _polygraphy_turn(case, head, ["--onnx-outputs", "*"], _COSINES_ALONE)
        return partial(_perform, case, [command], proof), theirs

    yield sides


@contextmanager
def _cleaning() -> Iterator[Sides]:
    """onnxslim runs with its defaults, so it does not compare the result with the original."""
    onnxslim = onnxslim_program()
    subprocess.run([onnxslim, "--help"], env=_VARIABLES, check=True, capture_output=True)

    def sides(case: Case) -> tuple[Turn, Turn]:
        ours, theirs = (
            [_onnxray(), "fix", case.model, "-o", "clean.onnx"],
            [onnxslim, case.model, "slim.onnx"],
        )
        return partial(_perform, case, [ours], "Verified"), partial(_perform, case, [theirs], "Elapsed Time")

    yield sides


@contextmanager
def _quantizing() -> Iterator[Sides]:
    def sides(case: Case) -> tuple[Turn, Turn]:
        arguments = ["fix", case.model, "-o", "int8.onnx", "--int8", "--min-cosine", "0.99"]
        ours, theirs = (
            partial(_perform, case, [[program, *arguments]], "Verified")
            for program in (_onnxray(), _earlier_onnxray())
        )
        return ours, theirs

    yield sides


_CONTESTS = {
    "clean": Contest("The verified clean-up", "onnxslim, unverified", _cleaning, 1.5),
    "int8": Contest("`fix --int8 --min-cosine 0.99`", f"commit {RELEASE}", _quantizing, 2),
    "check": Contest("`check` with a rule on outputs", "Polygraphy", _check, 1 / 2),
    "push": Contest("`push` with the starter policy", f"commit {RELEASE}", _push, 2),
    # Only `run` also measures the latency, its ratio and a profile.
    "run": Contest(
        "`run` of int8 against float",
        "Polygraphy's cosines",
        partial(_suspects, "| Suspect", "run", "--against"),
        4,
    ),
    "suspects": Contest(
        "`check` that fails int8 against float, and names suspects",
        "Polygraphy's cosines",
        partial(_suspects, "adds an error of", "check", "--policy", "exact.yaml", "--baseline"),
        4,
    ),
}

if __name__ == "__main__":
    for each in rows(sys.argv[1:]):
        print(each.what, each.ours, each.beside, each.result, each.goal, sep=" | ")
