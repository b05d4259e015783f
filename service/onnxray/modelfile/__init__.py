"""What can be told of a model file without importing onnx, so that the web process can use it."""
