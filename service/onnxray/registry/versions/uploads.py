"""Turn received files into a version with a queued job."""

import hashlib
from dataclasses import dataclass, replace

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import models, version_files
from onnxray.modelfile.archives import ModelFiles
from onnxray.modelfile.locations import match_locations
from onnxray.registry import lookup, search
from onnxray.registry.access import Access
from onnxray.registry.catalog import files_of
from onnxray.registry.core import Registry
from onnxray.registry.history import pushes
from onnxray.registry.history.baselines import Baselines
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.history.pushes import Push
from onnxray.registry.lookup import Row
from onnxray.registry.records import Version
from onnxray.registry.reports.analyses import enqueue_analysis
from onnxray.registry.reports.parts import Parts
from onnxray.registry.runs import requests, sample_sets
from onnxray.registry.scenarios import figures
from onnxray.registry.versions import edits, files
from onnxray.report.findings import Finding
from onnxray.report.input_sizes import InputSizes

ADVICE = (
    "Some of its data is missing. To complete it, send the same model file with all its data files, "
    "and change none that was whole."
)


def completes(connection: sa.Connection, version: lookup.Row, content: ModelFiles) -> bool:
    """Whether the files add to the version's data, and each that it reads already is the same or longer.

    The model file fixes how long a whole data file is, so other weights of the same shapes cannot pass for it.
    """
    if version.sha256 != content.model.sha256 or not edits.lacks_data(connection, version):
        return False
    tensors = Parts(connection, version.id).section("tensors")
    locations = {tensor.location for tensor in tensors if tensor.location}
    stored = {file.path: file for file in files_of(connection, version.id) if file.role == "data"}
    sent = {member.name: member for member in content.data}
    old = {location: stored[name] for location, name in match_locations(locations, stored).items()}
    new = {location: sent[name] for location, name in match_locations(locations, sent).items()}
    kept = {location for location in old.keys() & new.keys() if new[location].sha256 == old[location].sha256}
    added = {location for location in new if location not in old or new[location].size > old[location].bytes}
    return bool(added) and old.keys() <= kept | added


@dataclass(frozen=True)
class Upload(Push):
    model: str
    content: ModelFiles
    samples: str | None = None


def accept(registry: Registry, access: Access, upload: Upload) -> tuple[Version, bool]:
    """Returns the version, and whether it is new. By then its files and its job are durable."""
    MODELS.check_names(access, upload.model, upload.label)
    with files.stored(registry, upload.content.files) as holder, registry.write() as connection:
        version_id, created = add_version(connection, replace(upload, token_pattern=access.pattern))
        files.keep(connection, holder)
        return lookup.load_version(connection, version_id), created


def add_version(connection: sa.Connection, upload: Upload) -> tuple[int, bool]:
    """Returns the version's id, and whether it is new. The caller holds its files in storage."""
    fingerprint = fingerprint_of(upload.content)
    model = MODELS.lock_or_create_owner(connection, upload.model)
    if upload.samples is not None:
        sample_sets.require_set(connection, model.id, upload.samples)
    earlier = pushes.find_earlier(connection, MODELS, model, upload, fingerprint)
    if earlier is not None and upload.repeats(earlier, fingerprint):
        _repeat(connection, model, earlier, upload)
        return earlier.id, False
    if earlier is not None and earlier.outcome != "failed":
        if not completes(connection, earlier, upload.content):
            if edits.lacks_data(connection, earlier):
                raise pushes.label_taken(model, earlier, f"{ADVICE} Or use another label.")
            raise pushes.label_taken(model, earlier)
        upload = replace(upload.completing(earlier), samples=upload.samples or earlier.samples)
    return _create(connection, model, upload, fingerprint, earlier), True


def fingerprint_of(content: ModelFiles) -> str:
    """Returns one digest of all the files. The model file's name and the way of packing make no difference."""
    data = sorted((member.name, member.sha256) for member in content.data)
    return hashlib.sha256(msgspec.json.encode([content.model.sha256, data])).hexdigest()


def _repeat(connection: sa.Connection, model: Row, version: Row, upload: Upload) -> None:
    """Updates a version that was uploaded again. It regains dropped files, and may get a build or samples."""
    if version.files_since is None:
        MODELS.update_version(connection, version.id, files_since=now(connection))
    pushes.repeat(connection, MODELS, model, version, upload)
    if upload.samples not in (None, version.samples):
        MODELS.update_version(connection, version.id, samples=upload.samples)
        requests.forget_expected(connection, version.id, version.samples, upload.samples)
    requests.forget_untried(connection, version.id)
    figures.forget_failures(connection, version.id)


def _create(
    connection: sa.Connection, model: Row, upload: Upload, fingerprint: str, replaced: Row | None
) -> int:
    label = upload.label or pushes.next_label(connection, MODELS, model)
    handover = pushes.hand_over(connection, MODELS, replaced)
    if replaced is not None:
        edits.remove_version(connection, replaced)
    sizes = upload.sizes or _inherited_sizes(connection, model, upload.origin)
    version_id: int = pushes.add(
        connection,
        MODELS,
        model,
        upload,
        label,
        handover,
        sha256=upload.content.model.sha256,
        fingerprint=fingerprint,
        samples=upload.samples,
        run_on_arrival=upload.run,
        derived_from=upload.derived_from,
        sizes=sizes,
        files_since=now(connection),
    ).id
    rows = [
        {"position": position, "path": file.name, "sha256": file.sha256, "size": file.size}
        for position, file in enumerate(upload.content.files)
    ]
    connection.execute(sa.insert(version_files).values(version_id=version_id), rows)
    found_by = search.upload_terms(model.name, label, upload.commit, upload.origin.branch, upload.tags)
    search.store_terms(connection, version_id, found_by, from_report=False)
    enqueue_analysis(connection, version_id)
    inheritable = model.sizes if upload.origin.pull_request or upload.derived_from else sizes
    MODELS.update_owner(connection, model.id, version_count=models.c.version_count + 1, sizes=inheritable)
    return version_id


def _inherited_sizes(connection: sa.Connection, model: Row, origin: Origin) -> InputSizes:
    before = Baselines(connection, MODELS).predecessor(model.id, origin)
    sizes: InputSizes = model.sizes if before is None else before.sizes
    return sizes if before is None else sizes.without(unused_sizes(connection, before))


def unused_sizes(connection: sa.Connection, version: Row) -> list[str]:
    """Returns the names of the sizes that its analysis had no use for."""
    if not version.sizes or version.analysed_at is None:
        return []
    findings: list[Finding] = Parts(connection, version.id).section("findings")
    return [place.name for finding in findings if finding.code == "unknown_dim" for place in finding.places]
