"""Running a version, and the samples to run it on."""

from contextlib import suppress
from typing import Any

import marshmallow as ma
from flask import Response

from onnxray.modelfile.archives import write_member
from onnxray.registry import cancelling
from onnxray.registry.errors import NotFound
from onnxray.registry.names import LATEST
from onnxray.registry.records import Window, page_of
from onnxray.registry.runs import attachments, sample_sets
from onnxray.registry.runs.sample_sets import SampleSet, SampleSetDetails
from onnxray.registry.runs.version_runs import RunOptions, VersionRuns
from onnxray.report.runs import LOCAL_RUNNER, TASK_CHOICES, Profile, Run
from onnxray.samples import MAX_SAMPLES_BYTES
from onnxray.storage.base import disk_errors
from onnxray.web.api import bodies
from onnxray.web.api.answers import DOWNLOAD, download, download_stream, linked_version, list_of, listing
from onnxray.web.api.parameters import Paged, Parameters, SmallValue, Text, choice, wait_field
from onnxray.web.api.receiving import upload_folder
from onnxray.web.api.routes import BINARY, NOTHING, VERSION, BodySpec, ResponseSpec, Routes, json_body
from onnxray.web.api.sizes import by_name, dims_field, shapes_field, take_sizes
from onnxray.web.context import current_catalog, current_registry

routes = Routes(
    "runs", __name__, description="Whether a version really works, and how it compares with another."
)

_SAMPLES = "/models/<model>/samples"
_UNTIL_IT_ENDS = "Seconds to hold the answer until the run ends. It may come sooner."


class WaitingForRun(Parameters):
    wait = wait_field(_UNTIL_IT_ENDS)


class RunSearch(Paged):
    wait = wait_field("Seconds to hold the answer until the newest run ends. It may come sooner.")


class SamplesParameters(Parameters):
    check = ma.fields.Boolean(
        load_default=True,
        metadata={
            "description": "Refuse samples that do not fit the newest version. False suits a new interface."
        },
    )


class RunRequest(ma.Schema):
    runner = Text("The built-in runner, or one of `GET /runners`.", load_default=LOCAL_RUNNER)
    samples = Text(
        "A sample set of the model. By default the version's own, or `default`.", load_default=None
    )
    generated = ma.fields.Boolean(
        load_default=False,
        metadata={"description": "Generate the inputs in place of samples. `dims` and `shapes` imply it."},
    )
    against = Text(
        "`MODEL@REF`, or a `REF` of this model. By default, the version's baseline.",
        longest=300,
        load_default=None,
    )
    scenario = Text(
        "A scenario of the version, which gives the sizes, values and samples.", load_default=None
    )
    task = choice(TASK_CHOICES, "What the model decides. By default it is recognised.", load_default=None)
    dims = dims_field("The sizes of named dimensions. By default the version's own.")
    shapes = shapes_field("The shapes of whole inputs.")
    values = by_name(SmallValue(), "The values of small inputs, such as flags.")

    @ma.post_load
    def _options(self, given: dict[str, Any], **_: Any) -> RunOptions:
        sizes = take_sizes(given)
        if given["scenario"] is not None and (sizes or given.get("values") or given["samples"] is not None):
            raise ma.ValidationError(
                "It has sizes of its own, so give no samples, dims, shapes or values.", "scenario"
            )
        if given["samples"] is not None and (sizes or given["generated"]):
            raise ma.ValidationError(
                "They have sizes of their own. Give either samples, or sizes for generated inputs.", "samples"
            )
        return RunOptions(sizes=sizes, **given)


@routes.operation(f"GET {VERSION}/runs", list_of(Run), query=RunSearch, errors=(409,))
def list_runs(search: tuple[Window, dict[str, float]], model: str, ref: str) -> object:
    """List a version's runs

    Newest first.
    """
    window, options = search
    runs = VersionRuns(current_catalog(), model, ref)
    if options["wait"]:
        with suppress(NotFound):
            runs.get(LATEST, options["wait"])
    return listing(runs.page(window))


