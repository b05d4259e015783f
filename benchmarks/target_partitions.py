"""The partitions that `ort-qnn` predicts for real exports, beside those that the provider makes.

python -m benchmarks.target_partitions [--form FORM] [--misses] [MODEL...]

Each export is tried as it is, quantized, and with fixed sizes in float32 and in three quantized forms.
A MODEL is a name that `harness.model_path` takes, or an export by optimum: resnet50-hf, detr, dinov2 or wav2vec2.
"""

import argparse
import logging
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import HOME, model_path
from benchmarks.runs_models import exported
from onnxray.analysis import analyze
from onnxray.report.compatibility import Compatibility
from onnxray.report.graph import Port
from onnxray.running.runtimes.base import LoadOptions, PlacedNode, RuntimeFailure
from onnxray.running.session.client import RuntimeProcess

# No rule has seen these. Draw others for the score once one has been mended in their light.
_BY_SCRIPT = """
    decoder.blenderbot-small decoder.exaone decoder.granite_swa decoder.iquestcoder
    decoder.modernbert-decoder decoder.olmo3 decoder.phi encoder.deberta-v2 encoder.jina_embeddings_v3
    encoder.megatron-bert encoder.ultrabert timm.coatnet_pico_rw_224 timm.crossvit_tiny_240
    timm.cspnext_tiny timm.cspresnet50 timm.densenetblur121d timm.efficientnet_b0_gn
    timm.efficientvim_m1 timm.gmixer_12_224 timm.hgnetv2_b0 timm.maxvit_tiny_tf_224 timm.mobilenetv1_100
    timm.mobilenetv2_050 timm.nextvit_small timm.poolformer_s12 timm.repghostnet_050 timm.res2next50
    timm.resnetaa34d timm.resnetblur18 timm.resnetrs50 timm.semnasnet_075 timm.seresnet18
    timm.seresnext26ts timm.tf_efficientnetv2_b0 timm.tinynet_e timm.tresnet_m timm.twins_pcpvt_small
    timm.vit_relpos_small_patch16_224 timm.vit_tiny_patch16_224
""".split()
_BY_DYNAMO = """
    decoder.blenderbot decoder.cohere2 decoder.ctrl decoder.cwm decoder.diffllama decoder.gemma
    decoder.gpt_bigcode decoder.helium decoder.hunyuan_v1_dense decoder.hyperclovax decoder.minicpm3
    decoder.ministral3 decoder.mistral decoder.nemotron decoder.olmo decoder.pegasus decoder.trocr
    encoder.layoutlm encoder.nomic_bert encoder.roc_bert encoder.roformer encoder.yoso
    timm.coat_lite_tiny timm.darknet17 timm.dpn68 timm.eca_nfnet_l0 timm.efficientformerv2_s0
    timm.efficientnet_es timm.efficientnet_lite0 timm.efficientvit_b0 timm.eva02_tiny_patch14_224
    timm.gcresnext26ts timm.inception_v3 timm.lcnet_050 timm.legacy_xception timm.mobilenetv3_small_050
    timm.mobileone_s0 timm.mobilevit_xs timm.pvt_v2_b0 timm.regnetz_005 timm.repvit_m0_9 timm.tinynext_t
    timm.volo_d1_224 timm.xception41
""".split()
_EXPORTS = (*(f"{name}-script" for name in _BY_SCRIPT), *(f"{name}-dynamo" for name in _BY_DYNAMO))
_FROM_OPTIMUM = ("resnet50-hf", "detr", "dinov2", "wav2vec2")
_FORMS = ("dynamic", "fixed", "uint8", "int8", "uint16", "dynamic-uint8")
# The sizes of an input's dynamic axes, by its name.
_SIZES = {"pixel_values": (1, 3, 224, 224), "input_values": (1, 4000)}
_USUAL_SIZES = (1, 16)


