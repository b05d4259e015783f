"""Seeds in the shapes of real networks: a batch of one image or one sequence, and weights that broadcast.

ONNX's node tests have few of these, and converters that are made for networks take other paths for them. Each is a
graph in onnx.parser syntax, whose outputs' types are inferred.
"""

import math

_IMAGE, _TOKENS, _FEATURES = "float[1,8,6,6]", "float[1,5,8]", "float[1,8]"


def _weight(*shape: int, name: str = "w") -> str:
    numbers = ", ".join(f"{0.2 + index * 7 % 11 / 10:.1f}" for index in range(math.prod(shape)))
    return f"float{list(shape) if shape else ''} {name} = {{{numbers}}}"


def _integers(name: str, *numbers: int) -> str:
    return f"int64[{len(numbers)}] {name} = {{{', '.join(map(str, numbers))}}}"


def _layer(shape: str, call: str, *stored: str, more: str = "") -> str:
    return f"({shape} x{more}) => (y) <{', '.join(stored)}> {{ y = {call} }}".replace("<> ", "")


def _recurrent(op_type: str, gates: int, directions: int) -> str:
    """As PyTorch writes it. pnnx takes the node only with what follows it, and OpenCV only if its states go unread."""
    stored = [
        _weight(directions, gates * 2, 3),
        _weight(directions, gates * 2, 2, name="r"),
        _weight(directions, gates * 4, name="b"),
        f"float[{directions},1,2] h = {{{', '.join(['0'] * directions * 2)}}}",
        _integers("s", 1) if directions == 1 else _integers("s", 0, 0, -1),
    ]
    attributes = "hidden_size = 2" + ', direction = "bidirectional"' * (directions == 2)
    attributes += ", linear_before_reset = 1" * (op_type == "GRU")
    first, last = ("h, h", "yh, yc") if op_type == "LSTM" else ("h", "yh")
    rest = (
        "y = Squeeze(a, s)"
        if directions == 1
        else "t = Transpose <perm = [0, 2, 1, 3]> (a)  y = Reshape(t, s)"
    )
    node = f'a, {last} = {op_type} <{attributes}> (x, w, r, b, "", {first})'
    return f"(float[4,1,3] x) => (y) <{', '.join(stored)}> {{ {node}  {rest} }}"


_WINDOW = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"
_AXES = ((_IMAGE, 1), (_IMAGE, 2), (_IMAGE, 3), (_TOKENS, 1), (_TOKENS, -1))

