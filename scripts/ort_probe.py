"""Runs beside one ONNX Runtime wheel, which is all that it imports. See ort_wheels.py.

`registry` prints the wheel's kernels and schemas as JSON. `load` reads model paths from standard input
and prints a JSON line for each: null if a session could be created, else the error.
"""

import json
import sys

import onnxruntime
from onnxruntime.capi import _pybind_state


def print_registry() -> None:
    kernels = [
        {"domain": k.domain, "name": k.op_name, "versions": k.version_range, "types": k.type_constraints}
        for k in _pybind_state.get_all_opkernel_def()
        if k.provider == "CPUExecutionProvider"
    ]
    schemas = [
        {
            "domain": schema.domain,
            "name": schema.name,
            "since": schema.since_version,
            "deprecated": schema.deprecated,
            "inputs": [formal.typeStr for formal in schema.inputs],
            "outputs": [formal.typeStr for formal in schema.outputs],
            "type_parameters": [constraint.type_param_str for constraint in schema.type_constraints],
            "attributes": list(schema.attributes),
        }
        for schema in _pybind_state.get_all_operator_schema()
    ]
    json.dump({"version": onnxruntime.__version__, "kernels": kernels, "schemas": schemas}, sys.stdout)


def print_loads() -> None:
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for path in sys.stdin.read().splitlines():
        error = None
        try:
            onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception as refusal:
            error = str(refusal)
        print(f"\nresult {json.dumps(error)}", flush=True)


if __name__ == "__main__":
    {"registry": print_registry, "load": print_loads}[sys.argv[1]]()
