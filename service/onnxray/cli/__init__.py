"""The `onnxray` command."""
