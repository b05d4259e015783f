"""The part of `torch_exports` that needs PyTorch: torch_exports_peer.py FOLDER MODEL export|verify|size

It runs in an environment of its own, and finds onnxray at the end of its path.
"""

import json
import os
import sys
import time
from pathlib import Path

import timm
import torch
import transformers

sys.path += os.environ["ONNXRAY_PATH"].split(os.pathsep)
from onnxray.torch import record

TEXT_MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2"}
IMAGE_MODELS = {"dinov2": "facebook/dinov2-small", "resnet50": "microsoft/resnet-50"}


class FirstOutput(torch.nn.Module):
    """The TorchScript exporter cannot trace transformers' own signatures."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def load(name):
    if name in TEXT_MODELS:
        model = transformers.AutoModel.from_pretrained(TEXT_MODELS[name])
        return FirstOutput(model, ["input_ids", "attention_mask"]).eval()
    if name in IMAGE_MODELS:
        return FirstOutput(
            transformers.AutoModel.from_pretrained(IMAGE_MODELS[name]), ["pixel_values"]
        ).eval()
    return timm.create_model(name, pretrained=True).eval()


def inputs(name, seed):
    torch.manual_seed(seed)
    if name in TEXT_MODELS:
        return torch.randint(1000, 20000, (2, 12)), (
            torch.arange(12) < torch.tensor([[12], [8 + seed]])
        ).long()
    side = {"dinov2": 56, "resnet50": 224}.get(name, 64)
    return (torch.randn(1, 3, side, side),)


def export(folder, name):
    module, example = load(name), inputs(name, 0)
    for variant, opset in (("script", 20), ("script-opset14", 14)):
        # Dynamic sides keep DINOv2's Resize in the graph.
        axes = {"x": {2: "height", 3: "width"}} if name == "dinov2" else None
        path = folder / f"{variant}.onnx"
        torch.onnx.export(
            module, example, path, dynamo=False, opset_version=opset, input_names=["x"], dynamic_axes=axes
        )
    program = torch.onnx.export(module, example, opset_version=20, optimize=False, verbose=False)
    program.save(folder / "dynamo-unoptimised.onnx")
    program.optimize()
    program.save(folder / "dynamo.onnx")
    start = time.process_time()
    record(module, inputs(name, 1)).save(folder / "recording.npz")
    seconds = time.process_time() - start
    record(module.train(), inputs(name, 1)).save(folder / "training.npz")
    kinds = {path: type(each).__name__ for path, each in module.named_modules()}
    return {"modules": kinds, "seconds": seconds}


def verify(folder, name):
    from torch.onnx.verification import verify_onnx_program

    program = torch.onnx.export(load(name), inputs(name, 0), opset_version=20, verbose=False)
    start = time.process_time()
    verify_onnx_program(program, inputs(name, 1), compare_intermediates=True)
    return time.process_time() - start


def size(folder, name):
    samples = record(load(name), inputs(name, 1))
    samples.save(folder / "recording.npz")
    plain = sum(array.nbytes for array in (*samples.inputs.values(), *samples.outputs.values()))
    return (folder / "recording.npz").stat().st_size - plain


if __name__ == "__main__":
    folder, name, task = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    torch.set_num_threads(1)
    result = {"export": export, "verify": verify, "size": size}[task](folder, name)
    (folder / f"{task}.json").write_text(json.dumps(result))
