"""Which values of a provider's options are recorded. Runs, logs and reproducers have many readers.

No rule can tell a secret by its name or its form, so a value is hidden unless it is known to be a plain setting.
"""

import re
from collections.abc import Mapping
from pathlib import PureWindowsPath

HIDDEN = "<hidden>"
_SWITCHES = ("0", "1", "true", "false")
# Options of ONNX Runtime's providers that take a number, a word from a list, or names from the model.
_SETTINGS = frozenset(
    """device_id device_type device_filter performance_preference precision num_of_threads num_streams
    intra_op_num_threads gpu_mem_limit arena_extend_strategy cudnn_conv_algo_search trt_max_workspace_size
    trt_builder_optimization_level trt_min_subgraph_size trt_max_partition_iterations trt_dla_core
    ModelFormat MLComputeUnits SpecializationStrategy preferredLayout powerPreference validationMode
    forceCpuNodeNames backend_type soc_model htp_arch htp_performance_mode vtcm_mb rpc_control_latency
    htp_graph_finalization_optimization_mode qnn_context_priority profiling_level""".split()
)
_QNN_BACKEND = re.compile(r"(lib)?Qnn(Htp|Cpu|Gpu)\.(so|dll)")


def recorded_options(options: Mapping[str, str]) -> dict[str, str]:
    return {key: _recorded(key, value) for key, value in options.items()}


def without_hidden_values(message: str, options: Mapping[str, str]) -> str:
    """Returns a provider's message, which may quote its options, with only what is recorded of them."""
    for key, value in sorted(options.items(), key=lambda option: -len(option[1])):
        if words := value.split():  # Messages have had their white space tidied.
            pattern = r"\s+".join(map(re.escape, words))
            # A short value is also a part of ordinary words.
            pattern = rf"(?<!\w){pattern}(?!\w)" if len(value) < 6 else pattern
            message = _recorded(key, value).join(re.split(pattern, message))
    return message


def _recorded(key: str, value: str) -> str:
    if key in _SETTINGS or value.lower() in _SWITCHES:
        return value
    name = PureWindowsPath(value).name  # It takes both kinds of slash.
    return name if key == "backend_path" and _QNN_BACKEND.fullmatch(name) else HIDDEN
