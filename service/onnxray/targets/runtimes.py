"""Which built-in target describes a runtime, with its release, provider and options."""

from pathlib import PureWindowsPath

from onnxray.report.runs import Runtime
from onnxray.targets.spec import ORT_CPU_PREFIX

WEBGPU = "ort-webgpu"
# By the runtime's id, which is also its target's. OpenCV 5 has another engine than the 4 that is described.
RUNTIME_TITLES = {"openvino": "OpenVINO", "tract": "tract", "mnn": "MNN", "ncnn": "ncnn", "opencv": "OpenCV"}
_OPENCV_TARGETS = {"4": "opencv-4"}
_TARGET_OF_PROVIDER = {
    "CUDAExecutionProvider": "ort-cuda",
    "DmlExecutionProvider": "ort-directml",
    "CoreMLExecutionProvider": "ort-coreml-nn",  # NeuralNetwork is the format that it takes by default.
    "NnapiExecutionProvider": "ort-nnapi",
    "XnnpackExecutionProvider": "ort-xnnpack",
    "QNNExecutionProvider": "ort-qnn",
    "WebGpuExecutionProvider": WEBGPU,
}
_COREML_FORMATS = {"NeuralNetwork": "ort-coreml-nn", "MLProgram": "ort-coreml"}
# These choose a device, or tune its speed. Any other option may change which nodes the provider takes.
_NEUTRAL_OPTIONS = frozenset(
    {"device_id", "device_filter", "performance_preference", "powerPreference", "intra_op_num_threads"}
    | {"cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "arena_extend_strategy", "use_tf32"}
    | {"MLComputeUnits", "SpecializationStrategy", "ModelCacheDirectory"}
    | {"soc_model", "htp_arch", "htp_performance_mode", "htp_graph_finalization_optimization_mode"}
    | {"rpc_control_latency", "qnn_context_priority", "vtcm_mb"}
)


def target_of(runtime: Runtime) -> str | None:
    """Returns the id of the target that a load in this runtime speaks for. No built-in target need have it."""
    release = runtime.version.split(".")
    if runtime.name == "opencv":
        return _OPENCV_TARGETS.get(release[0])
    if runtime.name != "onnxruntime":
        return runtime.name if runtime.name in RUNTIME_TITLES else None
    if runtime.provider is None:
        return ORT_CPU_PREFIX + ".".join(release[:2])
    target = _TARGET_OF_PROVIDER.get(runtime.provider)
    for option, value in runtime.provider_options.items():
        if option == "ModelFormat" and target in _COREML_FORMATS.values():
            target = _COREML_FORMATS.get(value)
        elif option not in _NEUTRAL_OPTIONS and not _chooses_qnns_npu(option, value):
            return None
    return target


def runtime_of(target_id: str) -> str:
    """Returns the runtime that a built-in target describes."""
    if target_id.startswith("ort-"):
        return "onnxruntime"
    return "opencv" if target_id in _OPENCV_TARGETS.values() else target_id


def provider_of(target_id: str) -> str | None:
    """Returns the provider that a built-in delegate describes, as `--provider` takes it."""
    if target_id in _COREML_FORMATS.values():
        return "CoreML"
    names = (name for name, target in _TARGET_OF_PROVIDER.items() if target == target_id)
    return next((name.removesuffix("ExecutionProvider") for name in names), None)


def provider_options_of(target_id: str) -> dict[str, str]:
    """Returns the options with which that provider is this delegate."""
    formats = {target: name for name, target in _COREML_FORMATS.items()}
    return {"ModelFormat": formats[target_id]} if target_id in formats else {}


def _chooses_qnns_npu(option: str, value: str) -> bool:
    if option == "backend_path":  # A runner may be on Windows, whose paths take both kinds of slash.
        return PureWindowsPath(value).stem.removeprefix("lib") == "QnnHtp"
    return (option, value) == ("backend_type", "htp")
