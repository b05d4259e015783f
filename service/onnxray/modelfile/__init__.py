"""Reads and writes model files. Only `editing` imports onnx, so the web process can use the rest.

The one-file client holds locations, skeleton, sniff and wire, so those keep to Python 3.9 and its standard library.
"""
