"""The Pad nodes that ONNX Runtime merges into their reader before it asks a provider."""

from onnxray.report.graph import Node


def absorbs_padding(reader: Node, source: Node) -> bool:
    """Whether `source` is a Pad that only puts zeros around the image of this Conv or AveragePool."""
    if (
        source.op_type != "Pad"
        or len(source.inputs) > 3
        or source.attributes.get("mode", "constant") != "constant"
    ):
        return False
    if any(value.constant != "always" for value in source.inputs[1:]):
        return False
    pads = source.inputs[1].value if len(source.inputs) > 1 else source.attributes.get("pads")
    fill = source.inputs[2].value if len(source.inputs) > 2 else [source.attributes.get("value", 0)]
    if (
        not isinstance(pads, list)
        or fill != [0]
        or not all(isinstance(each, int) and each >= 0 for each in pads)
    ):
        return False
    middle, settings = len(pads) // 2, reader.attributes
    own_pads = settings.get("pads")
    leaves_out_its_own = (
        settings.get("count_include_pad") == 0 and isinstance(own_pads, list) and any(own_pads)
    )
    pads_only_the_image = not any([*pads[:2], *pads[middle : middle + 2]])
    return pads_only_the_image and settings.get("auto_pad", "NOTSET") == "NOTSET" and not leaves_out_its_own
