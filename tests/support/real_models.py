"""Published models, downloaded once into the Hugging Face cache."""

from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

_PIPER = "en/en_US/{0}/medium/en_US-{0}-medium.onnx"
REAL_MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper-ljspeech": ("rhasspy/piper-voices", _PIPER.format("ljspeech")),
    "piper-john": ("rhasspy/piper-voices", _PIPER.format("john")),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "kokoro-int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
}


@cache
def real_model(name):
    """The path of one of REAL_MODELS. Skips the test where it cannot be downloaded."""
    for local_files_only in (True, False):
        try:
            return Path(hf_hub_download(*REAL_MODELS[name], local_files_only=local_files_only))
        except Exception as error:
            failure = error
    pytest.skip(f"{name} could not be downloaded from Hugging Face: {failure}")
