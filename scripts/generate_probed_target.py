"""Write the target `openvino`, `tract`, `mnn`, `ncnn`, `opencv-4` or `ort-qnn` by probing the installed runtime.

    python -m scripts.generate_probed_target tract
    python -m scripts.generate_probed_target tract mnn --operator STFT --operator com.microsoft::Gelu
    python -m scripts.generate_probed_target openvino --other-cpu

For `opencv-4`, put a folder with opencv-python-headless 4 on PYTHONPATH if release 5 is installed.
It leaves out the held-out node tests. An operator that no probe reaches stays as the file has it, by name.
With --operator, only the facts of those operators change, which is for a change to the probes and not to the runtime.
With --other-cpu, nothing is learnt: a failure that does not hold on this machine gets a doubt. Every fit keeps those,
and the failures with `advice`, which are written from whole models that failed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from onnxray.modelfile.editing import all_nodes
from onnxray.probing.runtime import CachedLoader, RuntimeLoader
from onnxray.probing.seeds import Seed, all_seeds
from onnxray.probing.target import probe_target
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.running.session.client import RuntimeProcess
from onnxray.targets.catalog import DATA, builtin_targets
from onnxray.targets.definition.parsing import as_definition, one_per_line
from onnxray.targets.runtimes import provider_of, runtime_of, target_of
from onnxray.targets.spec import Entry, Source, Target, operator_key, short_name
from scripts.doubts import with_cpu_doubts, with_doubts_of
from scripts.held_out import family, held_out_families

PROBED = ("openvino", "tract", "mnn", "ncnn", "opencv-4", "ort-qnn")
CACHE = Path(__file__).parent.parent / ".tools" / "probes"
_LISTING_ONLY_PROBED = ("ncnn", "opencv-4")  # They have no list of operators but what the probes show.

Facts = dict[str, tuple[Entry, ...]]


def loader_for(target_id: str, process: RuntimeProcess, seconds: float = 60) -> RuntimeLoader:
    loader = RuntimeLoader(process, seconds)
    if target_of(loader.runtime) != target_id:
        sys.exit(f"{target_id} does not describe {loader.identity}, which is what is installed.")
    return loader


def probed_target(target_id: str, seeds: list[Seed], operators: set[str]) -> Target:
    """Returns the built-in target with new facts on these operators or, if there are none, on all."""
    stored = builtin_targets()[target_id]
    with RuntimeProcess(runtime_of(target_id), provider=provider_of(target_id)) as process:
        loader = loader_for(target_id, process)
        blank, cached = loader.blank_target(), CachedLoader(loader, CACHE, seeds, stored.converter_runtime)
        if not operators:
            source = Source(stored.source and stored.source.repo, package=f"PyPI {loader.identity}")
            base = replace(
                stored, version=blank.version, source=source, caveats=(*blank.caveats, *stored.caveats[1:])
            )
            if target_id in _LISTING_ONLY_PROBED:
                base = replace(base, ops={})
            target = probe_target(base, seeds, cached, _show_progress)
        elif blank.version == stored.version:
            chosen = [seed for seed in seeds if operators & _operators_in(seed)]
            found = probe_target(stored, chosen, cached, _show_progress, blames_types=False)
            target = _with_facts_of(stored, found, operators)
        else:
            sys.exit(f"The target describes {target_id} {stored.version}, so probe all of {blank.version}.")
    target = with_doubts_of(stored, target)
    # In a complete list, an operator that is left out needs no failure.
    return replace(target, failures={key: each for key, each in target.failures.items() if key in target.ops})


def rechecked_target(target_id: str, seeds: list[Seed]) -> Target:
    """Returns the built-in target with a doubt on each failure that this machine's CPU does not share."""
    stored = builtin_targets()[target_id]
    with RuntimeProcess(runtime_of(target_id)) as process:
        loader = loader_for(target_id, process)
        if loader.runtime.version != stored.version:
            sys.exit(f"The target describes {target_id} {stored.version}, so install that to compare CPUs.")
        # The usual cache may have come along from the machine of the fit.
        with tempfile.TemporaryDirectory() as folder:
            return with_cpu_doubts(stored, seeds, CachedLoader(loader, Path(folder)))


def _operators_in(seed: Seed) -> set[str]:
    return {f"{node.domain or DEFAULT_DOMAIN}::{node.op_type}" for node in all_nodes(seed.model)}


def _with_facts_of(stored: Target, found: Target, operators: set[str]) -> Target:
    def merged(old: Facts, new: Facts) -> Facts:
        kept = {key: entries for key, entries in old.items() if key not in operators}
        return dict(sorted((kept | {key: new[key] for key in operators & new.keys()}).items()))

    ops, failures = merged(stored.ops, found.ops), merged(stored.failures, found.failures)
    return replace(found, ops=ops, failures=failures, probes=stored.probes)


def _show_progress(done: int, total: int) -> None:
    if done % 1000 == 0 or done == total:
        print(f"Tried {done:,} of {total:,} models.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=PROBED)
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--operator", action="append", default=[], metavar="NAME", help="probe only this one")
    part.add_argument("--other-cpu", action="store_true", help="try the failures on 16-bit floats again")
    arguments = parser.parse_args()
    operators = set(map(operator_key, arguments.operator))
    seeds = all_seeds()
    if unknown := operators.difference(*map(_operators_in, seeds)):
        parser.error(f"there is no probe for {short_name(min(unknown))}")
    for target_id in arguments.targets:
        held_out = held_out_families(seeds, target_id)
        kept = [seed for seed in seeds if family(seed.name) not in held_out]
        target = (
            rechecked_target(target_id, kept)
            if arguments.other_cpu
            else probed_target(target_id, kept, operators)
        )
        (DATA / f"{target_id}.json").write_text(one_per_line(as_definition(target)) + "\n")
        print(f"Wrote {target_id} {target.version}, with {len(target.ops)} operators.")


if __name__ == "__main__":
    main()
