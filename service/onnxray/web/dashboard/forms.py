"""What forms look up, so that a form can stand on any page without that page's view knowing of it."""

from contextlib import suppress

from flask import g, render_template, request

from onnxray.registry import names
from onnxray.registry.bundles import reading
from onnxray.registry.errors import Invalid, NotFound, Refusal
from onnxray.registry.records import Version
from onnxray.registry.runners import roster
from onnxray.registry.runs import sample_sets
from onnxray.registry.runs.requests import DEFAULT_SAMPLES, RunRequest
from onnxray.registry.runs.version_runs import VersionRuns
from onnxray.registry.scenarios import version_scenarios
from onnxray.report.dimensions import dims_of_input
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER
from onnxray.report.structure import Summary
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.common import find_gate, pages
from onnxray.web.dashboard.runs import run_standing, runs_of


@pages.app_template_global()
def aliases_of(model: str) -> dict[str, str]:
    """Returns each alias's version label."""
    return {each.alias: each.version for each in current_catalog().aliases(model)}


@pages.app_template_global()
def is_unlimited_admin() -> bool:
    """Targets, runners and webhooks concern every model, so an admin of some models may not change them."""
    return "access" in g and g.access.allows("admin") and not g.access.pattern


@pages.app_template_global()
def runner_choices() -> dict[str, str]:
    """Returns the runners that can be asked for a run, each with its words in a list."""
    registry = current_registry()
    built_in = {LOCAL_RUNNER: f"{LOCAL_RUNNER} (built in)"} if registry.settings.run == "on" else {}
    return built_in | {
        runner.name: f"{runner.name} ({runner.runtime.in_words}, {runner.status})"
        for runner in roster.list_runners(registry)
    }


@pages.app_template_global()
def samples_of(model: str) -> list[sample_sets.SampleSet]:
    return sample_sets.list_sets(current_catalog(), model)


@pages.app_template_global()
def sample_choices(version: Version) -> list[sample_sets.SampleSet]:
    """Leaves out `default` if the version has samples of its own, which that name would then mean."""
    has_own = usual_request(version).samples != DEFAULT_SAMPLES
    return [each for each in samples_of(version.model) if not (has_own and each.name == DEFAULT_SAMPLES)]


@pages.app_template_global()
def scenario_names(version: Version) -> list[str]:
    return list(version_scenarios.scenario_names(current_catalog(), version.model, version.version))


@pages.app_template_global()
def usual_request(version: Version) -> RunRequest:
    return VersionRuns(current_catalog(), version.model, version.version).usual_request()


@pages.app_template_global()
def is_all_of_its_model(version: Version) -> bool:
    """Whether the model has no other version, no policy and no samples."""
    model = current_catalog().model(version.model)
    return model.version_count == 1 and not model.has_policy and not samples_of(model.name)


@pages.app_template_global()
def editable_sizes(summary: Summary, given: InputSizes) -> InputSizes:
    """Returns the sizes for a form's fields: as they were given, then the dimensions that those leave open.

    A dimension that a shape or a list of values settles gets no field, since the two could disagree.
    """
    shapes, settled = {}, set[str]()
    for port in summary.inputs:
        if port.name in given.shapes:
            shapes[port.name] = given.shapes[port.name]
        if port.name in shapes or isinstance(summary.values.get(port.name), list):
            settled |= dims_of_input(port, summary.dims)
    dims = {name: size for name, size in summary.dims.items() if name in given.dims or name not in settled}
    return InputSizes(dims, shapes, summary.values)


# What a dialog asks while it is being filled in. The answer is empty if there is nothing to say.


@pages.get("/upload/destination")
def upload_destination() -> str:
    """Says whose history an upload would join, and which of its versions the upload could complete."""
    catalog, is_bundle = current_catalog(), "bundle" in request.args
    name = request.args.get("bundle" if is_bundle else "model", "")
    with suppress(NotFound, Invalid):
        names.check_model_name(name)
        owner = reading.get_bundle(catalog, name) if is_bundle else catalog.model(name)
        latest, parts = _version_and_parts(name, names.LATEST, is_bundle=is_bundle)
        return render_template(
            "parts/upload_destination.html",
            owner=owner,
            latest=latest,
            is_bundle=is_bundle,
            is_own_page="own" in request.args,
            lacks_data=any(part.data_complete is False for part in parts),
        )
    return ""


@pages.get("/alias/warning")
def alias_warning() -> str:
    """Says what is known against the version that an alias is about to point to."""
    is_bundle = "bundle" in request.args
    name, ref = (
        request.args.get("bundle" if is_bundle else "model", ""),
        request.args.get("version", "").strip(),
    )
    with suppress(NotFound, Invalid):
        names.check_model_name(name)
        if ref != names.LATEST:
            names.check_label(ref)
        version, parts = _version_and_parts(name, ref, is_bundle=is_bundle)
        faults = ["It failed its gate."] if _fails_gate(version) else []
        for part in parts:
            faults += [f"{part.model}: {fault}" if is_bundle else fault for fault in _faults_of(part)]
        return render_template("parts/alias_warning.html", version=version, faults=faults)
    return ""


def _version_and_parts(
    name: str, ref: str, *, is_bundle: bool
) -> tuple[Version | reading.Release, list[Version]]:
    """Returns a bundle's version with its parts, or a model's version as its own only part."""
    if is_bundle:
        release = reading.get_release(current_catalog(), name, ref)
        return release, list(release.parts)
    version = current_catalog().version(name, ref)
    return version, [version]


def _fails_gate(version: Version | reading.Release) -> bool:
    if version.verdict is None and isinstance(version, Version):
        with suppress(Refusal):  # It has no report, or the stored policy cannot judge it now.
            gate = find_gate(current_catalog().report(version.model, version.version))
            return gate is not None and not gate.verdict.passed
    return version.verdict == "failed"


def _faults_of(version: Version) -> list[str]:
    if version.status == "failed":
        return ["Its analysis failed, so it cannot take an alias."]
    if version.data_complete is False:
        return ["Some of its data is missing."]
    faults = ["Its report has errors."] if (version.finding_counts or {}).get("error") else []
    standings = map(run_standing, runs_of(version)[:1])
    return faults + [f"{standing.headline}." for standing in standings if standing.state == "failed"]
