"""How often the ort-cpu verdicts agree with really creating an InferenceSession, over ONNX's node tests.

python -m benchmarks.target_agreement [--misses] [RELEASE...]
"""

import argparse
import tempfile
from pathlib import Path

from onnxray.targets.catalog import ort_cpu_targets
from scripts.ort_wheels import Wheel
from tests.targets.agreement import compare_with_loads
from tests.targets.corpus import GROUPS, variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("releases", nargs="*", default=[target.release for target in ort_cpu_targets()])
    parser.add_argument("--misses", action="store_true", help="also list each disagreement")
    arguments = parser.parse_args()
    wheels = {release: Wheel(release) for release in arguments.releases}
    print("| Models | Release | Count | Load | Agreement | Falsely blocked | Falsely `runs` | `unknown` |")
    print("| --- | --- |" + " ---: |" * 6)
    misses = []
    for group in GROUPS:
        with tempfile.TemporaryDirectory() as folder:
            paths = [variant.save(Path(folder)) for variant in variants() if variant.group == group]
            outcomes = compare_with_loads(paths, wheels)
        for release, results in outcomes.items():
            wrong = [result for result in results if not result.agrees]
            misses += [(release, result) for result in wrong]
            loaded = sum(result.error is None for result in results)
            counts = (
                sum(result.verdict == each for result in wrong) for each in ("blocked", "runs", "unknown")
            )
            agreement = f"{1 - len(wrong) / len(results):.2%}"
            cells = (group, release, f"{len(results):,}", f"{loaded:,}", agreement, *map(str, counts))
            print(f"| {' | '.join(cells)} |", flush=True)
    for release, miss in misses if arguments.misses else ():
        print(release, miss.name, miss.verdict, repr(miss.reason), repr(miss.error), sep="\t")


if __name__ == "__main__":
    main()
