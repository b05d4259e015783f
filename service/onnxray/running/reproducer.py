"""Write a model that an engine refuses or gets wrong, its inputs and outputs, and a script that needs no onnxray."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from onnxray.modelfile.editing import all_nodes, all_tensors, external_entries
from onnxray.report.provider_options import HIDDEN
from onnxray.report.runs import Runtime
from onnxray.running.runtimes import provider_key
from onnxray.running.runtimes.base import Feed
from onnxray.running.runtimes.ports import read_ports
from onnxray.running.runtimes.providers import EMULATED_SOC, PLUGINS
from onnxray.running.session.staging import StagedModel

SCRIPT_NAME = "reproduce.py"


@dataclass(frozen=True)
class Example:
    proto: ModelProto  # Cut from `StagedModel.editable()`.
    feed: Feed
    expected: Feed  # From ONNX Runtime on the CPU.


def write_reproducer(folder: Path, model: StagedModel, example: Example, tolerance: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_model(folder / "model.onnx", model, example.proto)
    for name, arrays in (("inputs", example.feed), ("expected", example.expected)):
        # By position, since a value's name need not be fit for a file.
        np.savez(
            folder / name, *(each.astype(str) if each.dtype.hasobject else each for each in arrays.values())
        )
    runtime = model.process.identify()
    ports = read_ports(str(folder / "model.onnx")).inputs
    is_dynamic = any(port.shape is None or None in port.shape for port in ports)
    script = _SCRIPT.format(
        runtime=runtime.in_words,
        inputs=list(example.feed),
        outputs=list(example.expected),
        tolerance=tolerance / 2,  # For each value, so that any relative error beyond the whole shows.
        inference=_inference(runtime).strip().replace("HAS_DYNAMIC_INPUTS", str(is_dynamic)),
        # These two keep no axes of length 1.
        shape="squeeze().shape" if runtime.name in ("ncnn", "opencv") else "shape",
    )
    (folder / SCRIPT_NAME).write_text(script, encoding="utf-8")


def _write_model(path: Path, model: StagedModel, proto: ModelProto) -> None:
    """Writes one file with only the weights that the nodes read, and with none of the model's metadata."""
    model.write(proto, path)
    whole = onnx.load(path, load_external_data=False)
    for tensor in all_tensors(whole):
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = external_entries(tensor)
            with (model.folder / entries["location"]).open("rb") as data:
                data.seek(int(entries.get("offset", 0)))
                tensor.raw_data = data.read(int(entries.get("length", -1)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    for node in all_nodes(whole):
        node.name = model.names.without_given(node.name)
    for message in (whole, whole.graph, *all_nodes(whole)):
        message.ClearField("doc_string")
        message.ClearField("metadata_props")
    onnx.save(whole, path)


def _inference(runtime: Runtime) -> str:
    """Returns the lines that compute `answers` from `inputs`, in full precision."""
    if not runtime.provider:
        return _INFERENCES[runtime.name]
    plugin = PLUGINS.get(provider_key(runtime.provider)) if runtime.provider_version else None
    start = _PLUGIN if plugin else _BUILT_IN_PROVIDER
    options = {key: value for key, value in runtime.provider_options.items() if value != HIDDEN}
    defaults = _HIDDEN_OPTIONS.format(keys=runtime.hidden_options) if runtime.hidden_options else ""
    if provider_key(runtime.provider) == "qnn":
        given = runtime.provider_options.keys()
        if not given & {"backend_path", "backend_type"}:
            defaults += _QNN_PLUGIN_BACKEND if plugin else 'options["backend_type"] = "htp"\n'
        if runtime.emulated and not given & {"soc_model", "htp_arch"}:
            defaults += f'options["soc_model"] = "{EMULATED_SOC}"\n'
    return start.format(plugin=plugin, name=runtime.provider, options=options, defaults=defaults)


_SCRIPT = '''\
"""Runs model.onnx, and fails unless its outputs are those of ONNX Runtime on the CPU."""

import os
import sys

import numpy as np

TOLERANCE = {tolerance:g}

print("First seen on", {runtime!r})
os.chdir(os.path.dirname(os.path.abspath(__file__)))
inputs = dict(zip({inputs!r}, np.load("inputs.npz").values()))
expected = dict(zip({outputs!r}, np.load("expected.npz").values()))

{inference}

wrong = False
for (name, right), answer in zip(expected.items(), answers):
    answer = np.asarray(answer)
    print(name, "should be", right.shape, right.ravel()[:6], "and is", answer.shape, answer.ravel()[:6])
    if answer.{shape} != right.{shape}:
        print("WRONG: another shape")
        wrong = True
        continue
    answer = answer.reshape(right.shape)
    if right.dtype.kind == "f":
        typical = np.median(np.abs(right[np.isfinite(right)])) if np.isfinite(right).any() else 0
        same = np.isclose(answer, right, TOLERANCE, max(TOLERANCE * typical, 1e-5), equal_nan=True)
    else:
        same = answer == right
    if not same.all():
        at = tuple(np.argwhere(~same)[0].tolist())
        print(f"WRONG: {{np.sum(~same)}} of {{same.size}} values, such as {{answer[at]}} for {{right[at]}} at {{at}}")
        wrong = True
sys.exit(int(wrong))
'''

_BUILT_IN_PROVIDER = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

options = {options!r}
{defaults}session = onnxruntime.InferenceSession("model.onnx", providers=[({name!r}, options)])
answers = session.run(list(expected), inputs)
"""

_PLUGIN = """
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
import onnxruntime
import {plugin} as plugin

options = {options!r}
{defaults}onnxruntime.register_execution_provider_library({name!r}, plugin.get_library_path())
devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == {name!r}]
device = min(devices, key=lambda each: ("NPU", "GPU", "CPU").index(each.device.type.name))
settings = onnxruntime.SessionOptions()
settings.add_provider_for_devices([device], options)
answers = onnxruntime.InferenceSession("model.onnx", settings, enable_fallback=0).run(list(expected), inputs)
"""

_HIDDEN_OPTIONS = """\
print("The values of these options are not recorded. Give them as arguments, KEY=VALUE:", {keys!r})
options.update(argument.split("=", 1) for argument in sys.argv[1:] if "=" in argument)
"""
_QNN_PLUGIN_BACKEND = 'options["backend_path"] = plugin.get_qnn_htp_path()\n'

_INFERENCES = {
    "openvino": """
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # They report usage.
import openvino

compiled = openvino.Core().compile_model("model.onnx", "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
answers = compiled(list(inputs.values())).to_tuple()
""",
    "tract": """
import tract

runnable = tract.onnx().load("model.onnx").into_model().into_runnable()
answers = [each.to_numpy() for each in runnable.run([tract.Tensor.from_numpy(x) for x in inputs.values()])]
""",
    "opencv": """
import cv2

engine = [getattr(cv2.dnn, name) for name in ("ENGINE_OPENCV", "ENGINE_NEW") if hasattr(cv2.dnn, name)][:1]
net = cv2.dnn.readNetFromONNX("model.onnx", *engine)
for name, array in inputs.items():
    net.setInput(np.atleast_1d(array.astype(np.float32)) if cv2.getVersionMajor() < 5 else array, name)
answers = net.forward(list(expected))
""",
    "mnn": """
import _tools  # The converter behind the command mnnconvert, which reports usage.
import MNN

_tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", "model.onnx", "--MNNModel", "model.mnn"])
if not os.path.exists("model.mnn"):
    sys.exit("REFUSED: the converter wrote no model")
net = MNN.nn.load_module_from_file("model.mnn", [], [], precision_mode=MNN.expr.PrecisionMode.High)
info, values = net.get_info(), []
for name, port in zip(info["inputNames"], info["inputs"]):
    dtype = {"float": np.float32, "uint8": np.uint8}.get(repr(port.dtype).rpartition(".")[2], np.int32)
    value = MNN.expr.placeholder(list(inputs[name].shape), MNN.expr.NCHW, port.dtype)
    if inputs[name].size:
        value.write(inputs[name].astype(dtype))
    values.append(MNN.expr.convert(value, port.data_format))
results = dict(zip(info["outputNames"], (MNN.expr.convert(y, MNN.expr.NCHW) for y in net.onForward(values))))
answers = [np.reshape(y.read() if y.size else [], y.shape) for y in map(results.get, expected)]
""",
    "ncnn": r"""
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import ncnn

pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")  # Importing the package would need PyTorch.
shapes = [f"{list(x.shape)}{x.dtype.kind}{x.itemsize * 8}".replace(" ", "") for x in inputs.values()]
dynamic = [f"inputshape={','.join(shapes)}"] if HAS_DYNAMIC_INPUTS else []
done = subprocess.run([pnnx, "model.onnx", "fp16=0", *dynamic], capture_output=True)
if done.returncode or not Path("model_ncnn.py").exists():
    sys.exit(f"{done.stderr.decode(errors='replace')}REFUSED: pnnx ended with the code {done.returncode}")
# ncnn holds the batch axis apart, and only pnnx's example says which that is. 233 stands for none.
found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", Path("model_ncnn.py").read_text())
axes = {name: int(axis) for name, axis in found}
net = ncnn.Net()
net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
if net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin"):
    sys.exit("REFUSED: ncnn does not load what pnnx wrote")
with net.create_extractor() as extractor:
    for index, x in enumerate(inputs.values()):
        x = np.atleast_1d(x.astype(np.int32 if x.dtype.kind == "i" else np.float32))
        extractor.input(f"in{index}", ncnn.Mat(x, batch_index=axes.get(f"in{index}", 233)).clone())
    names = [f"out{index}" for index in range(len(expected))]
    answers = [np.array(extractor.extract(name)[1].numpy(batch_index=axes.get(name, 233))) for name in names]
""",
}