@routes.operation(
    f"POST {VERSION}/runs",
    ResponseSpec(Run, {201: "The run has ended; see `outcome`.", 202: "The run is queued or running."}),
    scope="write",
    query=WaitingForRun,
    body=json_body(
        RunRequest, {"against": "minilm@latest", "dims": {"sequence_length": 128}}, required=False
    ),
    errors=(409, 410),
)
def start_run(options: dict[str, float], model: str, ref: str) -> tuple[Run, int, dict[str, str]]:
    """Run a version again

    On other samples, at other sizes, or against another version.
    """
    runs = VersionRuns(current_catalog(), model, ref)
    run = runs.get(str(runs.start(bodies.json_document(RunRequest(), optional=True))), options["wait"])
    location = f"{linked_version(runs.version).links.runs}/{run.id}"
    return run, 201 if run.status == "ended" else 202, {"Location": location}


@routes.operation(f"GET {VERSION}/runs/<run>", Run, query=WaitingForRun, errors=(409,))
def get_run(options: dict[str, float], model: str, ref: str, run: str) -> Run:
    """Get a run"""
    return VersionRuns(current_catalog(), model, ref).get(run, options["wait"])


@routes.operation(f"DELETE {VERSION}/runs/<run>", NOTHING, scope="write", errors=(409,))
def cancel_run(model: str, ref: str, run: str) -> None:
    """Cancel a run that has not ended

    It ends as `not_tried`, so a rule that needs it fails until the version is pushed again.
    If its checks have ended, it keeps them, and lacks only the later measurements.
    """
    cancelling.cancel_run(current_catalog(), model, ref, run)


@routes.operation(f"GET {VERSION}/runs/<run>/profile", Profile, errors=(409,))
def get_profile(model: str, ref: str, run: str) -> Response:
    """Get a run's measured time by node, operator and module"""
    return Response(VersionRuns(current_catalog(), model, ref).profile_json(run), mimetype="application/json")


@routes.operation(f"GET {VERSION}/runs/<run>/reproducer", DOWNLOAD, errors=(409, 429))
def get_reproducer(model: str, ref: str, run: str) -> Response:
    """Download the smallest model and input that show an engine's wrong answer, refusal or failure

    A zip archive of what `onnxray run --reproducer` writes. Only a run on another engine than
    ONNX Runtime's CPU can have one.
    """
    found = VersionRuns(current_catalog(), model, ref).get(run)
    archive = attachments.reproducer(current_registry(), found)
    return download(f"{model}-run-{found.id}-reproducer.zip", [archive])


@routes.operation(f"GET {_SAMPLES}", list_of(SampleSet), query=Paged)
def list_samples(paging: tuple[Window, object], model: str) -> object:
    """List a model's sample sets"""
    return listing(page_of(sample_sets.list_sets(current_catalog(), model), paging[0]))


@routes.operation(f"GET {_SAMPLES}/<name>", SampleSetDetails)
def get_samples(model: str, name: str) -> SampleSetDetails:
    """Get what a sample set holds"""
    return sample_sets.get_set(current_catalog(), model, name)


@routes.operation(f"GET {_SAMPLES}/<name>/file", DOWNLOAD, errors=(410, 429))
def get_samples_file(model: str, name: str) -> Response:
    """Download a sample set as it was uploaded"""
    extension, stream = sample_sets.open_set(current_catalog(), model, name)
    return download_stream(f"{model}-{name}{extension}", stream)


@routes.operation(
    f"PUT {_SAMPLES}/<name>",
    ResponseSpec(SampleSetDetails, {200: "Replaced.", 201: "Created."}),
    scope="write",
    query=SamplesParameters,
    body=BodySpec({"application/octet-stream": {"schema": BINARY}}),
    errors=(507,),
)
def set_samples(options: dict[str, bool], model: str, name: str) -> tuple[SampleSetDetails, int]:
    """Store a sample set

    The body is an .npz whose keys name inputs and any expected outputs, or an archive of such files or of
    `test_data_set_N` folders. Every run that names no samples uses the set called `default`.
    """
    catalog = current_catalog()
    sample_sets.check_name(catalog, model, name)
    limit = min(MAX_SAMPLES_BYTES, current_registry().settings.max_upload_bytes)
    with upload_folder() as folder:
        with disk_errors():
            file = write_member(name, bodies.chunks(limit, "Keep fewer cases."), folder / "samples")
        created = sample_sets.put_set(catalog, model, name, file, must_fit=options["check"])
    return sample_sets.get_set(catalog, model, name), 201 if created else 200


@routes.operation(f"DELETE {_SAMPLES}/<name>", NOTHING, scope="write")
def delete_samples(model: str, name: str) -> None:
    """Delete a sample set

    The runs that used it stay.
    """
    sample_sets.delete_set(current_catalog(), model, name)
