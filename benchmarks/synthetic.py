"""Generated models of any size."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.builders import graph, model, noise, parsed, value, varint

_WIDTH = 16
_BLOCK_NODES = 10


def chain_model(path: Path, nodes: int, *, gain: float = 1) -> Path:
    """Look-alike attention blocks of ten nodes, each with its own small weights, which `gain` scales."""
    rng = np.random.default_rng(0)
    steps, weights, state = [], [], "x"
    for index in range(nodes // _BLOCK_NODES):
        scope = f"/stage.{index // 100}/layer.{index % 100}/"
        weights += [
            numpy_helper.from_array(rng.normal(0, gain, shape).astype(np.float32), scope + name)
            for name, shape in (("w", (_WIDTH, _WIDTH)), ("b", (_WIDTH,)), ("gain", (_WIDTH,)))
        ]
        for op_type, inputs, output, attributes in (
            ("MatMul", ["", "w"], "projected", {}),
            ("Add", ["projected", "b"], "query", {}),
            ("Transpose", ["query"], "key", {"perm": [0, 2, 1]}),
            ("MatMul", ["query", "key"], "scores", {}),
            ("Softmax", ["scores"], "shares", {}),
            ("MatMul", ["shares", ""], "mixed", {}),
            ("Shape", [""], "shape", {}),
            ("Reshape", ["mixed", "shape"], "reshaped", {}),
            ("Add", ["reshaped", ""], "residual", {}),
            ("LayerNormalization", ["residual", "gain"], "out", {}),
        ):
            names = [scope + name if name else state for name in inputs]
            steps.append(
                helper.make_node(op_type, names, [scope + output], f"{scope}{output}_op", **attributes)
            )
        state = scope + "out"
    shape = ["batch", 8, _WIDTH]
    onnx.save(model(graph(steps, [value("x", shape)], [value(state, shape)], weights)), path)
    return path


def heavy_model(path: Path, gigabytes: float, *, external: bool) -> Path:
    """A chain of 4096 by 4096 matrices, written a matrix at a time."""
    side = 4096
    matrix = np.random.default_rng(0).normal(size=(side, side)).astype(np.float32)
    count = round(gigabytes * 1e9 / matrix.nbytes + 0.5)
    steps = [
        helper.make_node("MatMul", [f"h{index}", f"w{index}"], [f"h{index + 1}"]) for index in range(count)
    ]
    proto = model(graph(steps, [value("h0", [1, side])], [value(f"h{count}", [1, side])]))
    data_path = path.with_suffix(".data")
    with (data_path if external else path).open("wb") as file:
        for index in range(count):
            matrix[0, 0] = index
            tensor = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            if external:
                tensor.data_location = TensorProto.EXTERNAL
                for key, entry in (
                    ("location", data_path.name),
                    ("offset", file.tell()),
                    ("length", matrix.nbytes),
                ):
                    tensor.external_data.add(key=key, value=str(entry))
                proto.graph.initializer.append(tensor)
            else:
                file.write(_initializer_head(tensor, matrix.nbytes))
            file.write(matrix.data)
    with path.open("ab") as file:
        file.write(proto.SerializeToString())
    return path


def _initializer_head(tensor: TensorProto, data_bytes: int) -> bytes:
    """What precedes a tensor's data. Protobuf merges repeated graph fields, so each can be a field of its own."""
    head = tensor.SerializeToString() + varint(9 << 3 | 2) + varint(data_bytes)
    head = varint(5 << 3 | 2) + varint(len(head) + data_bytes) + head
    return varint(7 << 3 | 2) + varint(len(head) + data_bytes) + head


def keyword_spotter(path: Path, *, gain: float = 1) -> Path:
    """Four separable convolutions from 49 frames of audio features to 12 words, in 1 MB. `gain` scales one weight."""
    width, steps = 240, []
    shapes = {"stem": (width, 1, 10, 4), "words": (12, width)}
    for block in range(4):
        shapes |= {f"depth{block}": (width, 1, 3, 3), f"point{block}": (width, width, 1, 1)}
        steps.append(f"""
            d{block} = Conv<group = {width}, pads = [1, 1, 1, 1]>(h{block}, depth{block})
            p{block} = Conv(d{block}, point{block})
            h{block + 1} = Relu(p{block})""")
    arrays = {name: noise(name, *shape) * (4 / math.prod(shape[1:])) ** 0.5 for name, shape in shapes.items()}
    arrays["point1"][0] *= gain
    text = f"""spotter (float[batch, 1, 49, 10] features) => (float[batch, 12] logits) {{
        h0 = Conv<strides = [4, 2]>(features, stem) {"".join(steps)}
        pooled = GlobalAveragePool(h4)
        flat = Flatten(pooled)
        logits = Gemm<transB = 1>(flat, words)
    }}"""
    onnx.save(parsed(text, *(numpy_helper.from_array(array, name) for name, array in arrays.items())), path)
    return path


