"""Small image models with a dynamic height and width that do not work at every size."""

from tests.support.builders import parsed, tensor, weight

_IMAGE = "float[batch, 3, height, width] x"
_HALVE = "Conv<strides = [2, 2], pads = [1, 1, 1, 1], kernel_shape = [3, 3]>"


def recogniser():
    """Reads a line of text from three rows of features, so its height must be from 41 to 48."""
    return parsed(
        f"""g ({_IMAGE}) => (float[batch, ?, 10] y) {{
            a = {_HALVE}(x, first)
            b = {_HALVE}(a, next)
            c = {_HALVE}(b, next)
            d = MaxPool<kernel_shape = [2, 1], strides = [2, 1]>(c)
            columns = Transpose<perm = [0, 3, 1, 2]>(d)
            steps = Reshape(columns, flat)
            scores = MatMul(steps, letters)
            y = Softmax(scores)
        }}""",
        weight("first", 4, 3, 3, 3),
        weight("next", 4, 4, 3, 3),
        tensor("flat", [0, 0, -1], "int64"),
        weight("letters", 12, 10),
    )


def detector(levels):
    """A feature pyramid with skip connections, whose sides must be multiples of 2 to the power of `levels`."""
    lines = ["down0 = Conv<pads = [1, 1, 1, 1], kernel_shape = [3, 3]>(x, first)"]
    lines += [f"down{level + 1} = {_HALVE}(down{level}, next)" for level in range(levels)]
    lines += [f"up{levels} = Relu(down{levels})"]
    for level in reversed(range(levels)):
        lines += [
            f'wide{level} = Resize<mode = "nearest", nearest_mode = "floor", '
            f'coordinate_transformation_mode = "asymmetric">(up{level + 1}, "", twice)',
            f"joined{level} = Concat<axis = 1>(wide{level}, down{level})",
            f"up{level} = Conv<kernel_shape = [1, 1]>(joined{level}, mix)",
        ]
    body = "\n".join(lines)
    return parsed(
        f"g ({_IMAGE}) => (float[batch, 4, ?, ?] y) {{ {body} y = Sigmoid(up0) }}",
        weight("first", 4, 3, 3, 3),
        weight("next", 4, 4, 3, 3),
        weight("mix", 4, 8, 1, 1),
        tensor("twice", [1, 1, 2, 2], "float32"),
    )
