"""Probing finds limits that are known by construction, and those of real runtimes."""

import json
from itertools import islice

import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.probing.probes import operator_of
from onnxray.probing.runtime import CachedLoader, Outcome, RuntimeLoader, UndecidedError
from onnxray.probing.seeds import all_seeds
from onnxray.probing.target import ProbeError, probe_target
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RuntimeProcess
from onnxray.targets import Target, builtin_targets, parse_target
from onnxray.targets.definition.parsing import as_definition, one_per_line
from scripts.held_out import family, held_out_families
from tests.targets.models import judge, write
from tests.targets.unseen import held_out_models, outcomes

BLANK = Target("ours", "ours", complete=False)


class Picky:
    """Stands for a runtime whose limits we know."""

    identity = "picky 1.0"
    loads = 0

    def outcome(self, path, inputs):
        self.loads += 1
        model = onnx.load(path)
        node, stored = model.graph.node[0], {tensor.name for tensor in model.graph.initializer}
        words = {attribute.s for attribute in node.attribute}
        is_double = any(
            port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for port in model.graph.output
        )
        is_refused = (
            model.opset_import[0].version > 21
            or node.op_type == "Sin"
            or (node.op_type == "Cos" and is_double)
            or (node.op_type == "Tile" and node.input[1] not in stored)
            or b"CRD" in words
        )
        return Outcome("No.") if is_refused else Outcome(None, "wrong" if b"tanh" in words else "right")


@pytest.fixture(scope="module")
def seeds():
    return all_seeds()


def of(seeds, *names):
    return [seed for seed in seeds if operator_of(seed.model).removeprefix("::") in names]


@pytest.fixture(scope="module")
def picky(seeds, tmp_path_factory):
    chosen = of(seeds, "Sin", "Cos", "Tile", "DepthToSpace", "Gelu")
    loader = CachedLoader(Picky(), tmp_path_factory.mktemp("cache"))
    return one_per_line(
        as_definition(probe_target(BLANK, chosen, loader, lambda *_: None, blames_types=False))
    )


DEPTH = '(float[1,4,2,2] x) => (y) {{ y = DepthToSpace <blocksize = 2, mode = "{}"> (x) }}'


@pytest.mark.parametrize(
    ("graph", "opset", "verdict", "words"),
    [
        ("(float[7] x) => (y) { y = Cos(x) }", 17, "runs", ""),
        ("(float[7] x) => (y) { y = Cos(x) }", 22, "blocked", "the highest that loads is 21"),
        ("(double[7] x) => (y) { y = Cos(x) }", 17, "blocked", "Cast the float64 tensors to float32"),
        ("(float[7] x) => (y) { y = Sin(x) }", 17, "blocked", "Sin is not supported."),
        ("(float[7] x) => (y) { y = Tan(x) }", 17, "unknown", "incomplete"),
        ("(float[7] x, int64[1] n) => (y) { y = Tile(x, n) }", 17, "blocked", "store it as an initializer"),
        ("(double[7] x) => (y) <int64[1] n = {2}> { y = Tile(x, n) }", 17, "runs", ""),
        (DEPTH.format("CRD"), 17, "blocked", 'mode="CRD". Use mode=DCR'),
        (DEPTH.format("DCR"), 17, "runs", ""),
        ("(float[7] x) => (y) { y = Gelu(x) }", 20, "runs", ""),
        (
            '(float[7] x) => (y) { y = Gelu <approximate = "tanh"> (x) }',
            20,
            "blocked",
            'Gelu loads, but gives wrong answers with approximate="tanh". Use approximate=none',
        ),
    ],
)
def test_the_limits_of_a_runtime_are_found(tmp_path, picky, graph, opset, verdict, words):
    result = judge(write(tmp_path, graph, opset=opset), picky)
    assert result.verdict == verdict
    assert words in " ".join(f"{issue.reason} {issue.advice}" for issue in result.issues)


