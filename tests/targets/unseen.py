"""Models that the probed targets never saw, and their verdicts set against real loads."""

import random
import tempfile
from pathlib import Path

import onnx

from onnxray.analysis import analyze
from onnxray.probing import edits
from onnxray.probing.probes import is_valid, probes_of
from onnxray.probing.seeds import Seed, all_seeds
from scripts.held_out import family, held_out_families
from tests.support.node_cases import node_cases
from tests.targets.agreement import Outcome
from tests.targets.corpus import TYPES, Variant, is_retypable, own_opset


def held_out_models(target=None):
    """Yields the held-out node tests in every pairing of a float type with an opset that is not their own."""
    pairings = [
        Variant(case, dtype, opset)
        for case in _held_out_cases(target)
        for dtype in ([None, *TYPES] if is_retypable(case) else [None])
        for opset in range(7, 27)
        if own_opset(case) not in (None, opset)
    ]
    return _valid_in_random_order(pairings)


def held_out_exports(target=None):
    """Yields the held-out node tests as exporters write them, with all inputs but the first stored, at each opset."""
    seeds = all_seeds()
    held_out = held_out_families(seeds, target)
    pairings = [(seed, opset) for seed in seeds if family(seed.name) in held_out for opset in range(7, 27)]
    random.Random(1).shuffle(pairings)
    for seed, opset in pairings:
        names = [port.name for port in seed.model.graph.input]
        model = edits.restamped(edits.with_constants(seed.model, seed.values, names[1:]), opset)
        if edits.opset_of(model) and is_valid(model):
            yield f"{seed.name}-{opset}", model


def _held_out_cases(target):
    held_out = held_out_families((Seed(case.name, case.model, {}) for case in node_cases()), target)
    return [case for case in node_cases() if family(case.name) in held_out]


def _valid_in_random_order(chosen):
    random.Random(1).shuffle(chosen)
    with tempfile.TemporaryDirectory() as folder:
        for variant in chosen:
            model = onnx.load(variant.save(Path(folder)))
            if is_valid(model):
                yield variant.name, model


def probes_with_stored_inputs():
    """Yields probes in a seeded random order. ONNX Runtime's facts were fitted on none with a stored input."""
    models = {model.SerializeToString(): model for model in probes_of(all_seeds()) if model.graph.initializer}
    chosen = list(models.values())
    random.Random(1).shuffle(chosen)
    for model in chosen:
        yield model.graph.name, model


def outcomes(name, path, refusals, fell_back=(), undecided=()):
    """For each target in `refusals`, its verdict beside the runtime's refusal, which is None for a load."""
    entries = {entry.target: entry for entry in analyze(path).compatibility}
    found = {}
    for target, refusal in refusals.items():
        entry = entries[target]
        is_refused = any(issue.is_refusal and issue.code != "wrong_answer" for issue in entry.issues)
        found[target] = Outcome(
            name,
            entry.verdict,
            entry.issues[0].reason if entry.issues else None,
            refusal,
            target in fell_back,
            is_refused or target not in undecided,
        )
    return found
