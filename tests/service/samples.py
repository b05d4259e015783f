"""Small models whose figures are plain arithmetic, and archives of them."""

import hashlib
import io
import tarfile
import uuid
import zipfile

from onnx.helper import make_node

from tests.support.builders import delimited, external, graph, model, noise, value, weight


def dense(width=4, activation="Relu", note=None, domain=""):
    """x[batch, 8] times w[8, width], then the activation: 8 * width MACs for each row. Every call differs."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"], name="/dense/MatMul"),
        make_node(activation, ["h"], ["y"], name=f"/act/{activation}", domain=domain),
    ]
    ports = [value("x", ["batch", 8])], [value("y", ["batch", "width"])]
    proto = model(graph(nodes, *ports, [weight("w", 8, width)]), {"": 17} | ({domain: 1} if domain else {}))
    proto.doc_string = f"{note or ''} {uuid.uuid4().hex}"
    return proto.SerializeToString()


def damaged():
    """A model whose upload is accepted and whose analysis fails, since an opset import is no message."""
    return dense() + delimited(8, b"\xff")


def with_data(location="weights/w.bin"):
    """The model's bytes, and its one data file of 8 * 4 floats by name."""
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    stored = [external("w", [8, 4], location=location)]
    proto = model(graph(nodes, [value("x", [1, 8])], [value("y", [1, 4])], stored))
    proto.doc_string = uuid.uuid4().hex
    return proto.SerializeToString(), {location: noise(proto.doc_string, 8, 4).tobytes()}


def chain(length):
    """Node i is "/block.{i // 10}/n{i}". Every tenth is a MatMul by a weight of 4 x 4; the rest are Relu."""
    nodes, stored = [], []
    for index in range(length):
        inputs = [f"t{index}", f"w{index}"] if index % 10 == 0 else [f"t{index}"]
        stored += [weight(name, 4, 4) for name in inputs[1:]]
        op_type = "MatMul" if inputs[1:] else "Relu"
        nodes.append(make_node(op_type, inputs, [f"t{index + 1}"], name=f"/block.{index // 10}/n{index}"))
    return model(
        graph(nodes, [value("t0", [1, 4])], [value(f"t{length}", [1, 4])], stored)
    ).SerializeToString()


def digest(content):
    return hashlib.sha256(content).hexdigest()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, mode="w"):
    """A name may be a TarInfo, for a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name) if isinstance(name, str) else name
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
