"""The runners, with the built-in one."""

from flask import Blueprint, render_template

from onnxray.registry.runners import roster
from onnxray.web.context import current_registry

pages = Blueprint("runners", __name__)


@pages.get("/runners")
def listing() -> str:
    registry = current_registry()
    return render_template(
        "runners.html", local=roster.describe(registry), runners=roster.list_runners(registry)
    )
