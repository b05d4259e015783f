"""The diff of two versions, and that of two releases."""

from flask import Response

from onnxray.compare import Diff
from onnxray.gate.bundles.changes import BundleDiff, diff_outline
from onnxray.registry.bundles.reading import diff_releases
from onnxray.registry.reports.diffs import StoredDiff
from onnxray.text.blocks import to_markdown
from onnxray.web.api.parameters import Parameters, Text, choice
from onnxray.web.api.routes import BUNDLE, TEXT, ResponseSpec, Routes
from onnxray.web.api.verdict_formats import MARKDOWN
from onnxray.web.context import current_catalog

routes = Routes("gates", __name__, description="What changed, and whether the build may go on.")
bundle_routes = Routes(
    "bundle gates", __name__, description="One policy and one verdict for a bundle's parts."
)


class DiffParameters(Parameters):
    base = Text(
        "`MODEL@REF`. `MODEL` alone means its latest version.", "minilm@latest", longest=300, required=True
    )
    head = Text("Likewise. It may be of another model.", "minilm@latest", longest=300, required=True)
    format = choice(("json", "markdown"), "Markdown suits a pull request's comment.", load_default="json")


class BundleDiffParameters(Parameters):
    base = Text("A label, an alias, or `latest`.", "latest", required=True)
    head = Text("Likewise.", "latest", load_default="latest")
    format = choice(("json", "markdown"), "Markdown gives it in words.", load_default="json")


@routes.operation(
    "GET /diff", ResponseSpec(Diff, other_types={MARKDOWN: TEXT}), query=DiffParameters, errors=(404, 409)
)
def get_diff(options: dict[str, str]) -> object:
    """Compare two versions

    Nodes are matched by structure, so names and order make no difference.
    """
    catalog = current_catalog()
    base, head = (
        catalog.report(each.model, each.version) for each in catalog.pair(options["base"], options["head"])
    )
    changes = StoredDiff(base, head)
    if options["format"] == "markdown":
        return Response(changes.markdown(), mimetype=MARKDOWN)
    return Response(changes.json(), mimetype="application/json")


@bundle_routes.operation(
    f"GET {BUNDLE}/diff",
    ResponseSpec(BundleDiff, other_types={MARKDOWN: TEXT}),
    query=BundleDiffParameters,
    errors=(409,),
)
def get_bundle_diff(options: dict[str, str], bundle: str) -> object:
    """Compare two versions of a bundle, part by part"""
    base, head = (options[side].replace(" ", "+") for side in ("base", "head"))  # An unescaped "+".
    changes = diff_releases(current_catalog(), bundle, base, head)
    if options["format"] == "markdown":
        return Response(to_markdown(diff_outline(changes, bundle)), mimetype=MARKDOWN)
    return changes
