"""How often verdicts agree with real loads, on models that the facts were not drawn from.

python -m benchmarks.target_agreement_unseen [--misses] [--skip N] [--count N] [--runtime ID] [--exports] [MODEL...]

Without files, the models are the held-out node tests, restamped and mostly retyped. ONNX Runtime's facts were
fitted on those tests too, so score it with --probes.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from onnx import ModelProto

from benchmarks.harness import model_path
from onnxray.probing.runtime import CachedLoader, RuntimeLoader, UndecidedError
from onnxray.running.session.client import RuntimeProcess
from scripts.generate_probed_target import CACHE, PROBED
from tests.targets.agreement import Outcome
from tests.targets.unseen import held_out_models, outcomes, probes_with_stored_inputs

# Architectures of export_models.py that neither the probes nor the rules were developed on.
_UNSEEN_ARCHITECTURES = (
    *("efficientnet", "densenet", "squeezenet", "shufflenet", "convnext", "googlenet", "lraspp"),
    *("bert", "distilbert", "opt", "recurrent"),
)
_UNSEEN_EXPORTS = [
    *(f"{name}-{exporter}" for name in _UNSEEN_ARCHITECTURES for exporter in ("script", "dynamo")),
    "t5-script",  # The dynamo exporter fails on it.
]


def generated(
    loaders: dict[str, RuntimeLoader], models: Iterator[tuple[str, ModelProto]]
) -> Iterator[dict[str, Outcome]]:
    cached = {target: CachedLoader(loader, CACHE) for target, loader in loaders.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name, model in models:
            path.write_bytes(model.SerializeToString())
            refusals = {}
            for target, loader in cached.items():
                try:
                    refusals[target] = loader.outcome(model).refusal
                except UndecidedError as error:
                    refusals[target] = str(error)
            yield outcomes(name, path, refusals)


def files(loaders: dict[str, RuntimeLoader], paths: list[Path]) -> Iterator[dict[str, Outcome]]:
    for path in paths:
        refusals = {target: loader.refusal(path.absolute()) for target, loader in loaders.items()}
        yield outcomes(str(path), path, refusals)


def target_of(loader: RuntimeLoader) -> str:
    runtime = loader.runtime
    return runtime.name if runtime.name in PROBED else "ort-cpu-" + ".".join(runtime.version.split(".")[:2])


def print_table(results: dict[str, list[Outcome]]) -> None:
    print("| Target | Models | Load | Agreement | Falsely blocked | Falsely `runs` | `unknown` |")
    print("| --- |" + " ---: |" * 6)
    for target, found in results.items():
        wrong = [each.verdict for each in found if not each.agrees]
        counts = [len(found), sum(each.error is None for each in found)]
        misses = [str(wrong.count(verdict)) for verdict in ("blocked", "runs", "unknown")]
        cells = [
            f"`{target}`",
            *(f"{count:,}" for count in counts),
            f"{1 - len(wrong) / len(found):.1%}",
            *misses,
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--runtime", action="append", choices=[*PROBED, "onnxruntime"])
    parser.add_argument("--count", type=int, help="only this many of the node tests, drawn at random")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first so many that are drawn")
    parser.add_argument("--probes", action="store_true", help="take probes in place of the node tests")
    parser.add_argument("--misses", action="store_true", help="also list each disagreement")
    parser.add_argument("--exports", action="store_true", help="take PyTorch exports in their place")
    arguments = parser.parse_args()
    if arguments.exports:
        arguments.models += map(model_path, _UNSEEN_EXPORTS)
    results = defaultdict(list)
    drawn = probes_with_stored_inputs() if arguments.probes else held_out_models()
    models = islice(islice(drawn, arguments.skip, None), arguments.count)
    with ExitStack() as stack:
        processes = [stack.enter_context(RuntimeProcess(each)) for each in arguments.runtime or PROBED]
        loaders = {target_of(loader): loader for loader in (RuntimeLoader(each, 600) for each in processes)}
        for found in files(loaders, arguments.models) if arguments.models else generated(loaders, models):
            for target, outcome in found.items():
                results[target].append(outcome)
    print_table(results)
    for target, each in results.items() if arguments.misses else ():
        for miss in (outcome for outcome in each if not outcome.agrees):
            print(target, miss.name, miss.verdict, repr(miss.reason), repr(miss.error), sep="\t")


if __name__ == "__main__":
    main()
