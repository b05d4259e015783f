"""Plant one wrong quantization scale and see whether it is the first suspect; and tell a bad calibration."""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks.harness import Row, model_path, scratch
from benchmarks.runs_models import analysed, resnet50, resnet50_samples
from onnxray.report.runs import Suspect
from onnxray.running import Model, RunLimits, run_model, timing

_TRIALS = 20
_SEED = 3
_FACTORS = (2, 0.5, 4, 0.25, 10)
_LIMITS = RunLimits(seconds=900)


def rows() -> Iterator[Row]:
    timing._LATENCY_SECONDS = timing._RATIO_SECONDS = 0  # No time is read here.
    yield from _calibration()
    minilm, resnet = model_path("minilm-int8"), resnet50("qdq")
    yield _trials("int8 MiniLM, a weight's scale", minilm, model_path("minilm"), weights=True)
    yield _trials("QDQ ResNet-50, a weight's scale", resnet, resnet50("float"), weights=True)
    yield _trials("QDQ ResNet-50, an activation's scale", resnet, resnet, weights=False)
    yield _trials("QDQ ResNet-50, an activation's scale", resnet, resnet50("float"), weights=False, goal=18)


def _calibration() -> Iterator[Row]:
    base = analysed(resnet50("float"))
    for source, samples in [("generated inputs", None), ("8 photos", resnet50_samples())]:
        good, bad = (
            run_model(
                analysed(resnet50(variant)), against=base, samples=samples, limits=_LIMITS
            ).run.against.outputs[0]
            for variant in ("qdq", "qdq-badly-calibrated")
        )
        figures = [
            f"cosine {each.cosine:.4f}, error {each.relative_error:.1%}, agreement {each.agreement:.0%}"
            for each in (good, bad)
        ]
        yield Row(
            f"ResNet-50 calibrated well and badly, on {source}",
            *figures,
            "",
            "apart",
            bad.cosine < good.cosine,
        )


def _trials(what: str, quantized: Path, original: Path, weights: bool, goal: int = _TRIALS) -> Row:
    base, proto = analysed(original), onnx.load(quantized)
    chooser = random.Random(_SEED)
    right = 0
    for scale in chooser.sample(_scales(proto, weights), _TRIALS):
        sound, factor = numpy_helper.to_array(scale), chooser.choice(_FACTORS)
        scale.CopyFrom(numpy_helper.from_array((sound * factor).astype(sound.dtype), scale.name))
        with scratch() as folder:
            onnx.save(proto, folder / "head.onnx")
            head = analysed(folder / "head.onnx")
            suspects = run_model(head, against=base, limits=_LIMITS).run.against.suspects
        scale.CopyFrom(numpy_helper.from_array(sound, scale.name))
        is_right = bool(suspects) and _uses_scale(head, suspects[0], scale.name)
        right += is_right
        print(
            is_right,
            scale.name,
            factor,
            [(each.node, round(each.error, 3), each.harm, each.change) for each in suspects[:2]],
            file=sys.stderr,
        )
    return Row(
        f"{what} against {'the sound one' if original == quantized else 'float'}",
        f"{right} of {_TRIALS}",
        "",
        "",
        f"{goal} of {_TRIALS}",
        right >= goal,
    )


def _scales(proto: onnx.ModelProto, weights: bool) -> list[onnx.TensorProto]:
    """Returns the scales of weight matrices and kernels, or those of activations."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    if weights:
        names = [
            name.removesuffix("quantized") + "scale"
            for name, tensor in stored.items()
            if len(tensor.dims) > 1
        ]
    else:
        names = [node.input[1] for node in proto.graph.node if node.op_type == "QuantizeLinear"]
    return [stored[name] for name in dict.fromkeys(names) if name in stored]


def _uses_scale(model: Model, suspect: Suspect, scale: str) -> bool:
    """The suspect must read the scale, read the weight that it dequantizes, or make the product that it scales."""
    node, report = model.report.node(suspect.node_id), model.report
    names = {value.name for value in node.inputs}
    for value in node.inputs:
        if value.producer is not None and value.constant == "always":
            names.update(each.name for each in report.node(value.producer).inputs)
    return scale in names or scale.removesuffix("scale") + "quantized" in names
