"""Advice that no replacement carries out: it needs a new export, a new quantization or a newer opset."""

from onnxray.targets.rewrites.table import advise

advise(
    "Attention com.microsoft::Attention com.microsoft::MultiHeadAttention",
    "MatMul Mul Add Softmax Reshape Transpose",
)
advise(
    "ConvInteger DynamicQuantizeLinear MatMulInteger",
    "QuantizeLinear DequantizeLinear",
    "Quantize statically in the QDQ format instead, or deploy the float model.",
)
advise("GRU LSTM", "MatMul Add Mul Sigmoid Tanh", "Export one step of the cell, and loop in the caller.")
advise("com.microsoft::DynamicQuantizeLSTM", "LSTM", "Leave the LSTM out of the quantization.")
advise("Scatter", "ScatterElements", "Rename it ScatterElements, which replaced it at opset 11.", opset=11)
advise("Upsample", "Resize", "Write it as Resize, which replaced it at opset 10.", opset=10)
