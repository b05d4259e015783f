"""Run benchmarks and print a Markdown table: python -m benchmarks [NAME ...]"""

import sys
from importlib import import_module
from pathlib import Path

_FOLDER = Path(__file__).parent
_SPEED = [
    "analysis",
    "analysis_memory",
    "diff",
    "commands",
    "scaling",
    *sorted(path.stem for path in _FOLDER.glob("service_*.py")),
]
_VERDICTS = {True: "yes", False: "**no**", None: ""}


def main(names: list[str]) -> None:
    print("| What | onnxray | Beside | Result | Goal | Met |\n| --- | --- | --- | --- | --- | --- |")
    for name in names:
        for row in import_module(f"benchmarks.{name}").rows():
            cells = [row.what, row.ours, row.beside, row.result, row.goal, _VERDICTS[row.met]]
            print(f"| {' | '.join(cells)} |", flush=True)


main(sys.argv[1:] or _SPEED)
