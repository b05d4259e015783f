"""Coverage-guided fuzzing of the analysis, after `pip install atheris`:

    python -m benchmarks.fuzz_reader -max_total_time=900

It stops at the first file that gives neither a sound report nor a ModelError, or that breaks a cap.
"""

import random
import sys

import atheris

with atheris.instrument_imports(include=["onnxray"]):
    from benchmarks.harness import scratch
    from onnxray.analysis import warm_up
    from onnxray.report import ModelError
    from tests.support.checked import checked_report
    from tests.support.mutation import MEMORY_CAP, SECONDS_CAP, damage, write_corpus


def mutate(content: bytes, most_bytes: int, seed: int) -> bytes:
    rng = random.Random(seed)
    return atheris.Mutate(content, most_bytes) if rng.random() < 0.4 else damage(content, rng)[:most_bytes]


def main() -> None:
    warm_up()
    with scratch() as folder:
        write_corpus(folder / "corpus")

        def analyse(content: bytes) -> None:
            (folder / "model.onnx").write_bytes(content)
            try:
                checked_report(folder / "model.onnx")
            except ModelError:
                return

        caps = [
            f"-rss_limit_mb={MEMORY_CAP >> 20}",
            f"-timeout={SECONDS_CAP}",
            f"-artifact_prefix={folder.parent}/",
        ]
        atheris.Setup(
            [sys.argv[0], *caps, *sys.argv[1:], str(folder / "corpus")], analyse, custom_mutator=mutate
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
