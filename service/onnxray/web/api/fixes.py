"""Fixing a version."""

from typing import Any

import marshmallow as ma

from onnxray.registry import cancelling
from onnxray.registry.fixes import FixOrder, VersionFixes
from onnxray.registry.records import Window
from onnxray.report.fixes import INT8_MODES, Fix, FixOptions, check_options, why_samples_are_needed
from onnxray.report.runs import TASK_CHOICES
from onnxray.web.api import bodies
from onnxray.web.api.answers import linked_version, list_of, listing
from onnxray.web.api.parameters import Paged, Parameters, Text, choice, wait_field
from onnxray.web.api.routes import NOTHING, VERSION, ResponseSpec, Routes, json_body
from onnxray.web.api.sizes import dims_field, shapes_field, take_sizes
from onnxray.web.context import current_catalog

routes = Routes("fixes", __name__, description="A cleaned, rewritten or quantized copy of a version.")


class WaitingForFix(Parameters):
    wait = wait_field("Seconds to hold the answer until the fix ends. It may come sooner.")


def _switch(meaning: str) -> ma.fields.Boolean:
    return ma.fields.Boolean(
        truthy={True}, falsy={False}, load_default=False, metadata={"description": meaning}
    )


def _share(meaning: str) -> ma.fields.Float:
    return ma.fields.Float(
        load_default=None, validate=ma.validate.Range(0, 1), metadata={"description": meaning}
    )


class FixRequest(ma.Schema):
    target = Text("Rewrite the model until this target takes it.", load_default=None)
    dims = dims_field("Fix named dimensions at these sizes.")
    shapes = shapes_field("Fix the shapes of whole inputs.")
    float16 = _switch("Compute in float16. Inputs and outputs keep their types.")
    int8 = _switch("Quantize to int8, in the form that suits the model and the target.")
    int8_mode = choice(
        INT8_MODES,
        "Calibrate activations on `samples`, quantize them as the model runs, or quantize only weights.",
        load_default=None,
    )
    repair = _switch(
        "Change the attribute that keeps the model from giving the outputs that `samples` expect."
    )
    min_cosine = ma.fields.Float(
        load_default=None,
        validate=ma.validate.Range(0, 1, min_inclusive=False),
        metadata={
            "description": "Keep nodes in float until every output has this cosine with the original's."
        },
    )
    min_kept = _share("The least share of the decisions on `samples` to keep. With `int8` it is 0.95.")
    max_accuracy_drop = _share("The most accuracy to lose on labelled `samples`, such as 0.01.")
    samples = Text("A sample set of the model, to verify and calibrate on.", load_default=None)
    task = choice(TASK_CHOICES, "What the model decides. By default it is recognised.", load_default=None)
    store_as = Text(
        "The model that the result becomes a version of. By default `MODEL-fixed`.", load_default=None
    )

    @ma.post_load
    def _order(self, given: dict[str, Any], **_: Any) -> FixOrder:
        sizes = take_sizes(given)
        target, samples, store_as = given.pop("target"), given.pop("samples"), given.pop("store_as")
        options = FixOptions(dims=sizes.dims, shapes=sizes.shapes, **given)
        if not samples and (reason := why_samples_are_needed(options)):
            raise ma.ValidationError(reason, "samples")
        try:
            check_options(options)
        except ValueError as error:
            raise ma.ValidationError(str(error), "int8") from None
        return FixOrder(options, target, samples, store_as)


@routes.operation(f"GET {VERSION}/fixes", list_of(Fix), query=Paged)
def list_fixes(paging: tuple[Window, object], model: str, ref: str) -> object:
    """List a version's fixes

    Newest first.
    """
    return listing(VersionFixes(current_catalog(), model, ref).page(paging[0]))


@routes.operation(
    f"POST {VERSION}/fixes",
    ResponseSpec(Fix, {201: "The fix has ended; see `outcome`.", 202: "The fix is queued or running."}),
    scope="write",
    query=WaitingForFix,
    body=json_body(FixRequest, {"target": "ort-nnapi", "dims": {"batch": 1}}, required=False),
    errors=(409, 410),
)
def start_fix(options: dict[str, float], model: str, ref: str) -> tuple[Fix, int, dict[str, str]]:
    """Fix a version

    With no options it only cleans up. A result that passes verification becomes a version of the model
    `store_as`, which `stored_as` then names.
    """
    fixes = VersionFixes(current_catalog(), model, ref)
    fix = fixes.get(str(fixes.start(bodies.json_document(FixRequest(), optional=True))), options["wait"])
    location = f"{linked_version(fixes.version).links.fixes}/{fix.id}"
    return fix, 201 if fix.status == "ended" else 202, {"Location": location}


@routes.operation(f"GET {VERSION}/fixes/<fix>", Fix, query=WaitingForFix)
def get_fix(options: dict[str, float], model: str, ref: str, fix: str) -> Fix:
    """Get a fix"""
    return VersionFixes(current_catalog(), model, ref).get(fix, options["wait"])


@routes.operation(f"DELETE {VERSION}/fixes/<fix>", NOTHING, scope="write", errors=(409,))
def cancel_fix(model: str, ref: str, fix: str) -> None:
    """Cancel a fix that has not ended

    It ends as `not_fixed`, and stores nothing.
    """
    cancelling.cancel_fix(current_catalog(), model, ref, fix)
