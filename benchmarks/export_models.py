"""Export an architecture with random weights from PyTorch: export_models.py FOLDER/NAME-{script,dynamo}.onnx

It runs in an environment of its own, which `harness.model_path` sets up.
"""

import sys
from pathlib import Path

import torch
import torchvision.models as vision
import transformers


class Logits(torch.nn.Module):
    def __init__(self, decoder: torch.nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.decoder(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(n_layer=3, n_embd=128, n_head=4, vocab_size=2000)
    return Logits(transformers.GPT2LMHeadModel(config))


def llama() -> torch.nn.Module:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 2000}
    config = transformers.LlamaConfig(
        num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    return Logits(transformers.LlamaForCausalLM(config))


ARCHITECTURES = {
    "mobilenetv2": vision.mobilenet_v2,
    "resnet50": vision.resnet50,
    "swin": vision.swin_t,
    "vit": vision.vit_b_16,
    "gpt2": gpt2,
    "llama": llama,
}


def export(path: Path) -> None:
    name, exporter = path.stem.split("-")
    torch.manual_seed(0)
    model = ARCHITECTURES[name]().eval()
    for parameter in model.parameters():
        # Fresh biases and norms are all equal, and the exporters would merge them.
        parameter.data += torch.randn_like(parameter) * 0.01
    if isinstance(model, Logits):
        inputs = {name: torch.ones(2, 8, dtype=torch.long) for name in ("input_ids", "attention_mask")}
        axes = {name: {0: "batch", 1: "seq"} for name in inputs}
    else:
        inputs, axes = {"image": torch.randn(2, 3, 224, 224)}, {"image": {0: "batch"}}
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": tuple(axes.values()), "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model, tuple(inputs.values()), path, input_names=list(inputs), output_names=["logits"], **options
    )


if __name__ == "__main__":
    export(Path(sys.argv[1]))