def in_form(name: str, form: str) -> Path:
    source = exported(name) / "model.onnx" if name in _FROM_OPTIMUM else model_path(name)
    path = HOME / "forms" / f"{name}-{form}.onnx"
    if form == "dynamic":
        return source
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        if form == "fixed":
            _fix_sizes(source, path)
        else:
            fixed = in_form(name, "fixed")
            _quantize(source if form == "dynamic-uint8" else fixed, path, form, analyze(fixed).summary.inputs)
    return path


def _fix_sizes(source: Path, path: Path) -> None:
    model = onnx.load(source)
    for port in model.graph.input:
        for dim, size in zip(
            port.type.tensor_type.shape.dim, _SIZES.get(port.name, _USUAL_SIZES), strict=False
        ):
            dim.dim_value = dim.dim_value or size
    onnx.save(model, path)


def _quantize(source: Path, path: Path, form: str, inputs: list[Port]) -> None:
    """uint8 and int8, by channel, are ONNX Runtime's usual static quantizations, and uint16 its recipe for QNN."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    feed = {}
    for port in inputs:
        is_float = port.dtype == "float32"
        values = np.random.default_rng(0).normal(size=port.shape) if is_float else np.ones(port.shape)
        feed[port.name] = values.astype(port.dtype)

    class Feeds(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    types = quantization.QuantType
    with np.errstate(invalid="raise"):  # An attention mask of -inf would get an infinite scale.
        if form == "int8":
            quantization.quantize_static(source, path, Feeds(), per_channel=True)
        elif form.endswith("uint8"):
            quantization.quantize_static(source, path, Feeds(), activation_type=types.QUInt8)
        else:
            recipe = get_qnn_qdq_config(source, Feeds(), activation_type=types.QUInt16)
            quantization.quantize(source, path, recipe)


def real_placement(process: RuntimeProcess, path: Path) -> list[PlacedNode]:
    process.deadline = time.monotonic() + 600
    with process.load(path, LoadOptions()) as session:
        return session.facts().placed or []


def expectation(predicted: Compatibility) -> str:
    """A model that is blocked only for a wrong answer loads, and has partitions."""
    is_refused = any(issue.effect == "blocks" and issue.code != "wrong_answer" for issue in predicted.issues)
    return "refused" if is_refused else str(predicted.partitions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--form", action="append", choices=_FORMS)
    parser.add_argument("--misses", action="store_true", help="also say what each side leaves on the CPU")
    arguments = parser.parse_args()
    right: dict[str, list[bool]] = {form: [] for form in arguments.form or _FORMS}
    print("| Model | Form | Predicted | Real |\n| --- | --- | ---: | ---: |")
    with RuntimeProcess("onnxruntime", provider="QNN") as process:
        for name in arguments.models or _EXPORTS:
            for form in right:
                if name.endswith("-int8") and "int" in form:
                    continue
                try:
                    path = in_form(name, form)
                except Exception as error:  # The quantizer raises errors of many kinds.
                    print(f"| {name} | {form} | | not made: {str(error)[:80]!r} |")
                    continue
                predicted = next(each for each in analyze(path).compatibility if each.target == "ort-qnn")
                try:
                    placed = real_placement(process, path)
                    real = str(len({node.partition for node in placed} - {None}))
                except RuntimeFailure as failure:
                    placed, real = [], f"refused: {failure.message[:80]}"
                expected = expectation(predicted)
                right[form].append(expected == real.partition(":")[0])
                print(f"| {name} | {form} | {expected} | {real} |", flush=True)
                if arguments.misses and not form.startswith("dynamic"):
                    for issue in predicted.issues:
                        print(f"    predicted: {issue.node_count} x {issue.reason}")
                    if on_cpu := Counter(node.op_type for node in placed if not node.is_taken):
                        print(f"    real: {dict(on_cpu)}")
    for form, results in right.items():
        print(f"{form}: {sum(results)} of {len(results)} have the real count.")


if __name__ == "__main__":
    main()
