"""Each runtime is one file with a subclass of `base.Backend`. Only the runtime's process imports it.

To add one, start from `tract.py`, the shortest. List it in `RUNTIMES`, and give it an extra in pyproject.toml.
"""

from collections.abc import Mapping
from importlib import import_module

from onnxray.running.runtimes.base import Backend, RuntimeFailure, not_installed

DEFAULT_RUNTIME = "onnxruntime"
# Each runtime's id, with its module in this package and its class there. The id is also its extra's name.
RUNTIMES = {
    "onnxruntime": ("onnx_runtime", "OnnxRuntime"),
    "openvino": ("openvino", "OpenVino"),
    "tract": ("tract", "Tract"),
    "mnn": ("mnn", "Mnn"),
    "ncnn": ("ncnn", "Ncnn"),
    "opencv": ("opencv", "OpenCv"),
}


def provider_key(provider: str) -> str:
    """Returns what "CUDA", "cuda" and "CUDAExecutionProvider" have in common."""
    return provider.strip().lower().removesuffix("executionprovider")


def is_reference(runtime: str, provider: str | None) -> bool:
    """Returns whether this is ONNX Runtime on the CPU, which every other runtime is compared with."""
    return runtime == DEFAULT_RUNTIME and (not provider or provider_key(provider) == "cpu")


def open_backend(
    runtime: str, provider: str | None = None, provider_options: Mapping[str, str] | None = None
) -> Backend:
    """Raises RuntimeFailure if the runtime or the provider is not installed."""
    if provider and runtime != DEFAULT_RUNTIME:
        raise RuntimeFailure(f"Only onnxruntime has providers; {runtime} runs on the CPU.", "unsupported")
    if provider_options and (not provider or is_reference(runtime, provider)):
        raise RuntimeFailure("Provider options need a provider other than the CPU.", "unsupported")
    module, name = RUNTIMES[runtime]
    kind = getattr(import_module(f"{__name__}.{module}"), name)
    try:
        backend: Backend = kind(provider, provider_options or {}) if provider else kind()
    except ModuleNotFoundError as error:
        raise not_installed(runtime, runtime, error) from None
    return backend