LAYER_SEEDS = [
    *(
        _layer(shape, f"{op_type}({operands})", _weight(*weight))
        for op_type in ("Add", "Sub", "Mul", "Div")
        for shape, weight in ((_IMAGE, (8, 1, 1)), (_TOKENS, (8,)), (_TOKENS, ()))
        for operands in ("x, w", "w, x")
    ),
    _layer(_IMAGE, "Mul(x, gate)", more=", float[1,8,1,1] gate"),
    _layer("float[1,8,1,1]", "Mul(x, image)", more=f", {_IMAGE} image"),
    _layer(_IMAGE, "Add(x, skip)", more=f", {_IMAGE} skip"),
    _layer(_TOKENS, "Sub(x, mean)", more=", float[1,5,1] mean"),
    _layer(_TOKENS, "Pow(x, two)", "float two = {2}"),
    _layer(_IMAGE, "PRelu(x, w)", _weight(8, 1, 1)),
    _layer(_IMAGE, "Clip(x, low, high)", "float low = {0.3}", "float high = {0.6}"),
    # Several channels, one channel, and an embedding.
    *(
        _layer(shape, f"Gather <axis = {axis}> (x, i)", indices)
        for shape, axis in ((_IMAGE, 1), (_TOKENS, 1), (_TOKENS, 2))
        for indices in (_integers("i", 3, 0, 4, 1), "int64 i = {2}")
    ),
    _layer("int64[1,5]", "Gather(w, x)", _weight(4, 8)),
    *(
        _layer(
            shape,
            "Slice(x, a, b, axes, steps)",
            *map(_integers, ("a", "b", "axes", "steps"), (1, 5, axis, step)),
        )
        for shape, axis, step in ((_IMAGE, 1, 1), (_IMAGE, 2, 2), (_TOKENS, 1, 1), (_TOKENS, 2, 1))
    ),
    *(_layer(shape, f"Concat <axis = {axis}> (x, z)", more=f", {shape} z") for shape, axis in _AXES),
    _layer(_TOKENS, "Concat <axis = 1> (w, x)", _weight(1, 1, 8)),
    *(_layer(shape, f"Softmax <axis = {axis}> (x)") for shape, axis in (*_AXES, (_FEATURES, 1))),
    *(
        f"({shape} x) => (y, z) <{_integers('s', 3, 5)}> {{ y, z = Split <axis = {axis}> (x, s) }}"
        for shape, axis in ((_IMAGE, 1), (_TOKENS, 2))
    ),
    *(
        _layer(shape, f"Transpose <perm = {order}> (x)")
        for shape, order in (
            (_IMAGE, [0, 2, 3, 1]),
            (_IMAGE, [0, 2, 1, 3]),
            (_TOKENS, [0, 2, 1]),
            (_TOKENS, [1, 0, 2]),
            ("float[1,2,4,3,3]", [0, 2, 1, 3, 4]),
        )
    ),
    *(
        _layer(shape, "Reshape(x, s)", _integers("s", *sizes))
        for shape, sizes in (
            (_IMAGE, (1, -1)),
            (_IMAGE, (1, 8, 36)),
            (_IMAGE, (1, 2, 4, 6, 6)),
            (_TOKENS, (1, 5, 2, 4)),
            (_TOKENS, (-1, 8)),
        )
    ),
    _layer("float[1,8,1,1]", "Flatten(x)"),
    _layer("float[1,8,1]", "Squeeze(x, axes)", _integers("axes", 2)),
    _layer(_TOKENS, "Unsqueeze(x, axes)", _integers("axes", 1)),
    _layer("float[1,1,8]", "Expand(x, s)", _integers("s", 1, 5, 8)),
    _layer(_IMAGE, "Pad(x, p)", _integers("p", 0, 0, 1, 2, 0, 0, 1, 0)),
    *(
        _layer(shape, f"ReduceMean <axes = {axes}, keepdims = {keeps}> (x)")
        for shape, axes, keeps in ((_IMAGE, [2, 3], 0), (_IMAGE, [2, 3], 1), (_TOKENS, [-1], 1))
    ),
    _layer(_IMAGE, f"MaxPool <{_WINDOW}, ceil_mode = 0, dilations = [1, 1]> (x)"),
    _layer(_IMAGE, "MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)"),
    _layer(_IMAGE, f"AveragePool <{_WINDOW}, count_include_pad = 1> (x)"),
    *(
        _layer(_IMAGE, f"Conv <{_WINDOW}, dilations = [1, 1], group = {group}> (x, w{bias})", more=ports)
        for group, bias, ports in (
            (1, "", ", float[2,8,3,3] w"),
            (8, ", b", ", float[8,1,3,3] w, float[8] b"),
        )
    ),
    *(
        _layer(_IMAGE, f'Resize <{attributes}> (x, "", s)', "float[4] s = {1, 1, 2, 2}")
        for attributes in (
            'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
            'mode = "linear", coordinate_transformation_mode = "half_pixel", nearest_mode = "floor"',
        )
    ),
    _layer(_TOKENS, "LayerNormalization <axis = -1> (x, w, b)", more=", float[8] w, float[8] b"),
    _layer("float[1,2,5,4]", "MatMul(x, keys)", more=", float[1,2,4,5] keys"),
    _layer(
        _FEATURES, "Gemm <alpha = 1.0, beta = 1.0, transB = 1> (x, w, b)", more=", float[3,8] w, float[3] b"
    ),
    # A lone Identity leaves a converter no layer at all.
    f"({_FEATURES} x) => (y) {{ same = Identity(x)  y = Relu(same) }}",
    # Each of these forms has one node test at most, which is too few to tell it from what else that test has.
    *(
        _layer(shape, f"{op_type}(x, z)", more=f", {other} z")
        for op_type in ("Add", "Sub", "Mul", "Div", "Pow")
        for shape, other in (
            ("float[2,3,4]", "float[4]"),
            ("float[2,3,4]", "float[2,3,4]"),
            ("float[4]", "float[4]"),
        )
    ),
    *(
        _layer(shape, "Unsqueeze(x, axes)", _integers("axes", *axes))
        for shape, axes in ((_FEATURES, (2, 3)), ("float[2,3,4]", (0, 4)))
    ),
    *(
        _layer("float[2,4]", "Gemm(x, w, b)", more=f", float[4,3] w, {bias} b")
        for bias in ("float[1,3]", "float[2,3]", "float[1]")
    ),
    *(
        _layer("float[1,2,8]", f"{op_type} <kernel_shape = [2], strides = [2]> (x)")
        for op_type in ("MaxPool", "AveragePool")
    ),
    # Their node tests are nearly all on vectors, which OpenCV holds as columns and then broadcasts wrongly.
    *(
        _layer(_TOKENS, f"{op_type}(x, w)", _weight(*weight))
        for op_type in ("Max", "Min", "Sum", "Mean", "Pow")
        for weight in ((), (1, 5, 8))
    ),
    *(_layer("float[4]", f"{op_type}(x, w)", _weight()) for op_type in ("Add", "Sub", "Mul", "Div")),
    _layer("float[2,3]", "Pow(x, z)", more=", float[2,3] z"),
    f"({_TOKENS} x) => (y, z, u) <{_integers('s', 2, 3, 3)}> {{ y, z, u = Split <axis = 2> (x, s) }}",
    _layer(
        _IMAGE,
        "AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0], count_include_pad = 1> (x)",
    ),
    *(
        _recurrent(op_type, gates, directions)
        for op_type, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
        for directions in (1, 2)
    ),
    *(
        _layer(
            _IMAGE, f'Pad <mode = "{mode}"> (x, p{value})', _integers("p", 0, 0, 1, 2, 0, 0, 1, 0), *stored
        )
        for mode, value, stored in (
            ("constant", ", w", [_weight()]),
            ("constant", "", []),
            ("reflect", "", []),
        )
    ),
    # A mask, a gate or a statistic that is computed at run time.
    *(
        _layer(shape, f"{op_type}(x, z)", more=f", {other} z")
        for op_type in ("Add", "Sub", "Div", "Pow", "Max", "Min", "Less", "Greater")
        for shape, other in ((_IMAGE, "float[1,1,6,6]"), (_TOKENS, "float"))
    ),
]
