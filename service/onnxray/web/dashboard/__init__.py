"""The pages that people browse. They read through the registry, and write through the JSON API."""

from flask import Flask

# Importing a module adds its views to `pages`.
from onnxray.web.dashboard import admin, assets, browse, changes, formats, forms, graph, runs, version  # noqa: F401
from onnxray.web.dashboard.common import pages


def register(app: Flask) -> None:
    app.register_blueprint(pages)
    formats.register(app)
