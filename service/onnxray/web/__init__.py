"""The HTTP API and the dashboard. Nothing here imports onnx."""
