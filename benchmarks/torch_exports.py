"""Whether a recording names the module at fault in exports of pretrained models, and what that costs.

Each fault is planted at a node drawn with a seed, and every name is then scrambled. The module that is truly at
fault comes from what the exporter noted on that node.
"""

import ast
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, helper, numpy_helper

from benchmarks.harness import HOME, ROOT, Row, scratch, torch_python
from onnxray.report.runs import Run
from onnxray.running import open_model, run_model
from tests.support.scramble import scrambled

RESNET, MOBILENET, CONVNEXT = "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k"
_VARIANTS = ["script", "dynamo", "script-opset14", "dynamo-unoptimised"]
_VERIFIED = [RESNET]  # PyTorch's verifier is too slow to time on all.
_LEAST_HARM = 2e-4  # A fault that moves the output by less is drawn again.


@dataclass(frozen=True)
class Fault:
    name: str
    op_types: str
    plant: Callable[[ModelProto, NodeProto], bool]  # False if it does not suit the node.
    report: str = ""  # The public report on GitHub that it imitates.


def _attribute(node: NodeProto, name: str):
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), None)


def _setting(**attributes) -> Callable[[ModelProto, NodeProto], bool]:
    def plant(_, node):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend(kept + [helper.make_attribute(*pair) for pair in attributes.items()])
        return True

    return plant


def _pads_at_the_end(model, node):
    pad = (_attribute(node, "pads") or [0])[0]
    return pad > 0 and _setting(pads=[0, 0, 2 * pad, 2 * pad])(model, node)


def _dilated(model, node):
    pad = (_attribute(node, "pads") or [0])[0]
    return pad > 0 and _setting(pads=[2 * pad] * 4, dilations=[2, 2])(model, node)


def _becoming(op_type: str) -> Callable[[ModelProto, NodeProto], bool]:
    def plant(_, node):
        node.op_type = op_type
        del node.attribute[:]
        return True

    return plant


def _weights(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[ModelProto, NodeProto], bool]:
    def plant(model, node):
        tensor = next((each for each in model.graph.initializer if each.name == node.input[1]), None)
        if tensor is None:
            return False
        array = numpy_helper.to_array(tensor)
        changed = change(array.copy())
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        return changed.shape == array.shape

    return plant


def _without_first_channel(array):
    array[0] = 0
    return array


POOL_PADS = Fault("pads at the end", "MaxPool", _pads_at_the_end, "onnx/onnx#388")
GELU = Fault("GELU by tanh", "Gelu", _setting(approximate="tanh"), "apache/tvm#18750")
SOFTMAX = Fault("another axis", "Softmax", _setting(axis=-2), "pytorch/pytorch#9576")
EPSILON = Fault("the default epsilon", "LayerNormalization", _setting(epsilon=1e-5), "Xilinx/onnx-mlir#284")
ALPHA = Fault("the default alpha", "HardSigmoid", _setting(alpha=0.2), "Tencent/ncnn#2641")
CUBIC = Fault("another cubic", "Resize", _setting(cubic_coeff_a=-0.5), "pytorch/pytorch#177138")
TRAINING = Fault("recorded in training mode", "", lambda *_: True, "microsoft/onnxruntime#4589")
CONV_PADS = Fault("pads at the end", "Conv", _pads_at_the_end)
DILATED = Fault("dilated", "Conv", _dilated)
CHANNEL = Fault("one channel lost", "Conv", _weights(_without_first_channel))
TRANSPOSED = Fault("weights transposed", "MatMul Gemm", _weights(np.transpose))
SCALED = Fault("weights 2% larger", "MatMul Gemm Conv", _weights(lambda array: array * np.float32(1.02)))
DROPPED = Fault("activation lost", "Relu HardSwish Gelu", _becoming("Identity"))
SUBTRACTED = Fault("Sub for Add", "Add", _becoming("Sub"))

# Each export gets the first four that can be planted in it.
_FAULTS = {
    RESNET: [POOL_PADS, TRAINING, CONV_PADS, SUBTRACTED],
    MOBILENET: [ALPHA, DROPPED, CHANNEL, DILATED],
    CONVNEXT: [GELU, EPSILON, CONV_PADS, SCALED, DROPPED, SUBTRACTED],
    "minilm": [SOFTMAX, EPSILON, GELU, TRANSPOSED, SUBTRACTED, DROPPED],
    "dinov2": [CUBIC, SOFTMAX, SCALED, SUBTRACTED, DROPPED],
}


