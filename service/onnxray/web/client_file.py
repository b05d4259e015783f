"""/onnxray.pyz: `onnxray push` and `onnxray accept` as one file, packed from the installed source."""

import io
import zipfile
from functools import cache
from importlib import resources

from flask import Blueprint, Flask, Response

from onnxray.web.guard import public

# What the client imports from the rest of onnxray. These too keep to Python 3.9 and its standard library.
_SHARED_MODULES = (
    "__init__.py",
    *("modelfile/locations.py", "modelfile/skeleton.py", "modelfile/sniff.py", "modelfile/wire.py"),
    "modelfile/part_names.py",
    "report/errors.py",
    *("text/blocks.py", "text/cleaning.py", "text/junit.py"),
    *("text/names.py", "text/plain.py", "text/units.py"),
)
# Their own __init__.py is left out, since it may import what the client has no use for.
_BARE_PACKAGES = ("modelfile", "report", "text")
_ENTRY_POINT = b"""\
import sys

if sys.version_info < (3, 9):
    sys.stderr.write("onnxray needs Python 3.9 or later.\\n")
    sys.exit(2)

from onnxray.client.main import main

sys.exit(main(sys.argv[1:]))
"""

blueprint = Blueprint("client_file", __name__)


def register(app: Flask) -> None:
    app.register_blueprint(blueprint)


@blueprint.get("/onnxray.pyz")
@public
def download() -> Response:
    headers = {"Content-Disposition": "attachment; filename=onnxray.pyz"}
    return Response(packed_client(), mimetype="application/zip", headers=headers)


@cache
def packed_client() -> bytes:
    """Returns the zip application. One release always gives the same bytes, so a build can pin their digest."""
    package = resources.files("onnxray")
    client = [f"client/{file.name}" for file in package.joinpath("client").iterdir()]
    modules = [name for name in (*client, *_SHARED_MODULES) if name.endswith(".py")]
    sources = {f"onnxray/{name}": package.joinpath(name).read_bytes() for name in modules}
    sources |= {f"onnxray/{name}/__init__.py": b"" for name in _BARE_PACKAGES}
    sources["__main__.py"] = _ENTRY_POINT

    packed = io.BytesIO()
    packed.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(packed, "w") as archive:  # Uncompressed, so that it needs no zlib.
        for name in sorted(sources):
            archive.writestr(zipfile.ZipInfo(name), sources[name])
    return packed.getvalue()