def decoder_model(path: Path, layers: int, *, gain: float = 1) -> Path:
    """A decoder with a cache, of 50 MB a layer, written a matrix at a time. `gain` scales one weight."""
    width, words = 1024, 256
    shapes = {"embedding": (words, width), "head": (width, words)}
    inputs, outputs, steps = ["int64[batch, new] input_ids"], [f"float[batch, new, {words}] logits"], []
    for n in range(layers):
        shapes |= {f"w{name}{n}": (width, width) for name in "qkvo"}
        shapes |= {f"up{n}": (width, 4 * width), f"down{n}": (4 * width, width)}
        inputs += [f"float[batch, past, {width}] past_{kind}_{n}" for kind in ("key", "value")]
        outputs += [f"float[batch, total, {width}] present_{kind}_{n}" for kind in ("key", "value")]
        steps.append(f"""
            x{n} = LayerNormalization(h{n}, ones)
            q{n} = MatMul(x{n}, wq{n})  k{n} = MatMul(x{n}, wk{n})  v{n} = MatMul(x{n}, wv{n})
            present_key_{n} = Concat<axis = 1>(past_key_{n}, k{n})
            present_value_{n} = Concat<axis = 1>(past_value_{n}, v{n})
            keys{n} = Transpose<perm = [0, 2, 1]>(present_key_{n})
            scores{n} = MatMul(q{n}, keys{n})  shares{n} = Softmax(scores{n})
            mixed{n} = MatMul(shares{n}, present_value_{n})  o{n} = MatMul(mixed{n}, wo{n})
            r{n} = Add(x{n}, o{n})  u{n} = MatMul(r{n}, up{n})  a{n} = Relu(u{n})  d{n} = MatMul(a{n}, down{n})
            h{n + 1} = Add(r{n}, d{n})""")
    text = f"""decoder ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        h0 = Gather(embedding, input_ids) {"".join(steps)}
        logits = MatMul(h{layers}, head)
    }}"""
    pool = noise("decoder", 4 * width * width + len(shapes)) / width**0.5
    with path.open("wb") as file:
        file.write(
            parsed(text, numpy_helper.from_array(np.ones(width, np.float32), "ones")).SerializeToString()
        )
        for index, (name, shape) in enumerate(shapes.items()):
            data = (
                pool[index : index + math.prod(shape)] * (1 + index / 1000) * (gain if name == "up1" else 1)
            )
            file.write(
                _initializer_head(
                    TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape), data.nbytes
                )
            )
            file.write(data.data)
    return path


def bundle_folder(folder: Path, parts: int, *, gain: float = 1) -> Path:
    """Tiny parts in pairs: one gives 24 caches, and one takes them. `gain` changes the first."""
    folder.mkdir(parents=True)
    caches = [f"{layer}.encoder.{kind}" for layer in range(12) for kind in ("key", "value")]
    shape = ["batch", "tokens", _WIDTH]
    for index in range(parts):
        weights = [numpy_helper.from_array(noise(str(index), _WIDTH, _WIDTH) * (1 if index else gain), "w")]
        if index % 2:
            inputs, outputs = [f"past_key_values.{name}" for name in caches], ["logits"]
            steps = [
                helper.make_node("Sum", inputs, ["sum"]),
                helper.make_node("MatMul", ["sum", "w"], outputs),
            ]
        else:
            inputs, outputs = ["x"], [f"present.{name}" for name in caches]
            steps = [helper.make_node("MatMul", ["x", "w"], [name]) for name in outputs]
        ports = ([value(name, shape) for name in names] for names in (inputs, outputs))
        name = f"language{index // 2}_decoder{'_with_past' * (index % 2)}.onnx"
        onnx.save(model(graph(steps, *ports, weights)), folder / name)
    return folder
