"""Changes that leave every output as it is.

onnx-ir has passes of the same names, which do not serve here. Its dead code removal also drops optional outputs,
and leaves the initializers of subgraphs. Its lifted constants stay in memory, where large weights must stay on
disk. None of its passes returns the names of what it changed, which a fix lists.
"""