def rows(seed: int = 1) -> list[Row]:
    outcomes, blamed, sound_count, costs = [], 0, 0, []
    for name in _FAULTS:
        folder, exported = _from_pytorch(name, "export")
        for variant in _VARIANTS:
            run, _ = _run(onnx.load(folder / f"{variant}.onnx"), folder / "recording.npz")
            sound_count += 1
            blamed += bool(run.expected.suspects)
            print(name, variant, run.expected.relative_error, run.expected.suspects[:1], file=sys.stderr)
        for variant in _VARIANTS[:2]:
            spent = []
            for fault, model, truth in _draw(name, variant, folder, exported["modules"], seed):
                run, seconds = _run(
                    model, folder / ("training.npz" if fault is TRAINING else "recording.npz")
                )
                first = next(iter(run.expected.suspects), None)
                outcomes.append((fault, first is not None and first.module == truth))
                spent.append(seconds + exported["seconds"])
                said = first and first.in_words
                print(outcomes[-1][1], name, variant, fault.name, f"in {truth}:", said, file=sys.stderr)
            if variant == "dynamo" and name in _VERIFIED:
                costs.append((name, float(np.median(spent)), _from_pytorch(name, "verify")[1]))
    right = sum(is_right for _, is_right in outcomes)
    reported = [is_right for fault, is_right in outcomes if fault.report]
    added = _from_pytorch("resnet50", "size")[1]
    after_reports = f"{sum(reported)} of the {len(reported)} after public reports"
    return [
        Row(
            "The first suspect's module", f"{right} of {len(outcomes)}", "", after_reports, "36", right >= 36
        ),
        Row("Sound exports that are blamed", f"{blamed} of {sound_count}", "", "", "0", blamed == 0),
        *(
            Row(
                f"CPU time, {name}",
                f"{ours:.1f} s",
                f"{theirs:.1f} s",
                f"{ours / theirs:.2f}×",
                "0.1×",
                ours <= theirs / 10,
            )
            for name, ours, theirs in costs
        ),
        Row("A recording of ResNet-50 adds", f"{added / 1e3:.0f} kB", "", "", "1 MB", added < 1e6),
    ]


def _from_pytorch(name: str, task: str):
    folder = HOME / "torch-exports" / name
    if not (folder / f"{task}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [torch_python(), "-P", ROOT / "benchmarks" / "torch_exports_peer.py", folder, name, task]
        subprocess.run(command, check=True, env=os.environ | {"ONNXRAY_PATH": os.pathsep.join(sys.path)})
    return folder, json.loads((folder / f"{task}.json").read_text())


def _draw(
    name: str, variant: str, folder: Path, modules: dict[str, str], seed: int
) -> Iterator[tuple[Fault, ModelProto, str]]:
    """Yields four faults, each with its model and the module that is at fault."""
    sound = onnx.load(folder / f"{variant}.onnx")
    recorded = np.load(folder / "recording.npz")
    arrays = [recorded[key] for key in recorded if ".input_" in key]
    feed = dict(zip((port.name for port in sound.graph.input), arrays, strict=True))
    before, count = _output(sound, feed), 0
    for fault in _FAULTS[name]:
        if count == 4:
            return
        if fault is TRAINING:
            count += 1
            yield (
                fault,
                onnx.load(folder / f"{variant}.onnx"),
                next(each for each in modules if "BatchNorm" in modules[each]),
            )
            continue
        places = [
            index for index, node in enumerate(sound.graph.node) if node.op_type in fault.op_types.split()
        ]
        random.Random(f"{seed} {name} {variant} {fault.name}").shuffle(places)
        for index in places:
            model = ModelProto()
            model.CopyFrom(sound)
            node = model.graph.node[index]
            truth = _module_of(node, modules)
            after = _output(model, feed) if truth is not None and fault.plant(model, node) else None
            if after is not None and np.linalg.norm(after - before) > _LEAST_HARM * np.linalg.norm(before):
                count += 1
                yield fault, model, truth
                break


def _module_of(node: NodeProto, modules: dict[str, str]) -> str | None:
    """Returns the module that the exporter says made the node, or None if it does not say."""
    # A Conv that dynamo fused with a BatchNorm keeps the name of its weight, and not its own notes.
    if node.op_type == "Conv" and (owner := node.input[1].removesuffix(".weight")) in modules:
        return owner
    notes = {each.key: each.value for each in node.metadata_props}
    if scopes := notes.get("pkg.torch.onnx.name_scopes"):
        return [each for each in ast.literal_eval(scopes) if each in modules][-1]
    if not node.name.startswith("/"):
        return None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:  # As in /layer1/layer1.0/conv1/Conv.
        parts[-1:] = [part] if parts and part.startswith(f"{parts[-1]}.") else [*parts[-1:], part]
    path = ".".join(parts)
    return next((each for each in (path, re.sub(r"_\d+$", "", path)) if each in modules), None)


def _output(model: ModelProto, feed: dict[str, np.ndarray]) -> np.ndarray | None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]
    except Exception:  # The fault broke the model, which is another finding's business.
        return None


def _run(model: ModelProto, samples: Path) -> tuple[Run, float]:
    """Returns the whole run, and its CPU time with that of the runtime's process."""
    with scratch() as folder:
        onnx.save(scrambled(model), folder / "model.onnx")
        start = sum(os.times()[:4])
        run = run_model(open_model(folder / "model.onnx", folder), samples=samples).run
        return run, sum(os.times()[:4]) - start