def test_a_second_probe_loads_nothing_even_after_a_torn_write(tmp_path, seeds):
    runtimes, targets = [Picky(), Picky()], []
    for runtime in runtimes:
        targets.append(
            probe_target(BLANK, of(seeds, "Cos"), CachedLoader(runtime, tmp_path), lambda *_: None)
        )
        with (tmp_path / "picky-1.0.jsonl").open("a") as file:
            file.write('\n["0a1b')
    assert runtimes[0].loads > 0 and runtimes[1].loads == 0 and targets[0] == targets[1]


def test_a_fault_of_the_machine_is_reported_and_not_cached(tmp_path, seeds):
    class Broken(Picky):
        def outcome(self, path, inputs):
            raise UndecidedError("No driver.")

    with pytest.raises(ProbeError, match="No driver"):
        probe_target(BLANK, of(seeds, "Cos"), CachedLoader(Broken(), tmp_path), lambda *_: None)
    assert list(tmp_path.iterdir()) == []


def probe(tmp_path, *arguments):
    common = ["probe", "-o", str(tmp_path / "ours.json"), "--cache-dir", str(tmp_path / "cache")]
    return CliRunner().invoke(cli, [*common, *arguments])


def test_the_command_finds_what_onnx_runtimes_registry_holds(tmp_path):
    result = probe(tmp_path, "--operator", "Tan", "--operator", "Relu")
    assert result.exit_code == 0, result.output
    definition = (tmp_path / "ours.json").read_text()
    assert json.loads(definition)["basis"] == "measured"
    verdicts = set()
    for call, dtype in (("Relu", "float"), ("Relu", "int16"), ("Tan", "float16"), ("Tan", "double")):
        path = write(tmp_path, f"({dtype}[3] x) => ({dtype}[3] y) {{ y = {call}(x) }}")
        verdicts.add(verdict := judge(path, definition).verdict)
        assert verdict == judge(path, "ort-cpu-1.32").verdict
    assert verdicts == {"runs", "blocked"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--operator", "Rellu"], '"Relu"'),
        (["--provider", "Nonesuch"], "no provider"),
        (["--url", "nowhere"], "--url"),
        (["--url", "http://127.0.0.1:1", "--id", "tract"], "built-in"),
    ],
)
def test_a_mistake_is_named_before_anything_is_probed(tmp_path, arguments, words):
    result = probe(tmp_path, *arguments)
    assert result.exit_code == 2 and words in result.output
    assert not (tmp_path / "ours.json").exists()


@pytest.mark.parametrize("name", ["openvino", "tract", "mnn", "ncnn", "opencv-4"])
def test_a_probed_target_reads_back_as_a_definition(name):
    stored = builtin_targets()[name]
    read = parse_target(one_per_line(as_definition(stored)), "ours")
    assert (read.ops, read.failures, read.refused_types) == (
        stored.ops,
        stored.failures,
        stored.refused_types,
    )


def test_every_operator_keeps_a_seed_beside_those_held_out(seeds):
    held_out = held_out_families(seeds)
    kept = [seed for seed in seeds if family(seed.name) not in held_out]
    assert 0.1 < 1 - len(kept) / len(seeds) < 0.3
    assert {operator_of(seed.model) for seed in kept if "_expanded" not in seed.name} >= {
        operator_of(seed.model) for seed in seeds if "_expanded" not in seed.name
    }


@pytest.fixture(scope="module")
def unseen():
    return list(islice(held_out_models(), 100))


@pytest.mark.parametrize(("name", "most_misses"), [("openvino", 4), ("tract", 6), ("mnn", 3)])
def test_a_slice_of_the_held_out_models(tmp_path, unseen, name, most_misses):
    path, results = tmp_path / "model.onnx", []
    with RuntimeProcess(name) as process:
        try:
            loader = RuntimeLoader(process)
        except RuntimeFailure as failure:
            pytest.skip(failure.message)
        for title, model in unseen:
            onnx.save(model, path)
            results.append(outcomes(title, path, {name: loader.refusal(path)})[name])
    assert 0 < sum(result.error is None for result in results) < len(results)
    assert len([result for result in results if result.falsely_blocked]) <= 1
    assert len([result for result in results if not result.agrees]) <= most_misses
