"""How often verdicts agree with the real runtime, on models that the facts were not drawn from.

python -m benchmarks.target_agreement_unseen [--misses] [--skip N] [--count N] [--runtime ID] [--stored] [MODEL...]
python -m benchmarks.target_agreement_unseen --provider QNN --torch practice

Without files, the models are the held-out node tests, restamped and mostly retyped. ONNX Runtime's facts were
fitted on those tests too, so score it with --probes, and QNN with --torch. On ncnn, OpenCV and QNN a model must also
run, and its answer must not be wrong. The other targets were fitted on loads, and are scored on them.

On those three, a model that loads and whose answer cannot be judged is undecided, and is no part of the shares.
It still counts as falsely blocked if the verdict said that it would be refused.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np
from onnx import ModelProto

from benchmarks.harness import model_path
from benchmarks.torch_operators import Half, operator_seeds
from onnxray.probing.runtime import CachedLoader, NothingLeftError, RuntimeLoader, UndecidedError
from onnxray.probing.runtime import Outcome as RealOutcome
from onnxray.probing.seeds import Seed, all_seeds
from onnxray.running.runtimes.base import Feed
from onnxray.running.runtimes.ports import read_ports
from onnxray.running.session.client import RuntimeProcess
from onnxray.targets.runtimes import provider_of, runtime_of, target_of
from scripts.generate_probed_target import CACHE, PROBED
from scripts.held_out import quarter_of
from tests.targets.agreement import Outcome
from tests.targets.unseen import held_out_exports, held_out_models, outcomes, probes_with_stored_inputs

# Architectures of export_models.py that no rule was developed on, but for ncnn's patterns.
_UNSEEN_ARCHITECTURES = (
    *("efficientnet", "densenet", "squeezenet", "shufflenet", "convnext", "googlenet", "lraspp"),
    *("bert", "distilbert", "opt", "recurrent"),
)
_UNSEEN_EXPORTS = [
    *(f"{name}-{exporter}" for name in _UNSEEN_ARCHITECTURES for exporter in ("script", "dynamo")),
    "t5-script",  # The dynamo exporter fails on it.
]
_FITTED_ON_ANSWERS = ("ncnn", "opencv-4", "ort-qnn")


def generated(
    loaders: dict[str, RuntimeLoader], models: Iterator[tuple[str, ModelProto]], seeds: list[Seed]
) -> Iterator[dict[str, Outcome]]:
    """The `seeds` hold the models' inputs."""
    cached = {
        target: CachedLoader(loader, CACHE, seeds if target in _FITTED_ON_ANSWERS else ())
        for target, loader in loaders.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name, model in models:
            path.write_bytes(model.SerializeToString())
            refusals, fell_back, undecided = {}, [], []
            for target, loader in cached.items():
                try:
                    outcome = loader.outcome(model)
                    refusals[target] = failure_of(outcome)
                    undecided += [target] * is_undecided(outcome, target)
                    fell_back += [target] * outcome.fell_back
                except NothingLeftError:
                    refusals[target] = None
                except UndecidedError as error:
                    refusals[target] = str(error)
            yield outcomes(name, path, refusals, fell_back, undecided)


def files(loaders: dict[str, RuntimeLoader], paths: list[Path]) -> Iterator[dict[str, Outcome]]:
    for path in paths:
        failures, fell_back, undecided = {}, [], []
        for target, loader in loaders.items():
            inputs = plain_inputs(path) if target in _FITTED_ON_ANSWERS else None
            outcome = loader.outcome(path.absolute(), inputs)
            failures[target] = failure_of(outcome)
            undecided += [target] * is_undecided(outcome, target)
            fell_back += [target] * outcome.fell_back
        yield outcomes(str(path), path, failures, fell_back, undecided)


def plain_inputs(path: Path) -> Feed:
    """Noise for floats and ones for integers. A dynamic first axis has length 1, and any other 64."""
    random = np.random.default_rng(0)
    inputs = {}
    for port in read_ports(str(path)).inputs:
        shape = [size or (64 if axis else 1) for axis, size in enumerate(port.shape or ())]
        array = random.normal(size=shape) if "float" in port.dtype else np.ones(shape)
        inputs[port.name] = np.asarray(array, port.dtype)
    return inputs


def failure_of(outcome: RealOutcome) -> str | None:
    return "The answer is wrong." if outcome.answer == "wrong" else outcome.refusal


def is_undecided(outcome: RealOutcome, target: str) -> bool:
    return target in _FITTED_ON_ANSWERS and outcome.refusal is None and outcome.answer == "undecided"


def print_table(results: dict[str, list[Outcome]]) -> None:
    print("| Target | Models | Undecided | Work | Agreement | Falsely blocked | Falsely `runs` | `unknown` |")
    print("| --- |" + " ---: |" * 7)
    for target, drawn in results.items():
        found = [each for each in drawn if each.is_evidence]
        wrong = [each.verdict for each in found if not each.agrees]
        counts = [len(drawn), len(drawn) - len(found), sum(each.error is None for each in found)]
        too_harsh, unknown = sum(each.falsely_blocked for each in found), wrong.count("unknown")
        misses = map(str, (too_harsh, len(wrong) - too_harsh - unknown, unknown))
        cells = [
            f"`{target}`",
            *(f"{count:,}" for count in counts),
            f"{1 - len(wrong) / len(found):.1%}" if found else "none",
            *misses,
        ]
        print(f"| {' | '.join(cells)} |")


def drawn_models(
    arguments: argparse.Namespace, target: str, seeds: list[Seed]
) -> Iterator[tuple[str, ModelProto]]:
    if arguments.torch:
        drawn = ((seed.name, seed.model) for seed in seeds)
    elif arguments.probes:
        drawn = probes_with_stored_inputs()
    else:
        drawn = held_out_exports(target) if arguments.stored else held_out_models(target)
    yield from islice(islice(drawn, arguments.skip, None), arguments.count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    runtimes = [runtime_of(each) for each in PROBED if not provider_of(each)]
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--runtime", action="append", choices=[*runtimes, "onnxruntime"])
    parser.add_argument("--provider", choices=["QNN"], help="score its delegate, and no runtime")
    parser.add_argument("--count", type=int, help="only this many of the node tests, drawn at random")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first so many that are drawn")
    parser.add_argument("--probes", action="store_true", help="take probes in place of the node tests")
    parser.add_argument(
        "--stored", action="store_true", help="store all inputs but the first, and retype none"
    )
    parser.add_argument("--torch", choices=get_args(Half), help="take that half of PyTorch's operator tests")
    parser.add_argument("--misses", action="store_true", help="also list each disagreement")
    parser.add_argument("--exports", action="store_true", help="take PyTorch exports in their place")
    arguments = parser.parse_args()
    if arguments.exports:
        arguments.models += map(model_path, _UNSEEN_EXPORTS)
    elif arguments.provider and not (arguments.torch or arguments.models):
        parser.error("QNN was probed with every node test, so give --torch, --exports or models")
    seeds = list(operator_seeds(arguments.torch)) if arguments.torch else all_seeds()
    results = defaultdict(list)
    with ExitStack() as stack:
        chosen = ["onnxruntime"] if arguments.provider else arguments.runtime or runtimes
        processes = [
            stack.enter_context(RuntimeProcess(each, provider=arguments.provider)) for each in chosen
        ]
        by_quarter = defaultdict(dict)
        for loader in (RuntimeLoader(each, 600 if arguments.models else 60) for each in processes):
            if target := target_of(loader.runtime):
                by_quarter[quarter_of(target)][target] = loader
            else:
                print(f"No target describes {loader.identity}.")
        for loaders in by_quarter.values():
            models = drawn_models(arguments, next(iter(loaders)), seeds)
            for found in (
                files(loaders, arguments.models) if arguments.models else generated(loaders, models, seeds)
            ):
                for target, outcome in found.items():
                    results[target].append(outcome)
    print_table(results)
    for target, each in results.items() if arguments.misses else ():
        for miss in (outcome for outcome in each if outcome.is_evidence and not outcome.agrees):
            print(target, miss.name, miss.verdict, repr(miss.reason), repr(miss.error), sep="\t")


if __name__ == "__main__":
    main()
