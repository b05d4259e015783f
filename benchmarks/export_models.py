"""Export an architecture with random weights from PyTorch: export_models.py FOLDER/NAME-{script,dynamo}.onnx

NAME is one of ARCHITECTURES, or "timm." and a model of timm, or "encoder." or "decoder." and a model type of
transformers. It runs in an environment of its own, which `harness.model_path` sets up.
"""

import sys
from pathlib import Path

import onnx
import timm
import torch
import torchvision.models as vision
import transformers


class Logits(torch.nn.Module):
    def __init__(self, decoder: torch.nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.decoder(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


class Encoding(Logits):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.decoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Segments(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image)["out"]


class Recurrent(torch.nn.Module):
    """Reads an image's rows as a sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(224, 32, batch_first=True, bidirectional=True)
        self.gru = torch.nn.GRU(64, 16, batch_first=True)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.gru(self.lstm(image.mean(1)[:, :8])[0])[0][:, -1]


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(n_layer=3, n_embd=128, n_head=4, vocab_size=2000)
    return Logits(transformers.GPT2LMHeadModel(config))


def llama(width: int = 128, words: int = 2000) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": words}
    config = transformers.LlamaConfig(
        num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    return Logits(transformers.LlamaForCausalLM(config))


_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 2000}
ARCHITECTURES = {
    "mobilenetv2": vision.mobilenet_v2,
    "resnet50": vision.resnet50,
    "swin": vision.swin_t,
    "vit": vision.vit_b_16,
    "gpt2": gpt2,
    "llama": llama,
    "efficientnet": vision.efficientnet_b0,
    "densenet": vision.densenet121,
    "squeezenet": vision.squeezenet1_1,
    "shufflenet": vision.shufflenet_v2_x0_5,
    "convnext": vision.convnext_tiny,
    "googlenet": lambda: vision.googlenet(init_weights=False),
    "lraspp": Segments,
    "bert": lambda: Encoding(transformers.BertModel(transformers.BertConfig(**_SMALL))),
    "distilbert": lambda: Encoding(transformers.DistilBertModel(transformers.DistilBertConfig(**_SMALL))),
    "t5": lambda: Encoding(transformers.T5EncoderModel(transformers.T5Config(**_SMALL))),
    "opt": lambda: Logits(transformers.OPTForCausalLM(transformers.OPTConfig(**_SMALL))),
    "recurrent": Recurrent,
    # Small enough to keep, gzipped, in tests/analysis/exports.
    "tiny_cnn": lambda: vision.MobileNetV2(4, 1 / 32, [[1, 32, 1, 2], [2, 64, 2, 2]], round_nearest=2),
    "tiny_swin": lambda: vision.SwinTransformer([16, 16], 4, [2], [2], [4, 4], mlp_ratio=1, num_classes=4),
    "tiny_llama": lambda: llama(8, 16),
}


def architecture(name: str) -> torch.nn.Module:
    family, _, member = name.partition(".")
    if not member:
        return ARCHITECTURES[name]()
    if family == "timm":
        return timm.create_model(member, exportable=True)
    config = transformers.AutoConfig.for_model(member)
    sizes = {**_SMALL, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 16, "rotary_dim": 8}
    # A class may compute one of these from the others, or not have it.
    settable = {
        key: size
        for key, size in sizes.items()
        if hasattr(config, key) and not isinstance(getattr(type(config), key, None), property)
    }
    layers = {key: 2 for key in ("encoder_layers", "decoder_layers") if hasattr(config, key)}
    config = transformers.AutoConfig.for_model(member, **layers, pad_token_id=0, **settable)
    if family == "decoder":
        return Logits(transformers.AutoModelForCausalLM.from_config(config))
    return Encoding(transformers.AutoModel.from_config(config))


def export(path: Path) -> None:
    name, exporter = path.stem.rsplit("-", 1)
    torch.manual_seed(0)
    model = architecture(name).eval()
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
    _strip_stack_traces(path)


def _strip_stack_traces(path: Path) -> None:
    """They hold the paths of the machine that exported."""
    proto = onnx.load(path)
    for node in proto.graph.node:
        for entry in [entry for entry in node.metadata_props if entry.key.endswith("stack_trace")]:
            node.metadata_props.remove(entry)
    onnx.save(proto, path)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
