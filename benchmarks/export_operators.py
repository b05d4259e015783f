"""Export the samples with which PyTorch tests its own operators: export_operators.py FOLDER

Each becomes NAME.onnx, with its inputs in NAME.npz. What nobody could ship is left out: a sample with an empty
input or output, and an export that ONNX Runtime cannot run on the CPU.
It runs in the environment of `harness.torch_python`.
"""

import logging
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import onnx
import onnxruntime
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_flatten, tree_unflatten

_MOST_SAMPLES = 40  # Of one operator in one type, since some have thousands.
_SHARES = {torch.float32: 1, torch.float16: 0.3, torch.int64: 0.3}
_SHARE_FOR_DYNAMO = 0.1  # It takes thirty times as long.
_MOST_FAILURES = 4  # Of exports, before an operator that has had none is given up.


class Call(torch.nn.Module):
    """One call of an operator. The tensors that are not passed in are stored, as weights are."""

    def __init__(self, operator: Callable[..., object], arguments: object, *, stores: bool) -> None:
        super().__init__()
        self.operator = operator
        self.leaves, self.structure = tree_flatten(arguments)
        tensors = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.passed = tensors[:1] if stores else tensors
        self.has_empty_tensor = any(self.leaves[at].numel() == 0 for at in self.passed)

    def forward(self, *inputs: torch.Tensor) -> object:
        given = dict(zip(self.passed, inputs, strict=True))
        leaves = [given.get(at, leaf) for at, leaf in enumerate(self.leaves)]
        first, others, named = tree_unflatten(leaves, self.structure)
        return self.operator(first, *others, **named)


def export(call: Call, path: Path, chance: Random) -> None:
    inputs = {f"x{at}": call.leaves[at].clone() for at in call.passed}
    options = {"dynamo": False, "opset_version": chance.choice((13, 17, 17, 20))}
    if chance.random() < _SHARE_FOR_DYNAMO:
        options = {"dynamo": True, "external_data": False, "verbose": False}
    feed = {name: each.numpy().copy() for name, each in inputs.items()}
    torch.onnx.export(call.eval(), tuple(inputs.values()), path, input_names=list(inputs), **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})
    if any(isinstance(each, np.ndarray) and not each.size for each in outputs):
        raise ValueError("An output is empty.")
    np.savez(path.with_suffix(".npz"), **feed)


def export_samples(info: OpInfo, folder: Path) -> None:
    exported = failed = 0
    for dtype in (each for each in _SHARES if each in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        for number, sample in enumerate(islice(info.sample_inputs("cpu", dtype), _MOST_SAMPLES)):
            name = f"{info.full_name}-{number}-{str(dtype).removeprefix('torch.')}"
            chance, path = Random(name), folder / f"{name}.onnx"
            call = Call(info.op, (sample.input, sample.args, sample.kwargs), stores=chance.random() < 0.5)
            if chance.random() >= _SHARES[dtype] or not call.passed or call.has_empty_tensor:
                continue
            if failed >= _MOST_FAILURES and not exported:
                return
            try:
                export(call, path, chance)
                exported += 1
            except Exception:  # The exporters raise errors of many kinds.
                path.unlink(missing_ok=True)
                failed += 1


def main(folder: Path) -> None:
    """Each operator gets a process, since some samples crash the exporter."""
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), dynamo=True)  # The forks share its imports.
    for info in op_db:
        process = multiprocessing.get_context("fork").Process(target=export_samples, args=(info, folder))
        process.start()
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
