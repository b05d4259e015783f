"""Whether ten times the size costs about ten times as much, in weights, samples, nodes, parts and versions.

Every figure is CPU time, with that of the runtime's process or of all the service's processes.
`python -m benchmarks.scaling samples service` measures only those parts.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import onnxray
from benchmarks.harness import Row, cpu_seconds, model_path, peak_memory, scratch
from benchmarks.synthetic import bundle_folder, chain_model, decoder_model, keyword_spotter
from onnxray.text.units import format_bytes
from tests.support.stack import ONNXRAY, Stack, ok

_MOST_GROWTH = 12
_MOST_MEMORY = 2.4e9
_MOST_PAGE_SECONDS = 0.5  # A twentieth of a core, since an open page fetches itself every 10 s.
_REQUESTS = 5
_RUN_POLICY = {"run": {"outputs": {"min_cosine": 0.9}}}
_POLICY = "baseline: auto\nlimits: {file_bytes: {max_increase: 10%}}\nforbid: [breaking_change]\n"

_RELEASE, _VERSION = "/bundles/b{0}/versions/2", "/models/n{0}/versions/2"
_OF_VERSION = "", "/changes", "/size", "/modules", "/nodes", "/weights", "/compatibility"

Costs = dict[str, float]  # CPU seconds, by the work's name.


def rows(names: Sequence[str] = ()) -> Iterator[Row]:
    for name in names or _PARTS:
        with scratch() as folder:
            yield from _PARTS[name](folder)


def _growth(sizes: str, small: Costs, large: Costs, most_seconds: float | None = None) -> Iterator[Row]:
    goal = f"at most {_MOST_GROWTH} times" + (f", and {most_seconds} s" if most_seconds else "")
    for work, seconds in large.items():
        ratio = seconds / max(small[work], 0.001)
        is_met = ratio <= _MOST_GROWTH and seconds <= (most_seconds or seconds)
        figures = f"{seconds:.3f} s", f"a tenth: {small[work]:.3f} s", f"{ratio:.1f} times"
        yield Row(f"`{work}`, {sizes}", *figures, goal, is_met)


def _call_costs(base: Path, head: Path, *names: str, samples: Path | None = None) -> Costs:
    fix = partial(onnxray.fix, base, base.with_name("fixed.onnx"), samples=samples)
    calls: dict[str, Callable[[], object]] = {
        "analyze": lambda: onnxray.analyze(head),
        "diff": lambda: onnxray.diff(base, head),
        "check": lambda: _require(onnxray.check(head, base, _RUN_POLICY, samples=samples).passed),
        "run": lambda: _require(onnxray.run(head, samples, against=base).against),
        "fix": lambda: _require(fix().outcome == "fixed"),
        "fix int8": lambda: _require(fix(int8=True).outcome == "fixed"),
    }
    costs = {name: cpu_seconds(calls[name]) for name in names}
    base.with_name("fixed.onnx").unlink(missing_ok=True)
    return costs


def _require(result: object) -> None:
    assert result, "The call did not do the whole work."


def _pair(folder: Path, write: Callable[..., Path], *size: int) -> tuple[Path, Path]:
    return write(folder / "base.onnx", *size), write(folder / "head.onnx", *size, gain=1.1)


def _commands(folder: Path) -> Iterator[Row]:
    """What whole commands cost, with their start."""
    pairs = {
        "a keyword spotter of 1 MB": _pair(folder, keyword_spotter),
        "Piper": (model_path("piper-ljspeech"), model_path("piper-john")),
    }
    for name, (base, head) in pairs.items():
        fix = ("fix", head, "-o", folder / base.with_suffix(".fixed.onnx").name)
        for words in (("analyze", head), ("diff", base, head), ("check", head), ("run", head), fix):
            must_exit_0 = words[0] != "diff"  # It exits 1 if the models differ.
            command = partial(
                subprocess.run, [*ONNXRAY, *words], check=must_exit_0, stdout=subprocess.DEVNULL
            )
            yield Row(f"`onnxray {words[0]}`, {name}", f"{cpu_seconds(command):.2f} s", "", "", "", None)


def _samples(folder: Path) -> Iterator[Row]:
    pair, rng, costs = _pair(folder, keyword_spotter), np.random.default_rng(0), []
    _call_costs(*pair, "check", "fix")  # For the imports.
    (samples := folder / "samples").mkdir()
    for count in (100, 1000):
        for index in range(count):
            np.savez(samples / f"{index}.npz", features=rng.standard_normal((1, 1, 49, 10), np.float32))
        costs.append(_call_costs(*pair, "check", "fix int8", samples=samples))
    yield from _growth("1,000 samples", *costs)


def _nodes(folder: Path) -> Iterator[Row]:
    calls = "analyze", "diff", "run", "fix"
    costs = [_call_costs(*_pair(folder, chain_model, count), *calls) for count in (300, 3000)]
    yield from _growth("3,000 nodes", *costs)


def _weights(folder: Path) -> Iterator[Row]:
    costs = []
    for layers in (2, 20):
        base, head = _pair(folder, decoder_model, layers)
        peaks: list[int] = []
        command = [*ONNXRAY, "run", head, "--against", base, "--timeout", "3600"]
        seconds = cpu_seconds(lambda: peaks.extend(peak_memory(command)), with_own=False)  # noqa: B023
        costs.append(_call_costs(base, head, "analyze", "diff") | {"onnxray run --against": seconds})
    yield from _growth("a decoder of 1 GB", *costs)
    own, resident = peaks
    figures = format_bytes(resident), f"without mapped files: {format_bytes(own)}", ""
    yield Row("Peak memory of that comparison", *figures, "2.4 GB", resident <= _MOST_MEMORY)


def _service(folder: Path) -> Iterator[Row]:
    (policy := folder / "policy.yaml").write_text(_POLICY)
    with Stack(folder, sweep_seconds=30) as stack:
        pushes, bundles, models, histories = [], [], [], []
        for size in (1, 10):
            for gain in (1, 2):
                parts = bundle_folder(folder / f"b{size}-{gain}", 6 * size, gain=gain)
                words = (
                    "push",
                    str(parts),
                    "--bundle",
                    f"b{size}",
                    "--policy",
                    str(policy),
                    "--url",
                    stack.url,
                )
                seconds = _service_seconds(stack, lambda: stack.run(*words).check_returncode())  # noqa: B023
                stack.upload(f"n{size}", chain_model(folder / "chain.onnx", 1000 * size, gain=gain))
            pushes.append({"onnxray push --bundle": seconds})
            of_release = [f"/api/v1{_RELEASE}{tail}" for tail in ("", "/verdict")]
            bundles.append(_page_costs(stack, size, ["/bundles/b{0}", _RELEASE, *of_release]))
            for number in range(4 * size):
                stack.upload(f"h{size}", chain_model(folder / "chain.onnx", 20, gain=1 + number))
            for model in (f"n{size}", f"h{size}"):
                ok(stack.request("PUT", f"/models/{model}/policy", data=_POLICY), 200, 201)
            pages = [*(_VERSION + tail for tail in _OF_VERSION), "/diff?base=n{0}@1&head=n{0}@2"]
            models.append(_page_costs(stack, size, pages))
            histories.append(_page_costs(stack, size, ["/", "/models/h{0}"]))
    yield from _growth("60 parts", *pushes)
    for sizes, costs in (("60 parts", bundles), ("10,000 nodes", models), ("40 versions", histories)):
        yield from _growth(sizes, *costs, _MOST_PAGE_SECONDS)


def _results(folder: Path) -> Iterator[Row]:
    """The routes and pages of a run against a baseline, and of a fix."""
    costs = []
    with Stack(folder, run="on", sweep_seconds=30) as stack:
        for size in (1, 10):
            for gain in (1, 1.1):
                stack.upload(
                    f"n{size}", chain_model(folder / "chain.onnx", 200 * size, gain=gain), run="false"
                )
            version, ids = _VERSION.format(size), {}
            for kind, body in (("runs", {"against": f"n{size}@1"}), ("fixes", {})):
                ended = stack.request("POST", f"{version}/{kind}?wait=300", json=body, timeout=310)
                ids[kind] = ok(ended, 201)["id"]
            run, fix = (f"{_VERSION}/{kind}/{number}" for kind, number in ids.items())
            pages = [_VERSION, f"{_VERSION}/runs", run, fix]
            routes = [f"/api/v1{path}" for path in (run, f"{run}/profile", fix)]
            costs.append(_page_costs(stack, size, pages + routes))
    small, large = costs
    same_names = dict(zip(large, small.values(), strict=True))  # The ids differ.
    yield from _growth("2,000 nodes", same_names, large, _MOST_PAGE_SECONDS)


def _page_costs(stack: Stack, size: int, paths: Sequence[str]) -> Costs:
    def fetch(path: str, count: int) -> None:
        for _ in range(count):
            stack.request("GET", stack.url + path.format(size)).raise_for_status()

    costs = {}
    for path in paths:
        fetch(path, 1)  # It may compile a template, or compute what is then stored.
        costs[f"GET {path.format('')}"] = _service_seconds(stack, partial(fetch, path, _REQUESTS)) / _REQUESTS
    return costs


def _service_seconds(stack: Stack, action: Callable[[], object]) -> float:
    def used() -> float:
        return sum(sum(each.cpu_times()[:4]) for each in psutil.Process(stack.supervisor.pid).children(True))

    before = used()
    action()
    return used() - before


_PARTS: Mapping[str, Callable[[Path], Iterator[Row]]] = {
    "commands": _commands,
    "samples": _samples,
    "nodes": _nodes,
    "weights": _weights,
    "service": _service,
    "results": _results,
}

if __name__ == "__main__":
    for row in rows(sys.argv[1:]):
        print(row.what, row.ours, row.beside, row.result, row.met, sep=" | ", flush=True)
