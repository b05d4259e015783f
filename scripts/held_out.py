"""Which of ONNX's node tests the built-in targets are never probed with, so that they can be scored on them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from onnxray.probing.probes import operator_of
from onnxray.probing.seeds import Seed

_ONE_IN = 4
# Once the probes or the rules are changed in the light of a score's misses, raise this to draw other tests.
_DRAW = 2
# These were developed on the other three quarters, and this one's misses have been read. No draw is unseen now.
_QUARTERS: dict[str | None, int] = {"ncnn": 2, "opencv-4": 2}
_PROBED_WITH_ALL = ("ort-qnn",)  # It is scored on `benchmarks.torch_operators` instead.


def family(name: str) -> str:
    """A test and the expansions of its function body are one family, and stay on one side."""
    return name.partition("_expanded")[0]


def held_out_families(seeds: Iterable[Seed], target_id: str | None = None) -> set[str]:
    """Returns about a quarter of the families, by a hash of their names. Each operator keeps one for probing."""
    if target_id in _PROBED_WITH_ALL:
        return set()
    by_operator = defaultdict(list)
    for seed in seeds:
        if seed.name.startswith("test_") and seed.name == family(seed.name):
            by_operator[operator_of(seed.model)].append(seed.name)
    spare = [name for names in by_operator.values() for name in sorted(names, key=_hash)[1:]]
    return {name for name in spare if _hash(name) % _ONE_IN == quarter_of(target_id)}


def quarter_of(target_id: str | None) -> int:
    return _QUARTERS.get(target_id, 0)


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{_DRAW} {name}".encode()).digest()[:8])
