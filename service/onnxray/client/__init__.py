"""The HTTP client, and the commands that call a service from a build: `push` and `accept`.

The service hands out this source as /onnxray.pyz, so it must run on Python 3.9 with the standard library alone.
From the rest of onnxray it may import only what web/client_file.py lists. The service renders every verdict.
"""
